"""Gives each workflow of an app its version: a digest of all that its code declares, and of no handler's body."""

import json
from dataclasses import fields, replace
from typing import Any

from fanfold_consumers.app import App, Declaration
from fanfold_schemas.graph import GraphSpec, NodeSpec
from fanfold_schemas.ids import digest
from fanfold_schemas.schema_changes import Schema, meaning_of


def add_versions(app: App) -> None:
    """`app.graphs` must have each child before its parents, and each workflow before its subscribers."""
    for workflow, graph in app.graphs.items():
        children = {name: app.graphs[child.workflow] for name, child in graph.children.items()}
        nodes = tuple(replace(node, child=children[node.name].hash) if node.child else node for node in graph.nodes)
        graph = replace(graph, nodes=nodes, children=children)
        app.declarations[workflow] = declared = _declaration(app, graph)
        app.graphs[workflow] = replace(graph, fingerprint=_fingerprint(graph, declared))


def _declaration(app: App, graph: GraphSpec) -> Declaration:
    names = sorted({graph.consumer, *(node.consumer for node in graph.nodes)})
    subscription = app.subscriptions.get(graph.workflow)
    source = app.graphs.get(subscription.workflow or "") if subscription else None
    return Declaration(
        tuple(app.consumers[name] for name in names),
        app.retention.get(graph.workflow),
        tuple(sorted((each for each in app.schedules if each.workflow == graph.workflow), key=lambda each: each.name)),
        subscription,
        tuple(sorted(name for name, each in app.subscriptions.items() if each.consumer in names)),
        source.version if source else None,
    )


def _fingerprint(graph: GraphSpec, declared: Declaration) -> str:
    # A worker's slots and a new topic's partitions may differ between machines that run the same code.
    consumers = [
        replace(each, partitions=None, slots=each.slots if each.external else None) for each in declared.consumers
    ]
    schedules = [replace(each, trigger=_trigger_meaning(each.trigger)) for each in declared.schedules]
    rest = replace(declared, consumers=tuple(consumers), schedules=tuple(schedules))
    nodes = [_node_meaning(node, graph) for node in sorted(graph.nodes, key=lambda node: node.name)]
    return digest(graph.workflow, graph.consumer, meaning_of(graph.input_schema), nodes, rest)[:12]


def _node_meaning(node: NodeSpec, graph: GraphSpec) -> list[tuple[str, Any]]:
    found = {each.name: getattr(node, each.name) for each in fields(node) if getattr(node, each.name) != each.default}
    found |= {name: sorted(value) for name, value in found.items() if name in _UNORDERED}
    found |= {
        "edges": sorted(node.edges.items()),
        "parameters": sorted(
            repr(replace(each, schema=None)) + repr(_meaning(each.schema)) for each in node.parameters
        ),
        "item_schema": _meaning(node.item_schema),
        "output_schema": _meaning(node.output_schema, defaults=node.kind == "wait"),
        "effect_schemas": sorted((name, _meaning(each, defaults=False)) for name, each in node.effect_schemas.items()),
        "child": graph.children[node.name].version if node.child else None,
    }
    return sorted(found.items())


_UNORDERED = ("after", "effects", "waits_for", "gates", "back_to", "loop")


def _meaning(schema: Schema | None, defaults: bool = True) -> bytes | None:
    return None if schema is None else meaning_of(schema, defaults=defaults)


def _trigger_meaning(trigger: str) -> str:
    """A set in its input is written in another order by each process, so order is left out."""

    def unordered(value: Any) -> Any:
        if isinstance(value, dict):
            return sorted((name, unordered(each)) for name, each in value.items())
        return sorted(map(repr, map(unordered, value))) if isinstance(value, list) else value

    body = json.loads(trigger)
    return repr(unordered(body | {"input": json.loads(body.get("input", "null"))}))
