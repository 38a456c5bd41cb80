"""Goes on reading topics while a group's rebalance waits for a dead member, which stops every other member too."""

import math
import time
from collections.abc import Sequence

from confluent_kafka import Consumer, Message, TopicPartition

from fanfold_foundation.settings import Settings
from fanfold_topics.config import UNGROUPED, make_client
from fanfold_topics.group_offsets import Place

_PATIENCE_SECONDS = 1.5
"""A rebalance among live members is over sooner."""


class ReliefReader:
    """It starts at the group's offsets and commits none, so it is only for records that may be handled twice."""

    def __init__(self, settings: Settings, group: str, places: Sequence[Place]) -> None:
        self._settings, self._group, self._places = settings, group, places
        self._client: Consumer | None = None
        self._due_at = math.inf
        self._is_reading = False

    def stand_by(self) -> None:
        """A rebalance has begun."""
        self._due_at = min(self._due_at, time.monotonic() + _PATIENCE_SECONDS)

    def stand_down(self) -> None:
        """It is over."""
        if self._client and self._is_reading:
            self._client.unassign()
        self._due_at, self._is_reading = math.inf, False

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def read(self, limit: int) -> list[Message]:
        """What has arrived, without waiting. Errors are left for the group's reader to meet."""
        if not (self._places and self.is_due):
            return []
        if self._client is None:
            # Where the group has no offset, only its own reader knows what comes next, and no record may overtake that.
            required = {"group.id": self._group, "enable.auto.commit": False, "auto.offset.reset": "error"}
            self._client = make_client(Consumer, self._settings, UNGROUPED, required)
        if not self._is_reading:
            self._client.assign([TopicPartition(*place) for place in self._places])
            self._is_reading = True
        return [message for message in self._client.consume(limit, 0) if not message.error()]

    def close(self) -> None:
        if self._client:
            self._client.close()
