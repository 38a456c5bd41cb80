"""Keeps a worker clear of the steps that a restore of Postgres has lost, whose ids may now mean other items."""

import logging
import time
from collections.abc import Callable

from confluent_kafka import Message

from fanfold_foundation.postgres import Database, Session

log = logging.getLogger("fanfold.worker")

_RESTORES = "SELECT backup_at, recovered_at FROM ns.restores ORDER BY id"
_POLL_SECONDS = 0.25


class RestoreWatch:
    def __init__(self, on_restore: Callable[[], None]) -> None:
        self._on_restore = on_restore
        self._spans: list[tuple[float, float]] = []

    def wait(self, database: Database, is_stopping: Callable[[], bool]) -> bool:
        """Before the first heartbeat, since a recovery waits for every worker to be gone. False if it gave up."""
        has_said = False
        while not is_stopping():
            self._spans = database.patiently(lambda session: session.rows(_RESTORES), is_stopping)
            if not self._spans or self._spans[-1][1] is not None:
                return True
            if not has_said:
                log.warning("Postgres has been restored, and this worker waits for its recovery.")
            has_said = True
            time.sleep(_POLL_SECONDS)
        return False

    def check(self, session: Session) -> None:
        if session.rows(_RESTORES) != self._spans:
            self._on_restore()

    def without_lost(self, messages: list[Message]) -> list[Message]:
        """A step among the others that is still wanted is found to be lost, and is sent again."""
        for start, end in self._spans:
            messages = [message for message in messages if not start < message.timestamp()[1] / 1000 < end]
        return messages
