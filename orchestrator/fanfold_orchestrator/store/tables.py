"""How the classes of `state` map to tables. Rows go to Postgres as one JSON array per table, or by COPY."""

import dataclasses
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, Generic, TypeVar

from pydantic_core import to_json

from fanfold_orchestrator.core.model import Answer, Attempt, Generation, Item, Letter, Run, Visit

T = TypeVar("T")

_COLUMN_NAMES = {"letter_class": "class"}


def _sql_type(annotation: object) -> str:
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    for start, name in (("int", "int8"), ("float", "float8"), ("bool", "bool"), ("bytes", "bytea")):
        if text.startswith(start):
            return name
    return "jsonb" if text.startswith(("dict", "list")) else "text"


def _element(position: int, sql_type: str) -> str:
    if sql_type == "bytea":
        return f"decode(r->>{position}, 'hex')"
    if sql_type == "jsonb":
        return f"nullif(r->{position}, 'null')"
    return f"(r->>{position})::{sql_type}"


def as_json(rows: Iterable[Sequence[Any]]) -> str:
    return to_json(list(rows), bytes_mode="hex").decode()


def selecting(types: Sequence[str]) -> str:
    """A query whose rows are the arrays in one `as_json` parameter."""
    columns = ", ".join(f"{_element(position, name)} AS c{position}" for position, name in enumerate(types))
    return f"SELECT {columns} FROM jsonb_array_elements(%s::jsonb) r"


class Table(Generic[T]):
    def __init__(self, name: str, kind: type[T], key: Sequence[str] = (), fixed: Sequence[str] = ()) -> None:
        """`fixed` columns never change, so updates leave them out."""
        self.name, self.kind, self._key = name, kind, key
        fields = dataclasses.fields(kind)  # type: ignore[arg-type]
        self.types = {field.name: _sql_type(field.type) for field in fields if field.init}
        self.columns = ", ".join(_COLUMN_NAMES.get(name, name) for name in self.types)
        self.values = attrgetter(*self.types)
        self.insert = f"INSERT INTO ns.{name} ({self.columns}) {selecting(list(self.types.values()))}"
        self.update, self.changed_values = self.updating([name for name in self.types if name not in (*key, *fixed)])

    def updating(self, columns: Sequence[str]) -> tuple[str, "attrgetter[Any]"]:
        names = [*self._key, *columns]
        pairs = [f"{name} = new.c{position}" for position, name in enumerate(names)]
        matches, assignments = pairs[: len(self._key)], pairs[len(self._key) :]
        source = selecting([self.types[name] for name in names])
        sql = f"UPDATE ns.{self.name} SET {', '.join(assignments)} FROM ({source}) new WHERE {' AND '.join(matches)}"
        return sql, attrgetter(*names)

    def read(self, row: Sequence[Any]) -> T:
        value = self.kind(*row)
        if self._key:
            value.stored = True  # type: ignore[attr-defined]
        return value


RUNS = Table("runs", Run, ["id"], ["workflow", "traceparent", "created_at", "labels", "parent", "root", "delivery"])
GENERATIONS = Table(
    "generations",
    Generation,
    ["run_id", "number"],
    ["graph", "input", "started_by", "created_at", "shadow", "base", "scope", "parent_step", "parent_generation"],
)
VISITS = Table(
    "visits",
    Visit,
    ["id"],
    [
        "run_id", "generation", "node", "number", "sequence", "kind", "consumer", "data", "started_at", "carry",
        "arguments", "source", "upstream", "streaming",
    ],
)  # fmt: skip
ITEMS = Table("items", Item, ["visit", "index"], ["key", "input", "position"])
LETTERS = Table("letters", Letter)
ATTEMPTS = Table("attempts", Attempt)
ANSWERS = Table("commands", Answer)
