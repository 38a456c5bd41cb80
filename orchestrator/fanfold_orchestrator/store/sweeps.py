"""The sweeper's queries: what is due, which steps nobody attends to, and what has been left behind."""

from collections.abc import Sequence
from typing import NamedTuple

from fanfold_foundation.fault_log import EVERY_CONSUMER
from fanfold_foundation.postgres import Session
from fanfold_orchestrator.core.messages import DoubtSettled, LateEffects, StepLost, TimerDue
from fanfold_schemas.causes.effects import EffectInDoubt
from fanfold_schemas.ids import StepRef

_AT_A_TIME = 5000
_NOTICE_SECONDS = 10
"""A fault may have begun this long before it was reported."""

_OUTLOOK = """
    SELECT ns.now(),
        (SELECT min(due_at) FROM ns.items WHERE state = 'delayed' AND due_at IS NOT NULL),
        least((SELECT min(due_at) FROM ns.items WHERE state = 'waiting' AND due_at IS NOT NULL),
              (SELECT min(due_at) FROM ns.items WHERE state = 'running' AND due_at IS NOT NULL),
              (SELECT min(due_at) FROM ns.leases)),
        EXISTS (SELECT FROM ns.loads WHERE calls > 0),
        (SELECT min(queue) FROM ns.visits WHERE queue IS NOT NULL) IS NOT NULL
            OR EXISTS (SELECT FROM ns.concurrency_wakeups),
        (SELECT min(created_at) FROM ns.outbox),
        (SELECT count(*) FROM ns.consumers)"""

_DUE = f"""
    SELECT v.run_id, visit, index, attempt FROM (
        SELECT visit, index, attempt FROM {{}} AND due_at <= %(now)s ORDER BY due_at LIMIT {_AT_A_TIME}
    ) i JOIN ns.visits v ON v.id = i.visit AND v.state = 'open'"""
_DUE_TIMERS = _DUE.format("ns.items WHERE state = %(state)s")
# Time without a worker does not count, or a consumer that is scaled to zero would use up attempts as it wakes.
_DUE_DEADLINES = _DUE.format(
    f"""ns.running_steps s WHERE %(now)s >= due_at + (
           SELECT sum(greatest(0, ended - greatest(began, queued_at)))
           FROM unnest(%(began)s::float8[], %(ended)s::float8[]) outage(began, ended))
        AND EXISTS (
            SELECT FROM ns.visits v JOIN ns.consumers c ON c.name = v.consumer WHERE v.id = s.visit
            AND (c.external_slots IS NOT NULL OR EXISTS (
                SELECT FROM ns.live_workers w
                WHERE w.serving ? c.name AND w.started_at <= %(now)s - (s.due_at - s.queued_at))))
        AND NOT EXISTS (SELECT FROM ns.unsent WHERE visit = s.visit)
        AND NOT EXISTS (SELECT FROM ns.unchecked_results WHERE visit = s.visit)
        AND NOT EXISTS (
            SELECT FROM ns.faults f, ns.visits v WHERE v.id = s.visit
            AND f.consumer IN (v.consumer, '{EVERY_CONSUMER}') AND f.run_id IN (v.run_id, '')
            AND %(now)s < s.due_at + f.expires_at - greatest(f.began_at - {_NOTICE_SECONDS}, s.queued_at))"""
)

# A worker that has beaten steadily for a whole timeout proves that Postgres was there, whatever we ourselves missed.
_ALIVE = """
    SELECT id FROM ns.workers WHERE NOT stopped AND expires_at > greatest(%(lease_cutoff)s, (
        SELECT max(beaten_at) FROM ns.workers WHERE beaten_at - steady_since >= expires_at - beaten_at))"""

# Steps and claims are grouped, not joined, because their statistics are always stale. A step counts as published once
# no outbox row is as old as its dispatch, and none of its visit's work is set aside. A visit of one item was
# dispatched at its last turn, which spares a closer look at nearly every task.
_UNATTENDED = f"""
    SELECT v.run_id, v.id, s.index, s.attempt, v.consumer, s.partition, s.claimed, s.crashed
    FROM ns.visits v, LATERAL (
        SELECT index, attempt, max(partition) AS partition, count(alive) > 0 AS claimed,
               bool_or(stopped) AS crashed FROM (
            SELECT index, attempt, partition, queued_at, NULL AS alive, false AS stopped
            FROM ns.running_steps WHERE visit = v.id
            UNION ALL
            SELECT generate_series(index, index + count - 1), attempt, NULL, NULL,
                   worker IN ({_ALIVE}), worker IN (SELECT id FROM ns.workers WHERE stopped)
            FROM ns.claims WHERE visit = v.id AND NOT done
        ) both_kinds GROUP BY index, attempt
        HAVING count(queued_at) > 0 AND coalesce(
            NOT bool_or(alive), max(queued_at) < least(%(sent_before)s, (SELECT min(created_at) FROM ns.outbox))
                AND NOT EXISTS (SELECT FROM ns.unsent WHERE visit = v.id))
    ) s
    WHERE v.calls > 0 AND v.kind <> 'children' AND v.state = 'open'
      AND (v.made > 1 OR v.turn < %(sent_before)s
           OR v.id IN (SELECT visit FROM ns.claims WHERE NOT done AND worker NOT IN ({_ALIVE})))
      AND NOT EXISTS (SELECT FROM ns.unchecked_results WHERE visit = v.id)"""

