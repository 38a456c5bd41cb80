"""Finds out whether the run that a deferred command waits for is coming.

It is not, once the orchestrator has read every trigger and every start of a child that had been sent, and no parent has
yet to start it. Only then is the command refused.
"""

from collections import defaultdict
from dataclasses import dataclass

from fanfold_foundation.postgres import Session
from fanfold_orchestrator.core.messages import DeferralDue
from fanfold_orchestrator.store import deferred
from fanfold_topics.admin import Admin, Place
from fanfold_topics.names import ORCHESTRATOR, Names

_GRACE_SECONDS = 3.0
"""For a sender who hears no refusal. It may have written the trigger a moment later, or through another producer."""

_Suspect = tuple[str, str, str | None]
"""A command's id, its run, and that run's nearest ancestor that exists."""


@dataclass
class _StartsToRead:
    suspects: set[_Suspect]
    unpublished: set[int]
    ends: dict[Place, int] | None = None


class MissingRunFinder:
    def __init__(self, admin: Admin, names: Names) -> None:
        self._admin, self._names = admin, names
        self._checkpoint: _StartsToRead | None = None

    @property
    def pending(self) -> bool:
        return self._checkpoint is not None

    def find(self, session: Session, now: float) -> list[DeferralDue]:
        commands = deferred.waiting(session)
        # Another orchestrator started these while their commands were being deferred.
        due: defaultdict[str, set[str]] = defaultdict(set, {one.run_id: set() for one in commands if one.has_started})
        if self._checkpoint is None and (suspects := self._suspects(session, commands, now)):
            self._checkpoint = _StartsToRead(suspects, deferred.unpublished(session))
        if self._checkpoint and self._is_reached(session, self._checkpoint):
            suspects, self._checkpoint = self._checkpoint.suspects, None
            for command_id, run_id, _ in suspects & self._suspects(session, commands, now):
                due[run_id].add(command_id)
        return [DeferralDue(run_id, frozenset(in_vain)) for run_id, in_vain in due.items()]

    def _suspects(self, session: Session, commands: list[deferred.WaitingCommand], now: float) -> set[_Suspect]:
        late = [one for one in commands if not one.has_started and (one.awaited or now - one.at > _GRACE_SECONDS)]
        ancestors = deferred.nearest_ancestors(session, {one.run_id for one in late})
        return {
            (one.id, one.run_id, ancestors[one.run_id].id if one.run_id in ancestors else None)
            for one in late
            if not deferred.is_expected(ancestors.get(one.run_id), one.run_id, one.awaited)
        }

    def _is_reached(self, session: Session, checkpoint: _StartsToRead) -> bool:
        if (
            checkpoint.ends is None
            and checkpoint.unpublished
            and checkpoint.unpublished & deferred.unpublished(session)
        ):
            return False
        # A start behind an open transaction counts. A topic that has been made again may never reach its old end.
        ends = self._admin.written_offsets(self._admin.places(self._names.starts))
        checkpoint.ends = {at: min(end, ends[at]) for at, end in (checkpoint.ends or ends).items() if at in ends}
        return self._admin.has_read(self._names.group(ORCHESTRATOR), checkpoint.ends)
