"""Keeps the results that Kafka has refused, and sends them again. Their steps stay claimed, so none is run twice."""

import threading
import time
from collections import deque
from itertools import islice
from typing import NamedTuple

from fanfold_consumers.worker.claims import RecordClaim
from fanfold_foundation.failures import Backoff
from fanfold_foundation.fault_log import EVERY_CONSUMER, FaultLog, FaultSet, FaultSite
from fanfold_foundation.settings import Settings
from fanfold_schemas.causes.faults import RecordRefused
from fanfold_schemas.errors import Cause
from fanfold_topics.outlet import Outlet, writing
from fanfold_topics.producer import Producer
from fanfold_topics.records import Record


class RefusedResults(NamedTuple):
    """Those of one run, with the claims that are released once Kafka has them all."""

    records: list[Record]
    claims: list[RecordClaim]


class UnsentResults:
    def __init__(
        self, settings: Settings, producer: Producer, faults: FaultLog, released: deque[list[RecordClaim]]
    ) -> None:
        """`producer` is the one that was refused."""
        self.closed_since: float | None = None
        """Set while the topic takes no result at all."""
        self._settings, self._producer, self._released = settings, producer, released
        self._shown = FaultSet(faults)
        self._arrivals: deque[RefusedResults] = deque()
        self._arrived = threading.Event()
        self._is_ending = False

    def add(self, refused: RefusedResults) -> None:
        self._arrivals.append(refused)
        self._arrived.set()

    def end(self) -> None:
        """Makes `run` return. The steps whose results are left are dispatched again."""
        self._is_ending = True
        self._arrived.set()

    def run(self) -> None:
        closed: dict[str, Cause] = {}
        waiting: list[RefusedResults] = []
        outlet, backoff = None, Backoff()
        while not self._is_ending:
            self._arrived.wait(max(0, backoff.due_at - time.monotonic()) if waiting else None)
            self._arrived.clear()
            fresh = [self._arrivals.popleft() for _ in range(len(self._arrivals))]
            if backoff.is_due:
                fresh, waiting = waiting + fresh, []
            elif closed:
                fresh, waiting = [], waiting + fresh
            if fresh and not self._is_ending:
                outlet = outlet or Outlet(self._settings, closed, singly=True)
                closed.clear()
                is_all, (left, obstacles) = not waiting, self._send(outlet, fresh)
                waiting += left
                self.closed_since = (self.closed_since or time.monotonic()) if closed else None
                if is_all:
                    self._shown.update(obstacles)
                    backoff.fail() if waiting else backoff.reset()

    def _send(self, outlet: Outlet, some: list[RefusedResults]) -> tuple[list[RefusedResults], dict[FaultSite, Cause]]:
        """Returns what is left, and why."""
        records = [record for refused in some for record in refused.records]
        outcomes = zip(records, outlet.deliver(records, lambda: self._is_ending), strict=True)
        self._producer.look_up([records[0].topic])
        left, obstacles = [], {}
        for refused in some:
            own = [
                (record, cause) for record, cause in islice(outcomes, len(refused.records)) if isinstance(cause, Cause)
            ]
            if not own:
                self._released.append(refused.claims)
                continue
            left.append(RefusedResults([record for record, _ in own], refused.claims))
            record, cause = own[0]
            run_id = record.key if isinstance(cause, RecordRefused) else ""
            obstacles[writing(record.topic, EVERY_CONSUMER, run_id or "")] = cause
        return left, obstacles
