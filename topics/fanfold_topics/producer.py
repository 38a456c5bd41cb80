"""Producing records durably. Delivery is retried for as long as an outage lasts."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Message

from fanfold_foundation.failures import is_passing
from fanfold_foundation.settings import Settings
from fanfold_schemas.causes.faults import WritesUnanswered
from fanfold_schemas.causes.setup import NotDelivered
from fanfold_schemas.errors import Cause, Unavailable
from fanfold_topics.config import make_client
from fanfold_topics.obstacles import obstacle
from fanfold_topics.records import Record

OnDelivery = Callable[[KafkaError | None, Message], None]
Outcome = int | Cause
"""A record's offset, or what kept it from its topic."""

_FIRST_LOOK_SECONDS = 0.5
SILENCE_SECONDS = 3.0
"""A topic that acknowledges nothing for this long, although Kafka answers, has a fault of its own."""


class Producer:
    """Thread-safe. Delivery callbacks run inside `poll` and `flush`."""

    def __init__(self, settings: Settings, linger_ms: float = 1, singly: bool = False) -> None:
        """Kafka refuses a batch as a whole. Records that are sent `singly` do not share one record's fate."""
        self._settings = settings
        self._defaults = {
            "linger.ms": linger_ms,
            "compression.type": "lz4",
            "partitioner": "murmur2_random",
            "retry.backoff.ms": 20,
        }
        self._required = {"acks": "all", "enable.idempotence": True, "message.timeout.ms": 0}
        if singly:
            self._required["batch.num.messages"] = 1
        self._client = self._connect()

    def _connect(self) -> confluent_kafka.Producer:
        client = make_client(confluent_kafka.Producer, self._settings, self._defaults, self._required)
        # Until the brokers are known, the request for a producer id fails, and is retried only after 500 ms.
        with suppress(KafkaException):
            client.cluster_id(timeout=0.2)
        return client

    def renew(self) -> None:
        """Forget all that is known of the topics, and fail the records that are on their way."""
        old, self._client = self._client, self._connect()
        with suppress(KafkaException):
            old.purge()
            old.flush(0.1)

    def send(self, record: Record, on_delivery: OnDelivery | None) -> None:
        topic, key, value, headers, partition = record
        while True:
            try:
                return self._client.produce(topic, value, key, partition, on_delivery, headers=headers)
            except BufferError:
                self._client.poll(0.1)
            except KafkaException as error:
                if error.args[0].code() != KafkaError._FATAL:
                    raise
                self.renew()

    def send_afresh(self, record: Record, on_delivery: OnDelivery) -> None:
        """As `send`, but a fault that the client remembers is first checked with Kafka. Raises `Unavailable`."""
        with suppress(KafkaException):
            return self.send(record, on_delivery)
        self.look_up([record.topic])
        try:
            return self.send(record, on_delivery)
        except KafkaException as error:
            raise Unavailable(obstacle(record.topic, "write", error.args[0])) from error

    def poll(self, timeout: float) -> None:
        self._client.poll(timeout)

    def flush(self, timeout: float) -> bool:
        """Whether every record sent so far has been answered."""
        try:
            return self._client.flush(timeout) == 0
        except KafkaException as error:
            if not error.args[0].fatal():
                raise
            self.renew()
            return True

    def look_up(self, topics: Iterable[str]) -> dict[str, Cause] | None:
        """What Kafka has against these topics, or None if it does not answer. The client learns of any change too."""
        try:
            errors = {topic: self._client.list_topics(topic, 1).topics[topic].error for topic in topics}
        except KafkaException:
            return None
        return {
            topic: obstacle(topic, "write", error) for topic, error in errors.items() if error and not is_passing(error)
        }

    def deliver(
        self, records: list[Record], timeout: float = math.inf, give_up: Callable[[], bool] = lambda: False
    ) -> list[int]:
        """Send `records` and wait until Kafka has them all. Returns their offsets, or raises `Unavailable`."""
        deadline = time.monotonic() + timeout
        shipment = Shipment(self, records)
        while shipment.wait(lambda: time.monotonic() > deadline or give_up()):
            pass
        offsets = []
        for outcome in shipment.outcomes():
            if isinstance(outcome, Cause):
                raise Unavailable(outcome)
            offsets.append(outcome)
        return offsets


class Shipment:
    """Records on their way to Kafka."""

    def __init__(self, producer: Producer, records: Sequence[Record]) -> None:
        self._producer, self._records = producer, records
        self._answers: dict[int, Outcome] = {}
        self._obstacles: dict[str, Cause] = {}
        self._look_at = time.monotonic() + _FIRST_LOOK_SECONDS
        self._silent_from = math.inf
        for position, record in enumerate(records):
            try:
                producer.send(record, partial(self._note, position))
            except KafkaException as error:
                self._answers[position] = obstacle(record.topic, "write", error.args[0])

    def _note(self, position: int, error: KafkaError | None, message: Message) -> None:
        self._answers[position] = (
            obstacle(self._records[position].topic, "write", error) if error else message.offset() or 0
        )

    def wait(self, give_up: Callable[[], bool]) -> dict[str, Cause]:
        """Waits out an outage. Returns nothing once all are answered, or else the faults of the topics that are not."""
        while len(self._answers) < len(self._records):
            if give_up():
                raise Unavailable(NotDelivered(f"Kafka did not acknowledge a record for {self._records[0].topic}."))
            self._producer.flush(0.02)
            if time.monotonic() > self._look_at and (obstacles := self._look()):
                return obstacles
        return {}

    def _look(self) -> dict[str, Cause]:
        topics = {record.topic for position, record in enumerate(self._records) if position not in self._answers}
        found, now = self._producer.look_up(topics), time.monotonic()
        self._look_at = now + _FIRST_LOOK_SECONDS
        self._silent_from = math.inf if found is None else min(self._silent_from, now)
        if found is None or (len(found) < len(topics) and now < self._silent_from + SILENCE_SECONDS):
            return {}
        self._obstacles = {topic: found.get(topic) or WritesUnanswered(topic) for topic in topics}
        return self._obstacles

    def outcomes(self) -> list[Outcome]:
        """In the order of the records, once `wait` has returned."""
        answers = self._answers
        return [
            answers[position] if position in answers else self._obstacles[record.topic]
            for position, record in enumerate(self._records)
        ]
