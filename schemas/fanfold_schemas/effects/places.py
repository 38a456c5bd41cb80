"""What a graph says of its effects' identities: where each is made, and how the keys of its items are made."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fanfold_schemas.commands import Identity
from fanfold_schemas.graph import GraphSpec

EVERY_NODE = "*"
"""Among a generation's `identities`: what was said before it began."""


class Place(NamedTuple):
    """Where a run, or one of its descendants, makes an effect."""

    owner: str
    """The run's own node."""
    in_child: bool
    node: str
    """The node that lists the effect."""
    name: str


def places_in(graph: GraphSpec) -> frozenset[Place]:
    own = (Place(node.name, False, node.name, name) for node in graph.nodes for name in node.effects)
    below = (
        Place(owner, True, node.name, name)
        for owner, child in graph.children.items()
        for each in child.tree()
        for node in each.nodes
        for name in node.effects
    )
    return frozenset((*own, *below))


def key_scheme(graph: GraphSpec, node: str) -> tuple[str | None, ...]:
    """The `key=` of each fan-out in the node's chain that adds to its items' keys. It is empty for a task."""
    spec = graph.by_name.get(node)
    if spec is None or not spec.is_wide:
        return ()
    before = key_scheme(graph, spec.over or "")
    inherits_key = before and not spec.key and not graph.by_name[spec.over or ""].many
    return before if inherits_key else (*before, spec.key)


def key_sources(graph: GraphSpec, node: str) -> list[object]:
    """Its `key_scheme`, and the fields of each item in its chain whose key is made from its content."""
    found: list[object] = [key_scheme(graph, node)]
    spec = graph.by_name.get(node)
    while spec and spec.is_wide:
        source = graph.by_name.get(spec.over or "")
        if not spec.key and not (source and source.is_wide and not source.many):
            found += sorted(_fields(source.output_schema if source else graph.input_schema))
        spec = source
    return found


def _fields(schema: Any) -> Iterator[str]:
    """For each object in the schema: the names of its fields in order, with their defaults."""
    if isinstance(schema, dict):
        if schema.get("type") == "object" and isinstance(fields := schema.get("properties"), dict):
            yield repr([(name, isinstance(field, dict) and field.get("default")) for name, field in fields.items()])
        schema = list(schema.values())
    for part in schema if isinstance(schema, list) else ():
        yield from _fields(part)


def answer_for(identities: Mapping[str, Identity], node: str) -> Identity | None:
    return identities.get(node) or identities.get(EVERY_NODE)
