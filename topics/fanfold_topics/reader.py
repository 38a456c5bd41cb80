"""Reading topics as a member of a group. One thread uses a reader."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from fanfold_foundation.settings import Settings
from fanfold_schemas.errors import Unavailable
from fanfold_topics.config import make_client

log = logging.getLogger("fanfold.kafka")

# The classic protocol, because there the client chooses how soon a dead member's partitions move.
_DEFAULTS = {
    "session.timeout.ms": 6000,
    "heartbeat.interval.ms": 1000,
    "fetch.queue.backoff.ms": 10,
    "receive.message.max.bytes": 2**31 - 1,  # a batch that unpacks past this would stop its partition
    "queued.max.messages.kbytes": 16384,
    "topic.metadata.refresh.interval.ms": 30_000,
}


def origin(message: Message) -> str:
    return f"{message.topic()}:{message.partition()}:{message.offset()}"


class Reader:
    """Offsets move only by `commit`, which covers all that `read` has returned."""

    def __init__(
        self,
        settings: Settings,
        group: str,
        topics: Sequence[str],
        on_assignment: Callable[[list[int]], None] = lambda partitions: None,
        start: str = "earliest",
        siblings: int = 1,
    ) -> None:
        """`siblings` is how many readers the process has, this one included."""
        # Data ends a fetch at once. An empty one delays a new assignment if it is long, and costs CPU if it is short.
        fetch_wait_ms = min(500, max(100, 30 * siblings))
        self._on_assignment = on_assignment
        self._assigned: list[TopicPartition] = []
        self._read: list[Message] = []
        self._committed: dict[tuple[str, int], int] = {}
        self._paused = False
        self._client = make_client(
            confluent_kafka.Consumer,
            settings,
            _DEFAULTS | {"fetch.wait.max.ms": fetch_wait_ms},
            {"group.id": group, "enable.auto.commit": False, "auto.offset.reset": start},
        )
        self._client.subscribe(list(topics), on_assign=self._assign, on_revoke=self._revoke, on_lost=self._lose)

    def read(self, limit: int, timeout: float) -> list[Message]:
        """Wait up to `timeout` for one record, then take whatever else has arrived."""
        first = self._client.poll(timeout)
        if first is None:
            return []
        self._read = [first]
        # A rebalance during this call empties `_read`: those records will be read again by their next owner.
        rest = self._client.consume(limit - 1, 0) if limit > 1 else []
        # If it also ends during the call, `rest` may be from the new assignment, and the next commit covers that.
        messages, self._read = [*self._read, *rest] if self._read or self._assigned else [], []
        for message in messages:
            if message.error():
                return [message for message in messages if self._is_record(message)]
        return messages

    def _is_record(self, message: Message) -> bool:
        error = message.error()
        if error is None:
            return True
        if error.fatal() or error.code() in (
            KafkaError.TOPIC_AUTHORIZATION_FAILED,
            KafkaError.GROUP_AUTHORIZATION_FAILED,
        ):
            raise Unavailable(f"Kafka refused to let us read: {error.str()}")
        log.warning("Kafka: %s", error.str())
        return False

    def commit(self) -> None:
        """Does not wait. The offsets are committed once more before their partitions are given up."""
        positions = [place for place in self._client.position(self._assigned) if place.offset >= 0]
        moved = [place for place in positions if self._committed.get((place.topic, place.partition)) != place.offset]
        if moved:
            self._client.commit(offsets=moved, asynchronous=True)
            self._committed.update({(place.topic, place.partition): place.offset for place in moved})

    def recommit(self) -> None:
        """Commit again, in case an outage swallowed a commit."""
        self._committed.clear()
        self.commit()

    def pause(self, paused: bool) -> None:
        """Stop fetching without leaving the group. `read` must still be called."""
        if paused != self._paused:
            self._paused = paused
            if paused:
                self._client.pause(self._assigned)
                return
            self._client.resume(self._assigned)
            for place in self._client.position(self._assigned):
                if place.offset >= 0:
                    with suppress(KafkaException):
                        self._client.seek(place)  # or the first fetch comes up to a second late

    def _assign(self, client: confluent_kafka.Consumer, partitions: list[TopicPartition]) -> None:
        client.assign(partitions)
        (client.pause if self._paused else client.resume)(partitions)
        self._assigned = [TopicPartition(place.topic, place.partition) for place in partitions]
        self._on_assignment([place.partition for place in partitions])

    def _revoke(self, client: confluent_kafka.Consumer, partitions: list[TopicPartition]) -> None:
        if self._committed:
            offsets = [TopicPartition(topic, number, offset) for (topic, number), offset in self._committed.items()]
            with suppress(KafkaException):  # then they are read again, which is harmless
                client.commit(offsets=offsets, asynchronous=False)
        self._lose(client, partitions)

    def _lose(self, _client: confluent_kafka.Consumer, _partitions: list[TopicPartition]) -> None:
        self._assigned, self._read = [], []
        self._committed.clear()
        self._on_assignment([])

    def close(self) -> None:
        self._client.close()
