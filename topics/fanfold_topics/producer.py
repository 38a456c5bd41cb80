"""Producing records durably. Delivery is retried for as long as an outage lasts."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Message

from fanfold_foundation.settings import Settings
from fanfold_schemas.causes.setup import NotDelivered
from fanfold_schemas.errors import Unavailable
from fanfold_topics.config import make_client
from fanfold_topics.records import Record

OnDelivery = Callable[[KafkaError | None, Message], None]


class Producer:
    """Thread-safe. Delivery callbacks run inside `poll` and `flush`."""

    def __init__(self, settings: Settings, linger_ms: float = 1) -> None:
        self._client = make_client(
            confluent_kafka.Producer,
            settings,
            {
                "linger.ms": linger_ms,
                "compression.type": "lz4",
                "partitioner": "murmur2_random",
                "retry.backoff.ms": 20,
            },
            {"acks": "all", "enable.idempotence": True, "message.timeout.ms": 0},
        )
        self.poll = self._client.poll
        # Until the brokers are known, the request for a producer id fails, and is retried only after 500 ms.
        with suppress(KafkaException):
            self._client.cluster_id(timeout=0.2)

    def send(self, record: Record, on_delivery: OnDelivery | None) -> None:
        topic, key, value, headers, partition = record
        while True:
            try:
                return self._client.produce(topic, value, key, partition, on_delivery, headers=headers)
            except BufferError:
                self._client.poll(0.1)

    def flush(self, timeout: float) -> bool:
        """Whether every record sent so far has been answered."""
        return self._client.flush(timeout) == 0

    def deliver(
        self,
        records: list[Record],
        timeout: float = math.inf,
        give_up: Callable[[], bool] = lambda: False,
        offsets: bool = True,
    ) -> list[int]:
        """Send `records` and wait until Kafka has them all. Returns their `offsets`, or raises `Unavailable`."""
        answers: dict[int, Message] = {}
        # Work names its partition, and is sent again if it is lost, so only the last for each is awaited.
        last = {(record[0], record[4]) if record[4] >= 0 else place: place for place, record in enumerate(records)}
        awaited = range(len(records)) if offsets else set(last.values())

        def on_delivery_of(position: int) -> OnDelivery:
            return lambda _error, message: answers.__setitem__(position, message)

        for position, record in enumerate(records):
            self.send(record, on_delivery_of(position) if position in awaited else None)
        deadline = time.monotonic() + timeout
        while len(answers) < len(awaited):
            if time.monotonic() > deadline or give_up():
                raise Unavailable(NotDelivered(f"Kafka did not acknowledge a record for {records[0].topic}."))
            self._client.flush(0.02)
        for message in answers.values():
            if error := message.error():
                raise Unavailable(f"Kafka refused a record for {message.topic()}: {error.str()}")
        return [answers[position].offset() or 0 for position in awaited] if offsets else []
