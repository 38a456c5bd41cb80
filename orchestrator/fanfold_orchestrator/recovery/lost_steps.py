"""Finds the steps whose result will never come, and the timers that have run out.

A suspicion first becomes a checkpoint, which notes the end offsets of the orchestrator's topics. It is reported only
once the orchestrator has read up to them, so a result or a signal that was on time always wins. When that is slow,
or a worker has died, the unread results are looked through instead, so that nothing puts off the recovery.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from fanfold_foundation import catalog
from fanfold_foundation.fault_log import FaultLog, FaultSet, FaultSite
from fanfold_foundation.postgres import Session
from fanfold_foundation.settings import Settings
from fanfold_orchestrator.core.messages import StepLost, TimerDue
from fanfold_orchestrator.recovery.open_transactions import HeldBackRuns, readable_ends
from fanfold_orchestrator.recovery.outages import Outages
from fanfold_orchestrator.recovery.unclaimed_steps import UnclaimedSteps
from fanfold_orchestrator.recovery.unread_results import unanswered
from fanfold_orchestrator.store import sweeps
from fanfold_schemas.causes.faults import TransactionOpen
from fanfold_topics.admin import Admin, Place
from fanfold_topics.names import ORCHESTRATOR, Names

_UNCLAIMED_SECONDS = 2.0
_SLOW_CHECKPOINT_SECONDS = 1.0
_STALE_SECONDS = 3.0


@dataclass
class _Checkpoint:
    at: float
    ends: dict[Place, int]
    suspects: set[StepLost]
    held_back: dict[str, TransactionOpen]
    """The runs that have records beyond those ends, which cannot be read yet."""
    answered: set[StepLost] = field(default_factory=set)
    """Those whose results were seen among the unread ones."""
    unread: int = -1


class LostStepFinder:
    def __init__(
        self, settings: Settings, admin: Admin, outages: Outages, unclaimed: UnclaimedSteps, faults: FaultLog
    ) -> None:
        self.is_stuck = False
        """The orchestrator has come no nearer to the checkpoint since the last call."""
        self._admin, self._outages, self._unclaimed = admin, outages, unclaimed
        self._names = names = Names(settings.namespace)
        self._topics = names.signals, names.commands, names.results  # no trigger can overtake a timer
        self._held_back, self._shown = HeldBackRuns(settings), FaultSet(faults)
        self._checkpoint: _Checkpoint | None = None
        self._look_ahead_at = 0.0

    @property
    def pending(self) -> bool:
        return self._checkpoint is not None

    def rest(self) -> None:
        """Nothing is in flight or due."""
        self._unclaimed.by_consumer = {}
        self._shown.update({})

    def find(self, session: Session, now: float, timers_due: bool) -> list[StepLost | TimerDue]:
        if self._checkpoint is None:
            suspects = self._suspects(session, now)
            if not suspects and not timers_due:
                return []
            ends, held = readable_ends(self._admin, self._topics)
            held_back = self._held_back.find(ends, held, catalog.token_secret(session) if held else b"")
            self._checkpoint = _Checkpoint(now, ends, suspects, held_back)
        checkpoint = self._checkpoint
        is_reached, is_slow = self._is_reached(checkpoint, now), now >= checkpoint.at + _SLOW_CHECKPOINT_SECONDS
        found: list[StepLost | TimerDue] = []
        # A slow checkpoint that has been reached knows nothing of the workers that have died meanwhile.
        if is_slow or (not is_reached and any(one.worker_died for one in checkpoint.suspects)):
            found += self._look_ahead(session, checkpoint, now)
        if not is_reached:
            return [one for one in found if one.run_id not in checkpoint.held_back]
        self._checkpoint = None
        still = self._unattended(session, now).keys() if checkpoint.suspects else ()
        found += checkpoint.suspects.intersection(still)
        found += sweeps.due_timers(session, "waiting", checkpoint.at, self._outages.spans)
        found += sweeps.due_timers(session, "running", checkpoint.at, self._outages.spans)
        waiting = {one.run_id for one in found} & checkpoint.held_back.keys()
        self._shown.update({FaultSite("timers", run_id=run_id): checkpoint.held_back[run_id] for run_id in waiting})
        return [one for one in found if one.run_id not in waiting]

    def _is_reached(self, checkpoint: _Checkpoint, now: float) -> bool:
        if self.is_stuck and now > checkpoint.at + _STALE_SECONDS:  # a topic may have been deleted, or made again
            ends = self._admin.end_offsets(self._admin.places(self._topics))
            checkpoint.ends = {place: min(end, ends[place]) for place, end in checkpoint.ends.items() if place in ends}
        self.is_stuck = True
        positions = self._admin.positions(self._names.group(ORCHESTRATOR), list(checkpoint.ends))
        unread = sum(max(0, end - positions[place]) for place, end in checkpoint.ends.items())
        self.is_stuck, checkpoint.unread = 0 < unread == checkpoint.unread, unread
        return not unread

    def _look_ahead(self, session: Session, checkpoint: _Checkpoint, now: float) -> set[StepLost]:
        if now < self._look_ahead_at:
            return set()
        self._look_ahead_at = now + _SLOW_CHECKPOINT_SECONDS
        suspects = (checkpoint.suspects | self._suspects(session, now)) - checkpoint.answered
        if not suspects or (lost := unanswered(self._admin, self._names, suspects)) is None:
            return set()
        checkpoint.answered |= suspects - lost
        checkpoint.suspects -= lost
        return lost.intersection(self._unattended(session, now))

    def _unattended(self, session: Session, now: float) -> dict[StepLost, tuple[str, int]]:
        return sweeps.unattended_steps(session, now - _UNCLAIMED_SECONDS, self._outages.lease_cutoff(now))

    def _suspects(self, session: Session, now: float) -> set[StepLost]:
        passed: set[StepLost] = set()
        while self._unclaimed.passed:
            passed |= self._unclaimed.passed.popleft()
        suspects: set[StepLost] = set()
        unclaimed: defaultdict[str, defaultdict[int, set[StepLost]]] = defaultdict(lambda: defaultdict(set))
        for step, (consumer, partition) in self._unattended(session, now).items():
            (suspects if step.worker_died or step in passed else unclaimed[consumer][partition]).add(step)
        self._unclaimed.by_consumer = unclaimed
        return suspects
