"""One call of a handler, as the code that it calls into sees it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fanfold_consumers.app import App, Handler
from fanfold_consumers.errors import Fenced
from fanfold_foundation.postgres import Database, Session
from fanfold_foundation.settings import Settings
from fanfold_schemas.envelopes import RunFacts, Work
from fanfold_schemas.errors import FanfoldError
from fanfold_schemas.ids import Ids
from fanfold_schemas.values import ValueStore
from fanfold_topics.producer import Producer

T = TypeVar("T")

_clock_lock = threading.Lock()


@dataclass
class Services:
    """What the executions in one process share. A simulation has no database and no producer."""

    app: App
    settings: Settings
    worker_id: str
    values: ValueStore
    database: Database | None
    producer: Producer | None
    shared: dict[str, Any] = field(default_factory=dict)
    """Process-wide state of effects, model calls and the like, each under its own name."""


class Execution:
    """For a batch, `ids` and `key` are those of its first step."""

    __slots__ = (
        "_stopped_at", "_stops", "deadline", "facts", "failed", "fenced", "finishers", "finishers_block",
        "handler", "ids", "local", "protections",
        "replay", "services", "work",
    )  # fmt: skip

    def __init__(self, services: Services, handler: Handler, ids: Ids, work: Work, facts: RunFacts, replay: bool):
        self.services = services
        self.handler = handler
        self.ids = ids
        self.work = work
        self.facts = facts
        self.replay = replay
        self.deadline: float | None = None
        """On the monotonic clock. Set when the handler starts."""
        self.fenced = False
        """Its outcome no longer counts, so it must start no effect and no model call."""
        self.protections = 0
        """While above 0, a fenced handler is left running, because it is in the middle of an effect."""
        self.local: dict[str, Any] = {}
        """State of effects, model calls and the like, each under its own name."""
        self.finishers: list[Callable[[BaseException | None], None]] = []
        """Called once the output is encoded or the call has failed, before the result is sent."""
        self.failed = False
        """For them: the whole call has failed, and not only some items of a batch."""
        self.finishers_block = False
        """Set if one has I/O to do even after a success. Otherwise a success needs no thread for them."""
        self._stops = 0
        self._stopped_at = 0.0

    @property
    def key(self) -> str:
        return self.work["steps"][0]["key"]

    @property
    def shadow(self) -> bool:
        return self.facts.get("shadow", False)

    @property
    def root_run_id(self) -> str:
        return self.facts.get("root", self.ids.run_id)

    @property
    def visible_run_id(self) -> str:
        """The id on logs, model calls and events: for a delivery, that of the run which caused it."""
        return self.facts.get("cause", self.ids.run_id)

    def is_overdue(self, now: float) -> bool:
        return self.deadline is not None and not self._stops and now > self.deadline

    def check_fence(self) -> None:
        if self.fenced:
            raise Fenced("The step has timed out, or been superseded or cancelled.")

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Time in here does not count towards `timeout`."""
        with _clock_lock:
            if not self._stops:
                self._stopped_at = time.monotonic()
            self._stops += 1
        try:
            yield
        finally:
            with _clock_lock:
                if self._stops == 1 and self.deadline is not None:
                    self.deadline += time.monotonic() - self._stopped_at
                self._stops -= 1

    def query(self, action: Callable[[Session], T]) -> T:
        """Do `action`, which must be safe to repeat, waiting out any outage off the clock. This blocks."""
        if self.services.database is None:
            raise FanfoldError("This needs a real run: there is no database in a simulation or a unit test.")
        self.protections += 1  # an interrupt inside the pool could lose a connection
        try:
            with self.clock_stopped():
                return self.services.database.patiently(action)
        finally:
            self.protections -= 1


current_execution: ContextVar[Execution | None] = ContextVar("fanfold_execution", default=None)