# A visit's first held item will do. If that one needs a person, what they do about it releases the others too.
# The cause is not cast to JSON, since Postgres refuses some of the characters that an effect's key may have.
_SETTLED_DOUBTS = f"""
    SELECT DISTINCT v.run_id, v.generation FROM ns.visits v, LATERAL (
        SELECT cause FROM ns.items WHERE visit = v.id AND state = 'held' ORDER BY index LIMIT 1) i
    WHERE v.held > 0 AND v.state = 'open' AND v.bulk_action IS NULL AND 'made' = (
        SELECT state FROM ns.effects
        WHERE id = substring(i.cause FROM '^.?"code":"{EffectInDoubt.code}","effect":([0-9]+)')::bigint)"""


class Outlook(NamedTuple):
    """What one cheap query says about whether there is anything to do."""

    now: float
    retry_due: float | None
    timer_due: float | None
    """Of a wait or a deadline."""
    in_flight: bool
    backlog: bool
    oldest_outbox_row: float | None
    consumers: int


def outlook(session: Session) -> Outlook:
    return Outlook(*session.rows(_OUTLOOK)[0])


def clock(session: Session) -> float:
    return float(session.value("SELECT ns.now()"))


def postgres_started_at(session: Session) -> float:
    return float(session.value("SELECT date_part('epoch', pg_postmaster_start_time())"))


def due_timers(session: Session, state: str, now: float, outages: Sequence[tuple[float, float]]) -> list[TimerDue]:
    """Of the items in `state`. A running one's deadline stands still during `outages` and lasting faults."""
    began, ended = map(list, zip(*outages, strict=True))
    sql = _DUE_DEADLINES if state == "running" else _DUE_TIMERS
    rows = session.rows(sql, {"state": state, "now": now, "began": began, "ended": ended})
    return [TimerDue(run_id, StepRef(*step), state) for run_id, *step in rows]


def unattended_steps(session: Session, sent_before: float, lease_cutoff: float) -> dict[StepLost, tuple[str, int]]:
    """The running steps that no live worker has claimed, each with its consumer and partition.

    A worker is dead if it has said that it stopped, or if its lease ran out before `lease_cutoff` or before the
    last of another worker's steady beats.
    """
    with session.transaction():
        session.execute("SET LOCAL enable_hashagg = off")  # or each task would go through a table sized for a fan-out
        rows = session.rows(_UNATTENDED, {"sent_before": sent_before, "lease_cutoff": lease_cutoff})
    return {
        StepLost(run_id, StepRef(*step), worker_died=claimed, crashed=crashed): (consumer, partition)
        for run_id, *step, consumer, partition, claimed, crashed in rows
    }


def late_effects(session: Session) -> list[LateEffects]:
    return [LateEffects(*row) for row in session.rows("SELECT run_id, generation FROM ns.late_effects")]


def settled_doubts(session: Session) -> list[DoubtSettled]:
    return [DoubtSettled(*row) for row in session.rows(_SETTLED_DOUBTS)]


def forget_dead_workers(session: Session) -> None:
    session.execute(
        """DELETE FROM ns.claims c
           WHERE NOT EXISTS (SELECT FROM ns.live_workers WHERE id = c.worker)
           AND NOT EXISTS (
               SELECT FROM ns.running_steps s
               WHERE s.visit = c.visit AND s.attempt = c.attempt AND s.index >= c.index AND s.index < c.index + c.count
               OFFSET 0
           )"""
    )
    session.execute("DELETE FROM ns.workers WHERE expires_at < ns.now() - 3600")
    session.execute("DELETE FROM ns.relieved_steps WHERE taken_at < ns.now() - 3600")  # their records were skipped


def forget_old_faults(session: Session) -> None:
    session.execute("DELETE FROM ns.faults WHERE expires_at < ns.now() - 86400")


def oldest_open_letters(session: Session) -> dict[str, int]:
    """By consumer, its offset on the DLQ topic. It is -1 while one is still on its way there."""
    sql = "SELECT consumer, min(coalesce(dlq_offset, -1)) FROM ns.letters WHERE closed_at IS NULL GROUP BY 1"
    return dict(session.rows(sql))
