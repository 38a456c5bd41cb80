"""Finds the steps whose result will never come, and the timers that have run out.

Nothing is declared until every record that was in the orchestrator's topics at the moment of suspicion has been
applied, so a result or a signal that was on time always wins.
"""

from dataclasses import dataclass

from fanfold_foundation.postgres import Session
from fanfold_orchestrator.core.messages import Finding
from fanfold_orchestrator.recovery.outages import Outages
from fanfold_schemas.ids import StepRef
from fanfold_topics.admin import Admin, Place
from fanfold_topics.names import ORCHESTRATOR, Names

_AT_A_TIME = 5000
_UNCLAIMED_SECONDS = 2.0

_DUE = f"""
    SELECT v.run_id, visit, index, attempt, i.state FROM (
        SELECT visit, index, attempt, state FROM ns.items WHERE state = %(state)s AND due_at <= %(now)s
        AND (state <> 'running' OR %(now)s >= due_at + (
            SELECT sum(greatest(0, ended - greatest(began, queued_at)))
            FROM unnest(%(began)s::float8[], %(ended)s::float8[]) outage(began, ended)))
        ORDER BY due_at LIMIT {_AT_A_TIME}
    ) i JOIN ns.visits v ON v.id = i.visit AND v.state = 'open'"""

# A step counts as published once no outbox row is as old as its dispatch.
_UNATTENDED = """
    SELECT v.run_id, i.visit, i.index, i.attempt, v.consumer, i.partition, c.worker IS NOT NULL
    FROM ns.visits v
    JOIN LATERAL (
        SELECT visit, index, attempt, partition, queued_at FROM ns.items
        WHERE visit = v.id AND state = 'running' OFFSET 0
    ) i ON true
    LEFT JOIN LATERAL (
        SELECT worker FROM ns.claims WHERE (visit, index, attempt) = (i.visit, i.index, i.attempt) AND NOT done OFFSET 0
    ) c ON true
    LEFT JOIN ns.workers w ON w.id = c.worker
    WHERE v.calls > 0 AND v.kind <> 'children' AND v.state = 'open' AND CASE
        WHEN c.worker IS NULL THEN i.queued_at < least(%(now)s - %(unclaimed)s, (SELECT min(created_at) FROM ns.outbox))
        ELSE w.id IS NULL OR w.stopped OR (w.expires_at < %(now)s AND %(heartbeats_due)s < %(now)s)
    END"""


@dataclass
class _Checkpoint:
    at: float
    ends: dict[Place, int]
    suspects: set[Finding]


class LossFinder:
    def __init__(self, admin: Admin, names: Names, outages: Outages) -> None:
        self._admin, self._names, self._outages = admin, names, outages
        self._checkpoint: _Checkpoint | None = None
        self._marks: dict[Place, tuple[int, set[Finding]]] = {}
        """For a partition: an end offset, and the unclaimed steps that had been published before it."""

    @property
    def pending(self) -> bool:
        return self._checkpoint is not None

    def due_retries(self, session: Session, now: float) -> list[Finding]:
        return self._due(session, "delayed", now)

    def _due(self, session: Session, state: str, now: float) -> list[Finding]:
        began, ended = map(list, zip(*self._outages.spans, strict=True))
        rows = session.rows(_DUE, {"state": state, "now": now, "began": began, "ended": ended})
        return [Finding(run_id, StepRef(*step), "due", state) for run_id, *step, state in rows]

    def find(self, session: Session, now: float, timers_due: bool) -> list[Finding]:
        if self._checkpoint is None:
            suspects = self._suspects(session, now)
            if not suspects and not timers_due:
                return []
            ends = self._admin.end_offsets(self._admin.places(self._names.inbox))
            self._checkpoint = _Checkpoint(now, ends, suspects)
        checkpoint = self._checkpoint
        positions = self._admin.positions(self._names.group(ORCHESTRATOR), list(checkpoint.ends))
        if any(positions[place] < end for place, end in checkpoint.ends.items()):
            return []
        self._checkpoint = None
        still = self._unattended(session, now).keys() if checkpoint.suspects else ()
        return [
            *checkpoint.suspects.intersection(still),
            *self._due(session, "waiting", checkpoint.at),
            *self._due(session, "running", checkpoint.at),
        ]

    def _unattended(self, session: Session, now: float) -> dict[Finding, tuple[str, int]]:
        params = {"now": now, "heartbeats_due": self._outages.heartbeats_due, "unclaimed": _UNCLAIMED_SECONDS}
        rows = session.rows(_UNATTENDED, params)
        return {
            Finding(run_id, StepRef(*step), "worker_died" if claimed else "vanished"): (consumer, partition)
            for run_id, *step, consumer, partition, claimed in rows
        }

    def _suspects(self, session: Session, now: float) -> set[Finding]:
        # Offsets are read before claims, because a worker claims before it commits.
        passed: set[Finding] = set()
        for topic in {topic for topic, _ in self._marks}:
            group = self._names.group(topic.removeprefix(self._names.work("")))
            for place, position in self._admin.positions(
                group, [one for one in self._marks if one[0] == topic]
            ).items():
                if position >= self._marks[place][0]:
                    passed |= self._marks.pop(place)[1]
        unattended = self._unattended(session, now)
        suspects = {finding for finding in unattended if finding.kind == "worker_died" or finding in passed}
        unclaimed: dict[Place, set[Finding]] = {}
        for finding, (consumer, partition) in unattended.items():
            if finding not in suspects:
                unclaimed.setdefault((self._names.work(consumer), partition), set()).add(finding)
        self._marks = {place: mark for place, mark in self._marks.items() if place in unclaimed}
        for place, end in self._admin.end_offsets(unclaimed.keys() - self._marks.keys()).items():
            self._marks[place] = end, unclaimed[place]
        return suspects


def forget_dead_workers(session: Session) -> None:
    session.execute(
        """DELETE FROM ns.claims c
           WHERE NOT EXISTS (SELECT FROM ns.workers WHERE id = c.worker AND NOT stopped AND expires_at > ns.now())
           AND NOT EXISTS (
               SELECT FROM ns.items i WHERE (i.visit, i.index, i.attempt) = (c.visit, c.index, c.attempt)
               AND i.state = 'running' OFFSET 0
           )"""
    )
    session.execute("DELETE FROM ns.workers WHERE expires_at < ns.now() - 3600")
