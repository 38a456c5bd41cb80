"""Notices records on any number of topics through one client, which joins no group and commits nothing."""

from collections.abc import Mapping

from confluent_kafka import Consumer, Message, TopicPartition

from fanfold_foundation.settings import Settings
from fanfold_topics.config import make_client

_DEFAULTS = {
    "fetch.wait.max.ms": 1000,
    "max.partition.fetch.bytes": 1024,  # a broker still sends one whole batch
    "queued.min.messages": 100,
    "fetch.queue.backoff.ms": 10,
    "log_level": 3,  # offsets that have expired are for the topic's reader to report
}


class Doorbell:
    """For one thread."""

    def __init__(self, settings: Settings, group: str) -> None:
        """The client must name a `group`, which it leaves alone."""
        required = {"group.id": group, "enable.auto.commit": False, "auto.offset.reset": "earliest"}
        self._client = make_client(Consumer, settings, _DEFAULTS, required)
        self._watched: dict[str, Mapping[int, int]] = {}

    def watch(self, positions: Mapping[str, Mapping[int, int]]) -> None:
        """Listen from these offsets, by topic and partition, in place of any earlier ones for those topics."""
        earlier = [TopicPartition(topic, number) for topic in positions for number in self._watched.get(topic, ())]
        later = [TopicPartition(topic, *place) for topic, own in positions.items() for place in own.items()]
        if earlier:
            self._client.incremental_unassign(earlier)
        if later:
            self._client.incremental_assign(later)
        self._watched.update(positions)

    def records(self, timeout: float) -> list[Message]:
        """Those that have arrived since the previous call. Errors are left for a topic's reader to meet."""
        first = self._client.poll(timeout)
        return [] if first is None else [each for each in (first, *self._client.consume(1000, 0)) if not each.error()]

    def rings(self, timeout: float) -> dict[str, dict[int, int]]:
        """The last offset that has been seen since the previous call, by topic and partition."""
        rung: dict[str, dict[int, int]] = {}
        for message in self.records(timeout):
            rung.setdefault(message.topic() or "", {})[message.partition() or 0] = message.offset() or 0
        return rung

    def close(self) -> None:
        self._client.close()
