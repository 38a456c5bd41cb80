"""The ledger of effects."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fanfold.presentation.views import CauseView, cause_view
from fanfold.queries.filters import Moment, Where, epoch, one_of, page_size
from fanfold.queries.stored_values import load_value
from fanfold_foundation.postgres import Session
from fanfold_schemas.causes.effects import AwaitsUndo, AwaitsVerdict
from fanfold_schemas.effects.states import EFFECT_STATES

_UNSETTLED = ("claimed", "in_doubt", "updating", "undoing", "manual")
"""These have an index of their own."""


@dataclass(frozen=True)
class EffectView:
    id: int
    run_id: str
    workflow: str
    node: str
    consumer: str
    name: str
    key: str
    item_key: str
    state: str
    made_in: int
    step_id: str
    error: str | None
    claimed_at: float
    made_at: float | None
    undone_at: float | None
    resolved_by: str | None
    why: str | None
    what_to_do: str | None
    """Set while it awaits a person."""
    arguments: Any
    result: Any
    differing_arguments: Any
    """Of a retry that asked for something else, and got the recorded result."""
    cause: CauseView | None


def effects(
    session: Session,
    run_id: str | None = None,
    *,
    children: bool = True,
    workflow: str | None = None,
    node: str | None = None,
    item_key: str | None = None,
    consumer: str | None = None,
    state: str | Iterable[str] | None = None,
    needs_person: bool = False,
    since: Moment | None = None,
    after: int | None = None,
    limit: int = 1000,
) -> list[EffectView]:
    """Oldest first. `run_id` includes the run's children, unless `children` is false."""
    states = one_of(state, EFFECT_STATES, "state of an effect")
    # A call whose worker died is in doubt before anyone has recorded that.
    shown_state = "coalesce(t.state, e.state)"
    where = (
        Where(f"e.state IN {_UNSETTLED}" if states and set(states) <= set(_UNSETTLED) else "true")
        .given("e.run_id = %s OR e.root = %s" if children else "e.run_id = %s", run_id)
        .given("e.workflow = %s", workflow)
        .given("e.node = %s", node)
        .given("e.item_key = %s", item_key)
        .given("e.consumer = %s", consumer)
        .given(f"{shown_state} = ANY(%s)", states)
        .given("e.claimed_at >= %s", epoch(since))
        .given("e.id > %s", after)
    )
    join = "JOIN" if needs_person else "LEFT JOIN"
    sql = f"""SELECT e.id, e.run_id, e.workflow, e.node, e.consumer, e.name, e.key, e.item_key, {shown_state} AS state,
                     e.made_in, e.step_id, e.error, e.claimed_at, e.made_at, e.undone_at, e.resolved_by, e.why,
                     e.arguments, e.result, e.differing_arguments,
                     t.id IS NOT NULL AS needs_person, e.instructions, e.new_arguments IS NOT NULL AS updating
              FROM ns.effects e {join} ns.effects_to_triage t ON t.id = e.id
              WHERE {where} ORDER BY e.id LIMIT {page_size(limit):d}"""
    return [_view(session, row) for row in session.dicts(sql, where.params)]


def _view(session: Session, row: dict[str, Any]) -> EffectView:
    needs_person, instructions, updating = (row.pop(name) for name in ("needs_person", "instructions", "updating"))
    loaded = {name: load_value(session, row[name]) for name in ("arguments", "result", "differing_arguments")}
    if not needs_person:
        return EffectView(**row | loaded, what_to_do=None, cause=None)
    is_undo = row["state"] == "manual"
    cause = cause_view(AwaitsUndo(row["id"], instructions) if is_undo else AwaitsVerdict(row["id"], updating))
    first, *_, last = cause.remedies
    what_to_do = f"{cause.message} Then: {first.command} (or {last.arguments['verdict']})"
    return EffectView(**row | loaded, what_to_do=what_to_do, cause=cause)
