"""The sweeper's findings that the loop could not apply. They are found again, and must not hold up the rest."""

from collections.abc import Sequence

from fanfold_foundation.failures import Backoff
from fanfold_foundation.fault_log import FaultLog, FaultSite
from fanfold_orchestrator.core.messages import Message, Received
from fanfold_schemas.causes.faults import JobFailing


class Quarantine:
    """By run, since whatever breaks one finding of a run is likely to break the others."""

    def __init__(self, faults: FaultLog) -> None:
        self._faults = faults
        self._backoffs: dict[str, Backoff] = {}

    def add(self, run_id: str, error: str) -> None:
        backoff = self._backoffs.setdefault(run_id, Backoff(1, 10))
        if backoff.is_due:
            backoff.fail()
        self._faults.report(_site(run_id), JobFailing(f"moving the run {run_id!r} on", error))

    def holds(self, message: Message) -> bool:
        backoff = None if isinstance(message, Received) else self._backoffs.get(message.run_id)
        return backoff is not None and not backoff.is_due

    def release(self, applied: Sequence[Message]) -> None:
        for message in applied if self._backoffs else ():
            if not isinstance(message, Received) and message.run_id in self._backoffs and not self.holds(message):
                del self._backoffs[message.run_id]
                self._faults.clear(_site(message.run_id))


def _site(run_id: str) -> FaultSite:
    return FaultSite("findings", run_id=run_id)
