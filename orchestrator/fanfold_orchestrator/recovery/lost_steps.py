"""Finds the steps whose result will never come, and the timers that have run out.

A suspicion first becomes a checkpoint, which notes the end offsets of the orchestrator's topics. It is reported only
once the orchestrator has read up to them, so a result or a signal that was on time always wins. When that is slow,
the unread results are looked through instead, so that one dead process does not put off the recovery from another.
"""

from dataclasses import dataclass

from fanfold_foundation.postgres import Session
from fanfold_orchestrator.core.messages import StepLost, TimerDue
from fanfold_orchestrator.recovery.outages import Outages
from fanfold_orchestrator.recovery.unread_results import unanswered
from fanfold_orchestrator.store import sweeps
from fanfold_topics.admin import Admin, Place
from fanfold_topics.names import ORCHESTRATOR, Names

_UNCLAIMED_SECONDS = 2.0
_SLOW_CHECKPOINT_SECONDS = 1.0
_GROUPS_AT_A_TIME = 8
"""Each takes a Kafka client of its own, and timers wait meanwhile."""


@dataclass
class _Checkpoint:
    at: float
    ends: dict[Place, int]
    suspects: set[StepLost]
    looked_ahead_at: float
    answered: set[StepLost]
    """Those whose results were seen among the unread ones."""


class LostStepFinder:
    def __init__(self, admin: Admin, names: Names, outages: Outages) -> None:
        self._admin, self._names, self._outages = admin, names, outages
        self._checkpoint: _Checkpoint | None = None
        self._marks: dict[Place, tuple[int, set[StepLost]]] = {}
        """For a partition: an end offset, and the unclaimed steps that had been published before it."""
        self._last_topic = ""

    @property
    def pending(self) -> bool:
        return self._checkpoint is not None

    def find(self, session: Session, now: float, timers_due: bool) -> list[StepLost | TimerDue]:
        if self._checkpoint is None:
            suspects = self._suspects(session, now)
            if not suspects and not timers_due:
                return []
            ends = self._admin.end_offsets(self._admin.places(self._names.inbox))
            self._checkpoint = _Checkpoint(now, ends, suspects, now, set())
        checkpoint = self._checkpoint
        if not self._admin.has_read(self._names.group(ORCHESTRATOR), checkpoint.ends):
            return [*self._look_ahead(session, checkpoint, now)]
        self._checkpoint = None
        still = self._unattended(session, now).keys() if checkpoint.suspects else ()
        return [
            *checkpoint.suspects.intersection(still),
            *sweeps.due_timers(session, "waiting", checkpoint.at, self._outages.spans),
            *sweeps.due_timers(session, "running", checkpoint.at, self._outages.spans),
        ]

    def _look_ahead(self, session: Session, checkpoint: _Checkpoint, now: float) -> set[StepLost]:
        if now < checkpoint.looked_ahead_at + _SLOW_CHECKPOINT_SECONDS:
            return set()
        checkpoint.looked_ahead_at = now
        suspects = (checkpoint.suspects | self._suspects(session, now)) - checkpoint.answered
        if not suspects or (lost := unanswered(self._admin, self._names, suspects)) is None:
            return set()
        checkpoint.answered |= suspects - lost
        checkpoint.suspects -= lost
        return lost.intersection(self._unattended(session, now))

    def _unattended(self, session: Session, now: float) -> dict[StepLost, tuple[str, int]]:
        return sweeps.unattended_steps(session, now - _UNCLAIMED_SECONDS, self._outages.lease_cutoff(now))

    def _suspects(self, session: Session, now: float) -> set[StepLost]:
        # Offsets are read before claims, because a worker claims before it commits.
        passed: set[StepLost] = set()
        topics = sorted({topic for topic, _ in self._marks}, key=lambda topic: (topic <= self._last_topic, topic))
        for topic in topics[:_GROUPS_AT_A_TIME]:
            self._last_topic = topic
            group = self._names.group(topic.removeprefix(self._names.work("")))
            for place, position in self._admin.positions(
                group, [one for one in self._marks if one[0] == topic]
            ).items():
                if position >= self._marks[place][0]:
                    passed |= self._marks.pop(place)[1]
        unattended = self._unattended(session, now)
        suspects = {step for step in unattended if step.worker_died or step in passed}
        unclaimed: dict[Place, set[StepLost]] = {}
        for step, (consumer, partition) in unattended.items():
            if step not in suspects:
                unclaimed.setdefault((self._names.work(consumer), partition), set()).add(step)
        self._marks = {place: mark for place, mark in self._marks.items() if place in unclaimed}
        for place, end in self._admin.end_offsets(unclaimed.keys() - self._marks.keys()).items():
            self._marks[place] = end, unclaimed[place]
        return suspects
