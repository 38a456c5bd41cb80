"""A generation's visits and their counters."""

from dataclasses import dataclass, fields

from fanfold.queries.generations import StoredGeneration
from fanfold_foundation.postgres import Session
from fanfold_schemas.states import ITEM_STATES as ITEM_STATES


@dataclass(frozen=True)
class VisitView:
    """One visit to a node. From `parked` to `cancelled`, the counters say how many items are in each state."""

    id: int
    node: str
    number: int
    kind: str
    consumer: str
    state: str
    cleared: bool
    label: str | None
    route: str | None
    error: str | None
    total: int | None
    made: int
    parked: int
    ready: int
    running: int
    delayed: int
    waiting: int
    held: int
    succeeded: int
    failed: int
    discarded: int
    unevaluated: int
    cancelled: int
    retries: int
    started_at: float
    ended_at: float | None
    reused: bool
    """Taken over from an earlier generation."""


_COLUMNS = ", ".join(field.name for field in fields(VisitView)[:-1])


def visits_of(session: Session, generation: StoredGeneration) -> list[VisitView]:
    sql = f"SELECT {_COLUMNS}, data <> id FROM ns.visits WHERE run_id = %s AND generation = %s ORDER BY sequence"
    return [VisitView(*row) for row in session.rows(sql, [generation.run_id, generation.number])]
