"""The items of a visit: a page of them, or one with its whole story."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from fanfold.presentation.views import CauseView, cause_view
from fanfold.queries.effects import EffectView, effects
from fanfold.queries.filters import Where, one_of, page_size
from fanfold.queries.generations import find_generation, find_visit
from fanfold.queries.stored_values import load_if_small, load_value
from fanfold.queries.usage import ModelCall, model_calls
from fanfold.queries.visits import ITEM_STATES
from fanfold_foundation.postgres import Session
from fanfold_schemas.causes import decode_cause
from fanfold_schemas.causes.lookups import UnknownItem
from fanfold_schemas.errors import NotFound
from fanfold_schemas.ids import child_run_id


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
    cause: CauseView | None


_COLUMNS = ", ".join(field.name for field in fields(ItemView)[:-2])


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
    found_visit, states = find_visit(session, found, node, visit), one_of(state, ITEM_STATES, "state of an item")
    if found_visit is None:
        return []
    # The first condition lets Postgres use the index of unfinished items.
    where = Where("state <> 'succeeded'" if states and "succeeded" not in states else "true")
    where.given("visit = %s", found_visit["data"]).given("index > %s", after)
    if states and len(states) == 1:  # that index gives its rows in order only for an equality
        where.given("state = %s", states[0])
    else:
        where.given("state = ANY(%s)", states)
    sql = f"SELECT {_COLUMNS} FROM ns.items WHERE {where} ORDER BY index LIMIT {page_size(limit):d}"
    has_children, page = found.node(node).kind == "children", []
    for row in session.dicts(sql, where.params):
        (row["input"], large_input), (row["output"], large_output) = (
            load_if_small(session, row[n]) for n in ("input", "output")
        )
        child = child_run_id(run_id, node, found_visit["number"], row["key"]) if has_children else None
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
    found_visit = find_visit(session, found, node, visit)
    column = "index" if isinstance(key, int) else "key"
    sql = f"SELECT {_COLUMNS}, cause FROM ns.items WHERE visit = %s AND {column} = %s LIMIT 1"
    if found_visit is None or not (rows := session.dicts(sql, [found_visit["data"], key])):
        raise NotFound(UnknownItem(run_id, node, key))
    row = rows[0]
    key, cause = str(row["key"]), decode_cause(row.pop("cause"))
    sql = """SELECT attempt, outcome, error, worker, queued_at, started_at, ended_at FROM ns.attempts
             WHERE visit = %s AND index = %s ORDER BY attempt"""
    attempts = [AttemptView(*each) for each in session.rows(sql, [found_visit["data"], row["index"]])]
    if row["state"] == "succeeded" and row["started_at"] and all(each.attempt < row["attempt"] for each in attempts):
        times = row["queued_at"], row["started_at"], row["started_at"] + (row["seconds"] or 0)
        attempts.append(AttemptView(row["attempt"], "succeeded", "", row["worker"], *times))
    return ItemDetail(
        **row | {name: load_value(session, row[name]) for name in ("input", "output")},
        large=False,
        child=child_run_id(run_id, node, found_visit["number"], key) if found.node(node).kind == "children" else None,
        attempts=attempts,
        model_calls=model_calls(session, run_id, node, key),
        effects=effects(session, run_id, children=False, node=node, item_key=key),
        cause=cause_view(cause, row["error"]) if row["error"] and row["state"] != "succeeded" else None,
    )
