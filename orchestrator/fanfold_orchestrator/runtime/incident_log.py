"""The log lines for dead letters, and for runs that block or fail. A flood of them is counted, not written."""

import logging
import time

from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_schemas.ids import Ids

log = logging.getLogger("fanfold.incidents")
log.addHandler(logging.NullHandler())  # a command that runs an orchestrator for a moment tells of these itself

LINES_PER_WINDOW = 50
WINDOW_SECONDS = 10.0


class _RateLimit:
    def __init__(self, what: str) -> None:
        self._what = what
        self._began, self._count = 0.0, 0

    def take(self) -> bool:
        if not self._count:
            self._began = time.monotonic()
        self._count += 1
        return self._count <= LINES_PER_WINDOW

    def renew(self, early: bool) -> None:
        if self._count and (early or time.monotonic() - self._began > WINDOW_SECONDS):
            if (left_out := self._count - LINES_PER_WINDOW) > 0:
                log.warning("%d more %s were not logged.", left_out, self._what)
            self._count = 0


class IncidentLog:
    def __init__(self) -> None:
        self._letters = _RateLimit("dead letters")
        self._runs = _RateLimit("blocked or failed runs")

    def notice(self, unit: UnitOfWork) -> None:
        for letter in unit.changes.letters:
            if letter.closed_at is None and self._letters.take():
                ids = Ids(letter.run_id, letter.step_id, letter.traceparent)
                facts = {"letter": letter.id, "consumer": letter.consumer, "node": letter.node, "key": letter.key}
                log.warning("Dead letter (%s): %s", letter.letter_class, letter.summary, extra=ids._asdict() | facts)
        for generation in unit.changes.announced:
            if generation.status in ("blocked", "failed") and self._runs.take():
                run = generation.run
                ids = Ids(run.id, f"generation-{generation.number}", run.traceparent)
                reason = generation.reason.partition("\n")[0]
                log.warning("Run %s: %s", generation.status, reason, extra=ids._asdict() | {"workflow": run.workflow})

    def tick(self, last: bool = False) -> None:
        """Call it often, and once more at the end."""
        self._letters.renew(last)
        self._runs.renew(last)
