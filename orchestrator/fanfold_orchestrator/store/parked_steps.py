"""Finds the steps to wake among those that wait for deferred model calls. Workers write what became of the calls."""

from collections.abc import Iterator
from contextlib import contextmanager

from fanfold_foundation.postgres import Session
from fanfold_orchestrator.core.messages import CredentialsWanted, Message, TimerDue
from fanfold_schemas.ids import StepRef

UNTENDED_SECONDS = 2.0
_AT_A_TIME = 5000
_PAGES = 4

_OUTLOOK = """
    SELECT (SELECT min(root) FROM ns.deferred_waits WHERE is_due) IS NOT NULL,
           (SELECT min(due_at) FROM ns.batch_queues WHERE due_at IS NOT NULL) IS NOT NULL"""

# A wait stays due until its item has left that step, so no crash loses a wake-up. A step is woken by its last call.
_DUE = f"""
    WITH due AS MATERIALIZED (
        SELECT w.ctid AS place, w.run_id, w.visit, w.index, w.attempt, i.state, coalesce(
            i.attempt = w.attempt AND i.state IN ('running', 'deferred') AND (
                SELECT bool_and(o.outcome IS NOT NULL) FROM ns.deferred_waits o
                WHERE o.visit = w.visit AND o.index = w.index AND o.attempt = w.attempt), false) AS stays
        FROM (SELECT ctid, * FROM ns.deferred_waits WHERE is_due LIMIT {_AT_A_TIME} FOR NO KEY UPDATE SKIP LOCKED) w
        LEFT JOIN LATERAL (SELECT made FROM ns.visits WHERE id = w.visit AND state || '' = 'open' LIMIT 1) v ON true
        LEFT JOIN ns.item_step(w.visit, w.index, v.made) i ON true
    ), cleared AS (
        UPDATE ns.deferred_waits SET is_due = false WHERE ctid = ANY (ARRAY(SELECT place FROM due WHERE NOT stays))
    )
    SELECT run_id, visit, index, attempt, stays AND state = 'deferred' FROM due"""

_QUEUES = "id = ANY (ARRAY(SELECT id FROM ns.batch_queues q WHERE {} LIMIT 500 FOR NO KEY UPDATE SKIP LOCKED))"
_HURRY = "UPDATE ns.batch_queues SET due_at = ns.now() WHERE " + _QUEUES.format(
    "due_at > ns.now() AND holder IS NULL AND (SELECT ended_at FROM ns.runs WHERE id = q.root) > tended_at"
)
_IN_NEED = _QUEUES.format(
    """due_at IS NOT NULL AND (due_at < ns.now() - %(untended)s OR halt IS NOT NULL AND EXISTS (
           SELECT FROM ns.generations WHERE run_id = q.root AND status = 'running' AND ending IS NULL))
       AND woken_at < ns.now() - %(untended)s * 2 ^ least(wakes, CASE
           WHEN (SELECT ended_at FROM ns.runs WHERE id = q.root) IS NULL THEN 4 ELSE 11 END)"""
)
_NEED_STEPS = f"UPDATE ns.batch_queues SET wakes = wakes + 1, woken_at = ns.now() WHERE {_IN_NEED} RETURNING id, wakes"

# After the first, more are woken only once the earlier ones have run and brought nothing.
_WAITERS = """
    SELECT DISTINCT * FROM (
        SELECT w.run_id, w.visit, w.index, w.attempt FROM ns.deferred_waits w
        JOIN ns.visits v ON v.id = w.visit AND (v.state || '' = 'open') = %(open)s
                        AND (%(first)s OR v.ready + v.running = 0)
        JOIN ns.items i ON i.visit = w.visit AND i.index = w.index AND i.attempt = w.attempt
                       AND i.state || '' = %(state)s
        WHERE w.queue = %(queue)s AND w.outcome IS NULL LIMIT %(count)s
    ) some_waits"""
_HAS_BATCHES = "SELECT true FROM ns.model_batches WHERE queue = %s AND ended_at IS NULL LIMIT 1"


def steps_to_wake(session: Session) -> list[Message]:
    has_outcomes, has_queues = session.rows(_OUTLOOK)[0]
    found: list[Message] = []
    for _ in range(_PAGES if has_outcomes else 0):
        with _transaction(session):
            rows = session.rows(_DUE)
        found += {TimerDue(run_id, StepRef(*step), "deferred"): None for run_id, *step, wakes in rows if wakes}
        if found or len(rows) < _AT_A_TIME:
            break
    if has_queues:
        with _transaction(session):
            session.execute(_HURRY)
            for queue, wakes in session.rows(_NEED_STEPS, {"untended": UNTENDED_SECONDS}):
                found += _steps_for(session, queue, wakes)
    return found


def _steps_for(session: Session, queue: str, wakes: int) -> list[Message]:
    """Only a handler's request carries credentials, and only a step can halt its run or find it resumed."""
    names = {"queue": queue, "first": wakes == 1, "count": min(8 ** min(wakes - 1, 5), _AT_A_TIME)}
    if rows := session.rows(_WAITERS, names | {"open": True, "state": "deferred"}):
        return [TimerDue(run_id, StepRef(*step), "deferred") for run_id, *step in rows]
    if not session.value(_HAS_BATCHES, [queue]):
        return []
    rows = session.rows(_WAITERS, names | {"open": False, "state": "cancelled", "count": 1})
    return [CredentialsWanted(run_id, StepRef(*step)) for run_id, *step in rows]


@contextmanager
def _transaction(session: Session) -> Iterator[None]:
    """These tables fill and empty within seconds, so their statistics are never right."""
    with session.transaction():
        session.execute(
            """SET LOCAL enable_seqscan = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
               SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off;
               SET LOCAL idle_in_transaction_session_timeout = '10s'"""
        )
        yield
