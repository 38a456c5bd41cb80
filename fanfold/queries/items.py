"""The items of a visit: a page of them, or one with its whole story."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from fanfold.queries.common import Where, command, loaded, one_of, page_size
from fanfold.queries.effects import EffectView, effects
from fanfold.queries.generations import find_generation, find_visit
from fanfold.queries.usage import ModelCall, model_calls
from fanfold.queries.visits import ITEM_STATES
from fanfold_foundation.postgres import Session
from fanfold_schemas import values
from fanfold_schemas.errors import NotFound
from fanfold_schemas.ids import child_run_id

_BRIEF_BYTES = 16 * 1024


@dataclass(frozen=True)
class ItemView:
    index: int
    key: str
    state: str
    attempt: int
    redrives: int
    error: str | None
    letter: int | None
    worker: str | None
    queued_at: float
    started_at: float | None
    seconds: float | None
    input: Any
    output: Any
    large: bool
    """Its input or output is left out of the list. `item` gives both."""
    child: str | None
    """The id of its child run."""


@dataclass(frozen=True)
class AttemptView:
    attempt: int
    outcome: str
    error: str
    worker: str | None
    queued_at: float
    started_at: float | None
    ended_at: float


@dataclass(frozen=True)
class ItemDetail(ItemView):
    attempts: list[AttemptView]
    """Those that have ended."""
    model_calls: list[ModelCall]
    """In every generation."""
    effects: list[EffectView]


_COLUMNS = ", ".join(field.name for field in fields(ItemView)[:-2])


def brief(session: Session, value: bytes | None) -> tuple[Any, bool]:
    """The content of a small value, and whether it was too large to give."""
    if value and (len(value) > _BRIEF_BYTES or values.is_reference(value)):
        return None, True
    return loaded(session, value), False


def items(
    session: Session,
    run_id: str,
    node: str,
    *,
    state: str | Iterable[str] | None = None,
    generation: int | None = None,
    visit: int | None = None,
    after: int | None = None,
    limit: int = 1000,
) -> list[ItemView]:
    """By index, which is what `after` takes."""
    found = find_generation(session, run_id, generation)
    held, states = find_visit(session, found, node, visit), one_of(state, ITEM_STATES, "state of an item")
    if held is None:
        return []
    # The first condition lets Postgres use the index of unfinished items.
    where = Where("state <> 'succeeded'" if states and "succeeded" not in states else "true")
    where.given("visit = %s", held["data"]).given("index > %s", after)
    if states and len(states) == 1:  # that index gives its rows in order only for an equality
        where.given("state = %s", states[0])
    else:
        where.given("state = ANY(%s)", states)
    sql = f"SELECT {_COLUMNS} FROM ns.items WHERE {where} ORDER BY index LIMIT {page_size(limit):d}"
    has_children, page = found.node(node).kind == "children", []
    for row in session.dicts(sql, where.params):
        (row["input"], large_input), (row["output"], large_output) = (
            brief(session, row[n]) for n in ("input", "output")
        )
        child = child_run_id(run_id, node, held["number"], row["key"]) if has_children else None
        page.append(ItemView(**row, large=large_input or large_output, child=child))
    return page


def item(
    session: Session,
    run_id: str,
    node: str,
    key: str | int = "",
    *,
    generation: int | None = None,
    visit: int | None = None,
) -> ItemDetail:
    """One item with its attempts, model calls and effects. A task's only item has the empty key.

    An `int` is an index, which is found at once; a key is searched for among the visit's items.
    """
    found = find_generation(session, run_id, generation)
    held = find_visit(session, found, node, visit)
    column = "index" if isinstance(key, int) else "key"
    sql = f"SELECT {_COLUMNS} FROM ns.items WHERE visit = %s AND {column} = %s LIMIT 1"
    if held is None or not (rows := session.dicts(sql, [held["data"], key])):
        raise NotFound(f"The node {node!r} has no item {key!r}. See: {command('runs', 'items', run_id, node)}")
    row = rows[0]
    key = str(row["key"])
    sql = """SELECT attempt, outcome, error, worker, queued_at, started_at, ended_at FROM ns.attempts
             WHERE visit = %s AND index = %s ORDER BY attempt"""
    attempts = [AttemptView(*each) for each in session.rows(sql, [held["data"], row["index"]])]
    if row["state"] == "succeeded" and row["started_at"] and all(each.attempt < row["attempt"] for each in attempts):
        times = row["queued_at"], row["started_at"], row["started_at"] + (row["seconds"] or 0)
        attempts.append(AttemptView(row["attempt"], "succeeded", "", row["worker"], *times))
    return ItemDetail(
        **row | {name: loaded(session, row[name]) for name in ("input", "output")},
        large=False,
        child=child_run_id(run_id, node, held["number"], key) if found.node(node).kind == "children" else None,
        attempts=attempts,
        model_calls=model_calls(session, run_id, node, key),
        effects=effects(session, run_id, children=False, node=node, item_key=key),
    )
