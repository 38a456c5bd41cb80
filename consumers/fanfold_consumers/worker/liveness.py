"""A worker's lease on life, which its heartbeat renews, and its supervisor when the heartbeat cannot."""

import time
from collections.abc import Callable

from fanfold_foundation.postgres import Session
from fanfold_foundation.settings import Settings


class Pulse:
    """Shows that calls are ending, when so many hold the GIL in turn that no other thread gets it."""

    def __init__(self) -> None:
        self.listener: Callable[[], None] = lambda: None
        self._due_at = 0.0

    def give(self) -> None:
        if (now := time.monotonic()) > self._due_at:
            self._due_at = now + 1
            self.listener()


pulse = Pulse()


def beat_seconds(settings: Settings) -> float:
    return min(1, settings.worker_timeout / 10)


def stall_limit(settings: Settings) -> float:
    """How long one handler may hold the GIL, or block the event loop while others wait, before its worker ends."""
    return 6 * settings.worker_timeout


def extend(session: Session, worker_id: str, seconds: float) -> None:
    session.execute("UPDATE ns.workers SET expires_at = ns.now() + %s WHERE id = %s", [seconds, worker_id])


def mark_stopped(session: Session, worker_id: str) -> None:
    session.execute("UPDATE ns.workers SET stopped = true, serving = '{}' WHERE id = %s", [worker_id])
