"""Checks values against a graph's JSON Schemas."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import jsonschema_rs

from fanfold_schemas import values
from fanfold_schemas.errors import NotFound, Refused
from fanfold_schemas.graph import INPUT, GraphSpec, NodeSpec
from fanfold_schemas.keys import FieldKeys
from fanfold_schemas.limits import VALUE_BYTES, WHOLE_LIST_ITEMS, bounded

_UNREADABLE = ValueError, TypeError, NotFound


class Check:
    """Whether values fit one node's output, or a workflow's input. Its methods raise `Refused`."""

    def __init__(self, graph: GraphSpec, source: str) -> None:
        node: NodeSpec | None = None if source == INPUT else graph.by_name[source]
        schema = node.output_schema if node else graph.input_schema
        self._subject = f"The output of {source!r}" if node else f"The input of {graph.workflow!r}"
        self._validator = jsonschema_rs.validator_for(schema, retriever=_never_fetch) if schema else None
        self._each = bool(node and node.many)
        self._is_list = self._each or (source in graph.fanouts_over and not (node and node.is_wide))
        self._key_fields = graph.key_fields(source)
        if node and node.kind == "wait":
            self._subject = f"The signal for {source!r}"
            self._is_list = self._is_list and node.count == 1

    def parse(self, value: bytes, content: Callable[[bytes], bytes] | None = None) -> Any:
        """Returns the parsed value. `content` gives the JSON behind a reference."""
        try:
            if content and value[:1] == b"@":
                value = content(value)
            elif len(value) > VALUE_BYTES:
                values.check_size(len(value))
            parsed = values.parse_within_limits(value)
        except _UNREADABLE as error:
            raise self._unreadable(error) from None
        if self._is_list:
            if not isinstance(parsed, list):
                raise Refused(f"{self._subject} must be a list, and is {bounded(repr(parsed), 200)}.")
            if len(parsed) > WHOLE_LIST_ITEMS:
                raise Refused(
                    f"{self._subject} has over {WHOLE_LIST_ITEMS:,} items in one value. Have a task yield them."
                )
            for field in self._key_fields:
                keys = FieldKeys(field)
                keys.add(parsed)
                keys.refuse_duplicates()
        self._fit(parsed if self._each else (parsed,))
        return parsed

    def chunks(self, store: values.ValueStore, value: bytes) -> None:
        """For a list that is stored in chunks. Whoever wrote them has checked their keys, which takes memory."""
        try:
            for chunk in values.checked_chunks(store, values.check_reference(value)):
                self._fit(chunk)
        except _UNREADABLE as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> Refused:
        return Refused(f"{self._subject} cannot be read as JSON: {error}")

    def _fit(self, instances: Iterable[Any]) -> None:
        if self._validator is None:
            return
        for instance in instances:
            if not self._validator.is_valid(instance):
                error = next(self._validator.iter_errors(instance))
                where = f" at {'.'.join(map(str, error.instance_path))}" if error.instance_path else ""
                raise Refused(f"{self._subject} does not fit its schema{where}: {bounded(error.message, 500)}")


_checks: dict[tuple[str, str], Check] = {}


def check_of(graph: GraphSpec, source: str) -> Check:
    """Compiled once for each graph."""
    place = graph.hash, source
    return _checks.get(place) or _checks.setdefault(place, Check(graph, source))


def _never_fetch(uri: str) -> NoReturn:
    raise Refused(f"A schema refers to {uri}. Schemas must be self-contained.")
