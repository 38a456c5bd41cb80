"""Sends results to Kafka from one thread, and tells which steps Kafka has the results of."""

import logging
import time
from collections import deque
from functools import partial
from queue import Empty, SimpleQueue

from confluent_kafka import KafkaError, KafkaException, Message

from fanfold_consumers.worker.claims import RecordClaim
from fanfold_foundation.settings import Settings
from fanfold_schemas import limits
from fanfold_schemas.envelopes import RESULT, Result
from fanfold_schemas.ids import Ids
from fanfold_topics.names import Names
from fanfold_topics.producer import OnDelivery, Producer
from fanfold_topics.records import Record

log = logging.getLogger("fanfold.worker")

PendingResult = tuple[Ids, Result, RecordClaim | None]
"""A call's result, with the claim that it counts towards once Kafka has it."""

_BATCH = 2000
_OUTCOME_BYTES = 64


class ResultSender:
    def __init__(self, settings: Settings, released: deque[list[RecordClaim]]) -> None:
        self._producer = Producer(settings, linger_ms=5)
        self._topic = Names(settings.namespace).results
        self._released = released
        self._queue: SimpleQueue[PendingResult | None] = SimpleQueue()
        self._unanswered = 0
        self._give_up_at = 0.0
        self.send = self._queue.put

    def run(self) -> None:
        closing = False
        while not closing:
            entries: list[PendingResult] = []
            try:
                entry = self._queue.get(timeout=0.05 if self._unanswered else 5)
                while entry is not None:
                    entries.append(entry)
                    if len(entries) == _BATCH:
                        break
                    entry = self._queue.get_nowait()
                closing = entry is None
            except Empty:
                pass
            self._produce(entries)
            # Flushing sends at once, and the next batch gathers meanwhile.
            self._producer.flush(0.05)
        if not self._producer.flush(max(0, self._give_up_at - time.monotonic())):
            log.warning("Kafka did not take the last results. Their steps will be dispatched again.")

    def close(self, patience: float) -> None:
        """Makes `run` return once Kafka has all that was sent."""
        self._give_up_at = time.monotonic() + patience
        self._queue.put(None)

    def _produce(self, entries: list[PendingResult]) -> None:
        # Each callback must win the GIL from the handlers. A run's records keep their order, so its last one will do.
        by_run: dict[str, list[PendingResult]] = {}
        for entry in entries:
            by_run.setdefault(entry[0][0], []).append(entry)
        for own in by_run.values():
            *earlier, last = _merged(own) if len(own) > 1 else [own[0][:2]]
            for ids, result in earlier:
                self._send(ids, result, None)
            self._unanswered += 1
            self._send(*last, partial(self._delivered, [claim for _, _, claim in own if claim]))

    def _send(self, ids: Ids, result: Result, on_delivery: OnDelivery | None) -> None:
        try:
            self._producer.send(Record(self._topic, ids[0], RESULT.encode(result), ids.headers()), on_delivery)
        except KafkaException as error:
            if error.args[0].code() != KafkaError.MSG_SIZE_TOO_LARGE:
                raise
            for outcome in result["outcomes"]:
                outcome["kind"], outcome["output"] = "invalid", b""
                outcome["error"] = "Invalid: The result is over Kafka's limit. Leave message.max.bytes at 1 MB or more."
            self._producer.send(Record(self._topic, ids[0], RESULT.encode(result), ids.headers()), on_delivery)

    def _delivered(self, claims: list[RecordClaim], error: KafkaError | None, _message: Message) -> None:
        if error:
            log.error("Kafka refused a result, so its step will be dispatched again: %s", error.str())
        self._unanswered -= 1
        self._released.append(claims)


def _merged(entries: list[PendingResult]) -> list[tuple[Ids, Result]]:
    """The results of one run, with those of packed steps gathered by visit."""
    records: list[tuple[Ids, Result]] = []
    gathering: dict[int, Result] = {}
    room: dict[int, int] = {}
    for ids, result, claim in entries:
        if claim is None or not claim.packed:
            records.append((ids, result))
            continue
        visit, [outcome] = claim.ranges[0][0], result["outcomes"]
        size = len(outcome["output"]) + 4 * len(outcome["error"]) + len(outcome.get("cause", "")) + _OUTCOME_BYTES
        if size < room.get(visit, 0):
            merged = gathering[visit]
            merged["outcomes"].append(outcome)
            merged["timings"] += result["started_at"], result["seconds"]
        else:
            result["timings"] = [result["started_at"], result["seconds"]]
            gathering[visit], room[visit] = result, limits.INLINE_BYTES
            records.append((ids, result))
        room[visit] -= size
    return records
