"""One queue of deferred calls and its batches, as the holder of its lease reads and changes them."""

import time
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any, Literal

from fanfold_consumers.models.deferral.leases import QueueLease
from fanfold_foundation.postgres import Session
from fanfold_schemas.causes.deferrals import BatchInDoubt
from fanfold_schemas.errors import Cause
from fanfold_schemas.limits import bounded

_LONGEST_BACKOFF = 600

_QUEUE = """
    SELECT ns.now(), model, patience, parked_at, most_requests, refusals, retry_at, halt IS NOT NULL,
           (SELECT bool_or(NOT paused AND halt IS NULL AND ending IS NULL) FROM ns.generations
            WHERE run_id = q.root AND ended_at IS NULL),
           (SELECT bool_or(ending IS NULL) FROM ns.generations WHERE run_id = q.root AND ended_at IS NULL)
    FROM ns.batch_queues q WHERE id = %s"""
_SETTLE_WAITS = """
    UPDATE ns.deferred_waits SET outcome = %s, status = %s, response = %s, is_due = true
    WHERE call = ANY (%s::text[]) AND outcome IS NULL"""
_HAS_WORK = """
    SELECT EXISTS (SELECT FROM ns.deferred_calls WHERE queue = %(queue)s AND batch IS NULL)
        OR EXISTS (SELECT FROM ns.model_batches WHERE queue = %(queue)s AND ended_at IS NULL)"""
_RELEASE = """
    UPDATE ns.batch_queues SET holder = NULL,
        due_at = ns.now() + CASE WHEN parked_at > %(began)s THEN least(%(pause)s, %(gathering)s) ELSE %(pause)s END
    WHERE id = %(queue)s"""


@dataclass
class Batch:
    """A row of `model_batches` that has not ended."""

    id: str
    state: str
    requests: int
    parked_at: float
    created_at: float
    provider_id: str | None = None
    input_file: str | None = None
    sent_at: float | None = None
    doubted_at: float | None = None
    polled_at: float = 0
    unwanted_at: float | None = None
    cancelled_as: Literal["overdue", "unwanted"] | None = None
    downloads: int = 0
    answered: int = 0
    note: str | None = None

    @property
    def reservation(self) -> str:
        """The holder of its share of the budget."""
        return f"batch {self.id}"


_BATCHES = f"""SELECT {", ".join(field.name for field in fields(Batch))} FROM ns.model_batches
               WHERE queue = %s AND ended_at IS NULL ORDER BY created_at"""


class Queue:
    def __init__(self, lease: QueueLease) -> None:
        self.lease, self.id, self.root = lease, lease.queue, lease.root
        [row] = lease.read(_QUEUE, [self.id])
        self.began, self._began_here = float(row[0]), time.monotonic()
        self.model: str = row[1]
        self.patience: float = row[2]
        self.parked_at: float = row[3]
        self.most_requests: int | None = row[4]
        self.refusals: int = row[5]
        self.retry_at: float = row[6]
        self.is_halted: bool = row[7]
        self.run_goes_on, self.run_is_live = bool(row[8]), bool(row[9])
        self.batches = [Batch(*columns) for columns in lease.read(_BATCHES, [self.id])]

    @property
    def now(self) -> float:
        """On the clock of Postgres."""
        return self.began + time.monotonic() - self._began_here

    def change(self, **columns: Any) -> None:
        self.lease.write(lambda session: self.change_in(session, **columns))

    def change_in(self, session: Session, **columns: Any) -> None:
        _update(session, "batch_queues", self.id, columns)
        vars(self).update(columns)

    def change_batch(self, batch: Batch, **columns: Any) -> None:
        self.lease.write(lambda session: _update(session, "model_batches", batch.id, columns))
        vars(batch).update(columns)

    def back_off(self, note: str, seconds: float | None = None) -> None:
        """Submit nothing for a while. The end of one of its batches cuts that short."""
        pause = seconds or min(0.25 * 2.0 ** min(self.refusals, 20), _LONGEST_BACKOFF)
        self.change(note=note, refusals=self.refusals + 1, retry_at=self.now + pause)

    def halt(self, cause: Cause) -> None:
        self.lease.write(lambda session: self.halt_in(session, cause))

    def halt_in(self, session: Session, cause: Cause) -> None:
        """Any later resume ends it. Only a doubt must first have been shown, since ending that may pay twice."""
        sql = """UPDATE ns.batch_queues SET halt = %s, halted_at = CASE WHEN %s THEN ns.now() END, woken_at = 0
                 WHERE id = %s AND halt IS NULL"""
        session.execute(sql, [cause.encode(), not isinstance(cause, BatchInDoubt), self.id])
        self.is_halted = True

    def close_in(self, session: Session, batch: Batch, state: str | None, note: str | None = None) -> None:
        """Its calls that are left go back to the queue. Without a `state`, the provider never had the batch."""
        session.execute("UPDATE ns.deferred_calls SET batch = NULL WHERE batch = %s", [batch.id])
        sql = "DELETE FROM ns.model_reservations WHERE root = %s AND holder = %s"
        session.execute(sql, [self.root, batch.reservation])
        if state:
            _update(session, "model_batches", batch.id, {"state": state, "note": note, "ended_at": self.now})
        else:
            session.execute("DELETE FROM ns.model_batches WHERE id = %s", [batch.id])
        self.batches = [each for each in self.batches if each is not batch]

    def release(self, pause: float, gathering_pause: float) -> None:
        """`gathering_pause` applies if calls have come during this turn."""
        params = {"queue": self.id, "began": self.began, "pause": pause, "gathering": gathering_pause}

        def write(session: Session) -> None:
            if session.value(_HAS_WORK, params):
                session.execute(_RELEASE, params)
            else:
                self.change_in(session, **dict.fromkeys(("holder", "due_at", "halt", "halted_at", "note")))

        self.lease.write(write)


def settle(
    session: Session, calls: Collection[str], outcome: str, status: int | None = None, response: bytes | None = None
) -> None:
    """These calls are no longer deferred, and their steps are to be woken."""
    session.execute("DELETE FROM ns.deferred_calls WHERE id = ANY (%s::text[])", [list(calls)])
    session.execute(_SETTLE_WAITS, [outcome, status, response, list(calls)])


def _update(session: Session, table: str, identity: str, columns: dict[str, Any]) -> None:
    if columns.get("note"):
        columns = columns | {"note": bounded(columns["note"], 600)}
    assignments = ", ".join(f"{name} = %s" for name in columns)
    session.execute(f"UPDATE ns.{table} SET {assignments} WHERE id = %s", [*columns.values(), identity])
