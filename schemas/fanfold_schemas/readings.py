"""What a value is read as, where its own annotation is one such as `dict` and names no fields.

The code that writes such a value and the types that read it are edited together, so those types say what it holds.
"""

from collections.abc import Iterator

from fanfold_schemas.graph import INPUT, GraphSpec
from fanfold_schemas.schema_changes import Schema, is_loose, schema_changes


def readings(graph: GraphSpec, source: str) -> dict[str, Schema]:
    """By reader. A reader that gives loose values itself may be passing them on, so its own readers count too."""
    found: dict[str, Schema] = {}
    seen, unseen = {source}, [source]
    while unseen:
        if not _is_loose(graph, name := unseen.pop()):
            continue
        for node in graph.nodes:
            read = [each.schema for each in node.parameters if each.name == name]
            if node.over == name and (child := graph.children.get(node.name)):
                read.append(child.input_schema)
                found |= {f"{node.name}.{inner}": schema for inner, schema in readings(child, INPUT).items()}
            elif node.over == name:
                read.append(node.item_schema)
            found |= {f"{name} in {node.name}": schema for schema in read if schema}
            if node.name not in seen and any(is_loose(schema or {}) for schema in read):
                seen.add(node.name)
                unseen.append(node.name)
    return found


def paired_readings(old: GraphSpec, new: GraphSpec, source: str) -> Iterator[tuple[str, Schema, Schema]]:
    """Each reader with what it read and now reads. One that has gone may have become any that is new."""
    was, now = readings(old, source), readings(new, source)
    arrived = [name for name in now if name not in was]
    for reader, before in was.items():
        if reader in now:
            yield reader, before, now[reader]
        elif all(_reads_otherwise(before, now[name]) for name in arrived):
            yield from ((name, before, now[name]) for name in arrived)


def reading_change(old: GraphSpec, new: GraphSpec, source: str) -> str | None:
    """Why a value that `source` gave for the readers of `old` may mean something else to those of `new`."""
    for reader, before, after in paired_readings(old, new, source):
        if change := _reads_otherwise(before, after):
            return f"the type that reads {reader} has changed: {change}"
    return None


def _reads_otherwise(before: Schema, after: Schema) -> str | None:
    """Only a change that the reader would not notice counts. Any other fails its step, and gives no wrong value."""
    changes = schema_changes(before, after, defaults=False)
    return next((str(change) for change in changes if change.kind in ("removed", "reassigned")), None)


def _is_loose(graph: GraphSpec, source: str) -> bool:
    if source == INPUT:
        return is_loose(graph.input_schema)
    node = graph.by_name[source]
    if child := graph.children.get(source):
        return any(_is_loose(child, name) for name in child.output_nodes)
    return not node.is_timer and is_loose(node.output_schema or {})
