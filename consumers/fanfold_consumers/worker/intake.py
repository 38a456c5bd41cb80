"""Reads one consumer's work topic: decode, claim, commit the offset, hand over."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Literal

from confluent_kafka import KafkaException, Message

from fanfold_consumers.handler.invocation import Invoker
from fanfold_consumers.worker import claims
from fanfold_consumers.worker.scheduler import Call, Calls, Lane
from fanfold_foundation.blobs import PostgresValues
from fanfold_foundation.postgres import Database
from fanfold_schemas import limits, values
from fanfold_schemas.envelopes import FACTS, REFUSAL, WORK, Refusal, Undecodable, Work
from fanfold_schemas.errors import Unavailable
from fanfold_schemas.ids import Ids, StepRef, complete, parse_step_id, read_ids
from fanfold_topics.admin import Admin
from fanfold_topics.headers import headers_of
from fanfold_topics.names import Names
from fanfold_topics.producer import Producer, Record
from fanfold_topics.reader import Reader, origin

log = logging.getLogger("fanfold.worker")

Reason = Literal["undecodable", "missing_ids", "orphan"]
Received = tuple[Message, Ids, Work, list[StepRef]]

_READ_LIMIT = 1000
_POLL_SECONDS = 0.2
_QUEUED_CALLS = 8192
"""Twice what the orchestrator ever sends beyond the slots. Only a replay gets there."""
_QUEUED_BYTES = 128 * 1024 * 1024


@dataclass
class Shared:
    """What all the intakes of a worker use."""

    invoker: Invoker
    calls: Calls
    database: Database
    producer: Producer
    admin: Admin
    stopping: threading.Event
    on_assignment: Callable[[], None]
    consumer_count: int
    batches: Iterator[int] = field(default_factory=itertools.count)


class Intake:
    def __init__(self, consumer: str, slots: int, shared: Shared) -> None:
        self.consumer = consumer
        self.lane = Lane(consumer, slots)
        self.partitions: list[int] = []
        self.out = False
        """Set while the consumer is paused or stepping out."""
        self.recommit = False
        self._shared = shared
        self._settings = shared.invoker.services.settings
        self._names = Names(self._settings.namespace)
        self._topic = self._names.work(consumer)
        self._group = self._names.group(consumer)
        self._newly_assigned = False

    def run(self) -> None:
        stopping, siblings = self._shared.stopping, self._shared.consumer_count
        while not stopping.is_set():
            if self.out:
                stopping.wait(_POLL_SECONDS)
                continue
            with closing(Reader(self._settings, self._group, [self._topic], self._assign, siblings=siblings)) as reader:
                try:
                    while not stopping.is_set() and not self.out:
                        self._read(reader)
                except Unavailable:
                    if not stopping.is_set():  # else we gave up on an outage, before committing anything
                        raise
            self._assign([])

    def _assign(self, partitions: list[int]) -> None:
        self.partitions = sorted(partitions)
        self._newly_assigned = bool(partitions)
        self._shared.on_assignment()

    def _read(self, reader: Reader) -> None:
        full = self._is_full()
        reader.pause(full)
        messages = reader.read(_READ_LIMIT, 0.02 if full else _POLL_SECONDS)
        if self._newly_assigned:
            self._newly_assigned = False
            self._report_expired()
        if messages:
            calls = self._accept(messages)
            with suppress(KafkaException):  # in a rebalance; the claims keep the next owner from repeating them
                reader.commit()
            self._shared.calls.submit(self.lane, calls)
        elif self.recommit:
            self.recommit = False
            with suppress(KafkaException):
                reader.recommit()

    def _is_full(self) -> bool:
        queue = self.lane.queue
        if len(queue) > _QUEUED_CALLS:
            return True
        return len(queue) > _QUEUED_BYTES // limits.RECORD_BYTES and sum(c.size for c in list(queue)) > _QUEUED_BYTES

    def _report_expired(self) -> None:
        admin, places = self._shared.admin, [(self._topic, partition) for partition in self.partitions]
        with suppress(Unavailable):
            firsts = {place: first for place, first in admin.first_offsets(places).items() if first}
            for place, committed in admin.committed(self._group, list(firsts)).items():
                if committed < firsts[place]:
                    log.warning(
                        "Offsets %d to %d of %s, partition %d, expired before they were read. "
                        "Unfinished steps among them will be dispatched again; finished ones cannot be replayed.",
                        *(committed, firsts[place] - 1, *place),
                    )

    def _accept(self, messages: list[Message]) -> list[Call]:
        refusals: list[Record] = []
        received: list[Received] = []
        asked: dict[tuple[str, StepRef], None] = {}
        for message in messages:
            ids = read_ids(headers_of(message))
            try:
                work, steps = _decode(message, ids)
            except _Unusable as unusable:
                refusals.append(self.refusal(message, ids, *unusable.args))
                continue
            if not ids[2]:
                ids = complete(ids, origin(message))
            for position, step in enumerate(steps):
                if (ids[0], step) in asked:  # published twice
                    work["steps"][position]["step_id"] = ""
                asked[ids[0], step] = None
            received.append((message, ids, work, steps))
        calls = self._claim(received, list(asked), refusals) if received else []
        if refusals:
            self._shared.producer.deliver(refusals, give_up=self._shared.stopping.is_set)
        return calls

    def _claim(self, received: list[Received], asked: list[tuple[str, StepRef]], refusals: list[Record]) -> list[Call]:
        shared, batch = self._shared, next(self._shared.batches)
        invoker, lane = shared.invoker, self.lane
        by_position = shared.database.patiently(
            lambda session: claims.claim(session, invoker.services.worker_id, batch, asked), shared.stopping.is_set
        )
        if not by_position and len(asked) == sum(len(entry[3]) for entry in received):
            return [Call(invoker, ids, work, False, lane, steps, len(record)) for record, ids, work, steps in received]
        verdicts = {asked[position]: verdict for position, verdict in by_position.items()}
        calls = []
        for message, ids, work, steps in received:
            judged = [
                (verdicts.get((ids.run_id, ref), "run"), ref, step)
                for ref, step in zip(steps, work["steps"], strict=True)
                if step["step_id"]
            ]
            if any(verdicts.get((ids.run_id, ref)) == "orphan" for ref in steps):
                error = f"The run {ids.run_id!r} has no step {ids.step_id!r}."
                refusals.append(self.refusal(message, ids, "orphan", error))
            for wanted in ("run", "replay"):
                if kept := [step for verdict, _, step in judged if verdict == wanted]:
                    claimed = [ref for verdict, ref, _ in judged if verdict == wanted == "run"]
                    part: Work = {**work, "steps": kept}
                    own_ids = ids._replace(step_id=kept[0]["step_id"])
                    calls.append(Call(invoker, own_ids, part, wanted == "replay", lane, claimed, len(message)))
        return calls

    def refusal(self, message: Message, ids: Ids, reason: Reason, error: str, where: str = "") -> Record:
        """The report that makes `message` a dead letter of this consumer, once for each `where`."""
        shared, where = self._shared, where or origin(message)
        ids = complete(ids, where)
        record, blob_id = message.value() or b"", ""
        if len(record) > limits.INLINE_BYTES:
            _, blob = values.detach(ids.run_id, record[: limits.LETTER_BYTES])
            PostgresValues(lambda action: shared.database.patiently(action, shared.stopping.is_set)).put(blob)
            record, blob_id = b"", blob.id
        refusal: Refusal = {
            "consumer": self.consumer,
            "reason": reason,
            "error": limits.bounded(error),
            "origin": where,
            "record": record,
            "record_blob": blob_id,
        }
        return Record(self._names.results, ids.run_id, REFUSAL.encode(refusal), ids.headers())


class _Unusable(Exception):
    """Its arguments are a `Reason` and the error's text."""


def _decode(message: Message, ids: Ids) -> tuple[Work, list[StepRef]]:
    try:
        work = WORK.decode(message.value() or b"")
        if FACTS in work["arguments"] and not isinstance(values.parse(work["arguments"][FACTS]), dict):
            raise ValueError("not an object")
    except Undecodable as error:
        raise _Unusable("undecodable", str(error)) from None
    except ValueError as error:
        raise _Unusable("undecodable", f"The argument {FACTS} is not a JSON object: {error}") from None
    if not ids[0] or not ids[1]:
        missing = " and ".join(name for name, value in (("run_id", ids[0]), ("step_id", ids[1])) if not value)
        raise _Unusable("missing_ids", f"The record's headers lack {missing}.")
    if not work["steps"]:
        raise _Unusable("missing_ids", "The record holds no step.")
    steps = []
    for step in work["steps"]:
        if (ref := parse_step_id(step["step_id"])) is None:
            raise _Unusable("orphan", f"{step['step_id'][:100]!r} is not the id of any step.")
        steps.append(ref)
    return work, steps
