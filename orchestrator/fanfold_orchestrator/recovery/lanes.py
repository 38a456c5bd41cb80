"""Background jobs. Each fails alone and backs off, and a lane is a thread for jobs that may wait for each other."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fanfold_foundation.failures import Backoff, describe, is_passing
from fanfold_foundation.fault_log import FaultLog, FaultSite
from fanfold_foundation.postgres import Database, Session
from fanfold_orchestrator.core.messages import Message
from fanfold_schemas.causes.faults import JobFailing

log = logging.getLogger("fanfold.orchestrator")

_OUTAGE_RETRY_SECONDS = 0.25
_LONG_OUTAGE_SECONDS = 30.0
_REST_SECONDS = 0.02


class JobContext(NamedTuple):
    database: Database
    faults: FaultLog
    stopping: threading.Event


class PeriodicJob:
    """It may return messages for the loop."""

    def __init__(
        self, name: str, every: float, do: Callable[[Session], Sequence[Message] | None], delay: float = 0
    ) -> None:
        """`name` completes the sentence "The orchestrator keeps failing at ..."."""
        self.name, self._every, self._do = name, every, do
        self.error: Exception | None = None
        """Of its last try."""
        self._next_at, self._failing_since = time.monotonic() + delay, 0.0
        self._backoff = Backoff()

    @property
    def due_at(self) -> float:
        return max(self._next_at, self._backoff.due_at)

    def run_in(self, seconds: float) -> None:
        self._next_at = min(self._next_at, time.monotonic() + seconds)

    def run_if_due(self, context: JobContext) -> Sequence[Message]:
        """Never raises."""
        if time.monotonic() < self.due_at or context.stopping.is_set():
            return ()
        self._next_at = time.monotonic() + self._every
        try:
            with context.database.session() as session:
                found = self._do(session) or ()
        except Exception as error:
            if not context.stopping.is_set():
                self._fail(error, context.faults)
            return ()
        if self.error:
            self.error = None
            self._backoff.reset()
            context.faults.clear(FaultSite(self.name))
        return found

    def _fail(self, error: Exception, faults: FaultLog) -> None:
        is_first, self.error, now = self.error is None, error, time.monotonic()
        self._backoff.fail()
        is_outage = is_passing(error, self._backoff.failures)
        self._failing_since = now if is_first else self._failing_since
        self.run_in(0)
        if is_outage:
            self._backoff.due_at = now + _OUTAGE_RETRY_SECONDS
        if is_first and is_outage:
            log.warning("An outage holds up %s: %s", self.name, describe(error))
        elif is_first:
            log.error("The orchestrator failed at %s, and will try again.", self.name, exc_info=error)
        if not is_outage or now - self._failing_since > _LONG_OUTAGE_SECONDS:
            faults.report(FaultSite(self.name), JobFailing(self.name, describe(error)))


class Lane(threading.Thread):
    def __init__(
        self,
        name: str,
        jobs: Sequence[PeriodicJob],
        context: JobContext,
        hand_over: Callable[[Sequence[Message]], object],
    ) -> None:
        super().__init__(name=f"fanfold-{name}", daemon=True)
        self.wake = threading.Event()
        self._jobs, self._job_context, self._hand_over = jobs, context, hand_over

    def run(self) -> None:
        while not self._job_context.stopping.wait(_REST_SECONDS):
            self.wake.clear()
            for job in self._jobs:
                if self._hand_over(job.run_if_due(self._job_context)):
                    job.run_in(0)  # there may be more
            if not self._job_context.stopping.is_set():
                self.wake.wait(min(job.due_at for job in self._jobs) - time.monotonic())
