"""The orchestrator's reader. A topic that it cannot read does not keep it from the others."""

import time
from collections.abc import Callable

from fanfold_foundation.failures import Backoff
from fanfold_foundation.fault_log import EVERY_CONSUMER, FaultLog, FaultSite
from fanfold_schemas.errors import Cause
from fanfold_topics.names import Names
from fanfold_topics.reader import Reader

OnRefusal = Callable[[str, Cause], None]

_REJOIN_SECONDS = 5.0
"""A new reader that is still refused finds that out within this time."""


class Inbox:
    def __init__(self, names: Names, faults: FaultLog, connect: Callable[[OnRefusal], Reader]) -> None:
        self._refusal: Cause | None = None
        self._cut_off_until = 0.0
        self._names, self._faults, self._connect = names, faults, connect
        self._backoff = Backoff(1, 8)
        self.reader = connect(self._refused)

    @property
    def is_cut_off(self) -> bool:
        """Whether it cannot read results, without which no run moves."""
        return time.monotonic() < self._cut_off_until

    def _refused(self, topic: str, cause: Cause) -> None:
        if self._refusal is None:
            self._backoff.fail()
        self._refusal = cause
        if self._backoff.failures > 1:  # once, it may be a new topic that not every broker knows yet
            holds_up = EVERY_CONSUMER if topic == self._names.results else ""
            self._faults.report(FaultSite(f"read {topic}", holds_up), cause)
            if holds_up:
                self._cut_off_until = self._backoff.due_at + _REJOIN_SECONDS

    def try_again_if_due(self) -> None:
        """Call it once all that was read is applied. Only a new reader finds out soon that a refusal is over."""
        if self._refusal and self._backoff.is_due:
            self.close()
            self._refusal, self.reader = None, self._connect(self._refused)

    def close(self) -> None:
        self.reader.close()
