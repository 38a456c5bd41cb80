"""An orchestrator is healthy while its loop and its timers have both made progress lately."""

import time

from fanfold_foundation.fault_log import FaultLog, FaultSet, FaultSite
from fanfold_schemas.causes.faults import OrchestratorStalled


class Pace:
    def __init__(self) -> None:
        self.advance()

    def advance(self) -> None:
        """It has done its work, or found none."""
        self.advanced_at = time.monotonic()
        self.error = ""
        """What has kept it from advancing since, if that is known."""


class Progress:
    def __init__(self, limit: float, faults: FaultLog) -> None:
        self.messages, self.timers = Pace(), Pace()
        self._limit, self._shown = limit, FaultSet(faults)

    def stall(self) -> OrchestratorStalled | None:
        for part, pace in (("its messages", self.messages), ("its timers", self.timers)):
            if (seconds := time.monotonic() - pace.advanced_at) > self._limit:
                return OrchestratorStalled(part, seconds, pace.error)
        return None

    def show_stalls(self) -> None:
        stall = self.stall()
        self._shown.update({FaultSite("progress"): stall} if stall else {})
