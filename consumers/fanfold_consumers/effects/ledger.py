"""The worker's side of `ns.effects`. The fields of a request and an answer are those of the SQL types."""

from typing import Any, NamedTuple

from pydantic_core import to_json

from fanfold_consumers.step.execution import Execution, Services
from fanfold_consumers.step.group_commit import Grouper
from fanfold_foundation.postgres import Session
from fanfold_schemas.graph import RECONCILE, UNDO

Request = dict[str, Any]

PATIENCE_SECONDS = 600.0
"""How long others wait for a call in a live worker before they treat it like a dead worker's."""


class Entry(NamedTuple):
    granted: bool
    allowed: bool
    """Whether the step may change anything."""
    generation: int
    policy: str | None
    held_for: float | None
    """Seconds that a call which may still report has been under way."""
    same_batch: bool | None
    id: int
    version: int
    state: str | None
    """None if the ledger has no such effect."""
    seed: str
    round: int
    repeatable: bool
    transactional: bool
    instructions: str | None
    seen_in: int
    lap: int
    item_key: str
    in_batch: bool
    owed: bool
    needs_person: bool
    arguments: bytes
    result: bytes | None
    new_arguments: bytes | None
    kept_arguments: bytes | None

    @property
    def is_busy(self) -> bool:
        return self.held_for is not None and self.held_for < PATIENCE_SECONDS


def _change(session: Session, requests: list[Request]) -> list[Entry]:
    rows = session.rows("SELECT * FROM ns.change_effects(%s::json)", [to_json(requests).decode()])
    return list(map(Entry._make, rows))


def ledger_of(services: Services) -> Grouper[Request, Entry]:
    assert services.database is not None
    ledger: Grouper[Request, Entry] = services.shared.get("effects.ledger") or services.shared.setdefault(
        "effects.ledger", Grouper(services.database, _change)
    )
    return ledger


def step_fields(execution: Execution) -> Request:
    visit, index, attempt = map(int, execution.ids.step_id.split("."))
    return {
        "worker": execution.services.worker_id,
        "visit": visit,
        "index": index,
        "attempt": attempt,
        "mode": "shadow" if execution.shadow else "replay" if execution.replay else "live",
        "traceparent": execution.ids.traceparent,
    }


def abandon_effects(execution: Execution) -> None:
    """Say that the process of `execution` is dead, so that nobody waits for its calls. Its worker may live on."""
    if execution.services.database and (execution.handler.effects or execution.handler.node in (UNDO, RECONCILE)):
        step = [execution.ids.step_id, execution.services.worker_id]
        execution.query(lambda session: session.execute("SELECT ns.abandon_effects(%s, %s)", step))
