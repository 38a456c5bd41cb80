"""Digests that are equal for two calls' arguments, or two items, that an edit may have written differently."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fanfold_consumers.effects.functions import EffectFunction, without_tokens
from fanfold_schemas import marks, values
from fanfold_schemas.graph import GraphSpec


def of_arguments(function: EffectFunction, arguments: bytes) -> int:
    """They are read with today's annotations if they fit, and their names are left out."""
    arguments = without_tokens(arguments)
    with suppress(ValueError):
        arguments = function.encode(function.decode(arguments))
    return hash(tuple(map(_canonical, values.parse(marks.without_details(arguments)).values())))


class ItemLikeness:
    """Compares two items on the fields that both graphs require."""

    def __init__(self, before: GraphSpec, earlier_node: str, now: GraphSpec, node: str) -> None:
        (old, old_optional), (new, new_optional) = _fields(before, earlier_node), _fields(now, node)
        self._ignored = old_optional | new_optional | (old ^ new if old and new else set())
        self._shapes: set[frozenset[str]] = set()

    def of_earlier(self, item: bytes) -> int | None:
        """None if nothing is left to compare."""
        value = self._stripped(values.parse(marks.without_details(item)))
        if isinstance(value, dict):
            self._shapes.add(frozenset(value))
        return None if value == {} else hash(_canonical(value))

    def of_current(self, item: bytes) -> Iterator[int]:
        """An item without a schema may have gained fields, so it is cut down to each shape that an earlier one had."""
        value = self._stripped(values.parse(marks.without_details(item)))
        if not isinstance(value, dict):
            yield hash(_canonical(value))
            return
        yield from (hash(_canonical({name: value.get(name) for name in shape})) for shape in self._shapes)

    def _stripped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._stripped(part) for name, part in value.items() if name not in self._ignored}
        return list(map(self._stripped, value)) if isinstance(value, list) else value


def _fields(graph: GraphSpec, node: str) -> tuple[set[str], set[str]]:
    """The names of all the fields in the node's items, at any depth, and of those that are optional."""
    spec = graph.by_name.get(node)
    source = graph.by_name.get(spec.over or "") if spec else None
    waiting: list[Any] = [source.output_schema if source else graph.input_schema]
    names, optional = set[str](), set[str]()
    while waiting:
        if isinstance(part := waiting.pop(), list):
            waiting += part
        elif isinstance(part, dict):
            if part.get("type") == "object" and isinstance(fields := part.get("properties"), dict):
                names.update(fields)
                optional.update(fields.keys() - set(part.get("required", ())))
            waiting += part.values()
    return names, optional


def _canonical(value: Any) -> str:
    """A list may be a set, whose JSON has no fixed order."""
    if isinstance(value, dict):
        return repr(sorted((name, _canonical(part)) for name, part in value.items()))
    return repr(sorted(map(_canonical, value))) if isinstance(value, list) else json.dumps(value)
