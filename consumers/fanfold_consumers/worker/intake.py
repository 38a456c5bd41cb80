"""Reads one consumer's work topic: decode, claim, commit the offset, hand over."""

import itertools
import logging
from collections.abc import Callable
from contextlib import closing, suppress

from confluent_kafka import KafkaException, Message

from fanfold_consumers.connections import Connections, RefusalReason
from fanfold_consumers.handler.invocation import Invoker
from fanfold_consumers.worker import claims
from fanfold_consumers.worker.scheduler import ConsumerSlots, ScheduledCall, Scheduler
from fanfold_schemas import limits, values
from fanfold_schemas.envelopes import FACTS, WORK, Undecodable, Work
from fanfold_schemas.errors import Unavailable
from fanfold_schemas.ids import Ids, StepRef, complete, parse_step_id, read_ids
from fanfold_topics.headers import headers_of
from fanfold_topics.names import Names
from fanfold_topics.reader import Reader, origin
from fanfold_topics.records import Record

log = logging.getLogger("fanfold.worker")

DecodedWork = tuple[Message, Ids, Work, list[StepRef]]

_READ_LIMIT = 1000
_POLL_SECONDS = 0.2
_QUEUED_CALLS = 8192
"""Reading pauses above this. It is twice what the orchestrator sends ahead, so only a replay reaches it."""
_QUEUED_BYTES = 128 * 1024 * 1024

_claim_batches = itertools.count()
"""Numbers this process's claim statements, which makes each of them safe to repeat."""


class Intake:
    def __init__(
        self,
        slots: ConsumerSlots,
        connections: Connections,
        invoker: Invoker,
        scheduler: Scheduler,
        on_assignment: Callable[[], None],
        intake_count: int,
    ) -> None:
        self.consumer = consumer = slots.consumer
        self.slots = slots
        self.partitions: list[int] = []
        self.paused = False
        """Set while the consumer is paused, or has left its group so that its offsets can be moved."""
        self.recommit = False
        """Set it to commit the offsets again, so that Kafka does not forget those of an idle group."""
        self._connections = connections
        self._invoker = invoker
        self._scheduler = scheduler
        self._on_assignment = on_assignment
        self._intake_count = intake_count
        self._settings = connections.settings
        self._names = Names(self._settings.namespace)
        self._topic = self._names.work(consumer)
        self._group = self._names.group(consumer)
        self._newly_assigned = False

    def is_paused(self) -> bool:
        return self.paused

    def run(self) -> None:
        stopping, siblings = self._connections.stopping, self._intake_count
        while not stopping.is_set():
            if self.paused:
                stopping.wait(_POLL_SECONDS)
                continue
            with closing(Reader(self._settings, self._group, [self._topic], self._assign, siblings=siblings)) as reader:
                try:
                    while not stopping.is_set() and not self.paused:
                        self._read(reader)
                except Unavailable:
                    if not stopping.is_set():  # else we gave up on an outage, before committing anything
                        raise
            self._assign([])

    def _assign(self, partitions: list[int]) -> None:
        self.partitions = sorted(partitions)
        self._newly_assigned = bool(partitions)
        self._on_assignment()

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
            self._scheduler.submit(self.slots, calls)
        elif self.recommit:
            self.recommit = False
            with suppress(KafkaException):
                reader.recommit()

    def _is_full(self) -> bool:
        queue = self.slots.queue
        if len(queue) > _QUEUED_CALLS:
            return True
        return len(queue) > _QUEUED_BYTES // limits.RECORD_BYTES and sum(c.size for c in list(queue)) > _QUEUED_BYTES

    def _report_expired(self) -> None:
        admin, places = self._connections.admin, [(self._topic, partition) for partition in self.partitions]
        with suppress(Unavailable):
            firsts = {place: first for place, first in admin.first_offsets(places).items() if first}
            for place, committed in admin.committed(self._group, list(firsts)).items():
                if committed < firsts[place]:
                    log.warning(
                        "Offsets %d to %d of %s, partition %d, expired before they were read. "
                        "Unfinished steps among them will be dispatched again; finished ones cannot be replayed.",
                        *(committed, firsts[place] - 1, *place),
                    )

    def _accept(self, messages: list[Message]) -> list[ScheduledCall]:
        refusals: list[Record] = []
        received: list[DecodedWork] = []
        asked: dict[tuple[str, StepRef], None] = {}
        for message in messages:
            ids = read_ids(headers_of(message))
            try:
                work, steps = _decode(message, ids)
            except _UnusableRecord as unusable:
                refusals.append(self._refusal(message, ids, *unusable.args))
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
            self._connections.deliver(refusals)
        return calls

    def _claim(
        self, received: list[DecodedWork], asked: list[tuple[str, StepRef]], refusals: list[Record]
    ) -> list[ScheduledCall]:
        invoker, slots, batch = self._invoker, self.slots, next(_claim_batches)
        worker_id = invoker.services.worker_id
        by_position = self._connections.query(lambda session: claims.claim(session, worker_id, batch, asked))
        if not by_position and len(asked) == sum(len(entry[3]) for entry in received):
            return [
                ScheduledCall(invoker, ids, work, False, slots, steps, len(record))
                for record, ids, work, steps in received
            ]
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
                refusals.append(self._refusal(message, ids, "orphan", error))
            for wanted in ("run", "replay"):
                if kept := [step for verdict, _, step in judged if verdict == wanted]:
                    claimed = [ref for verdict, ref, _ in judged if verdict == wanted == "run"]
                    part: Work = {**work, "steps": kept}
                    own_ids = ids._replace(step_id=kept[0]["step_id"])
                    calls.append(
                        ScheduledCall(invoker, own_ids, part, wanted == "replay", slots, claimed, len(message))
                    )
        return calls

    def _refusal(self, message: Message, ids: Ids, reason: RefusalReason, error: str) -> Record:
        return self._connections.refusal(self.consumer, message, ids, origin(message), reason, error)


class _UnusableRecord(Exception):
    """Its arguments are a `RefusalReason` and the error's text."""


def _decode(message: Message, ids: Ids) -> tuple[Work, list[StepRef]]:
    try:
        work = WORK.decode(message.value() or b"")
        if FACTS in work["arguments"] and not isinstance(values.parse(work["arguments"][FACTS]), dict):
            raise ValueError("not an object")
    except Undecodable as error:
        raise _UnusableRecord("undecodable", str(error)) from None
    except ValueError as error:
        raise _UnusableRecord("undecodable", f"The argument {FACTS} is not a JSON object: {error}") from None
    if not ids[0] or not ids[1]:
        missing = " and ".join(name for name, value in (("run_id", ids[0]), ("step_id", ids[1])) if not value)
        raise _UnusableRecord("missing_ids", f"The record's headers lack {missing}.")
    if not work["steps"]:
        raise _UnusableRecord("missing_ids", "The record holds no step.")
    steps = []
    for step in work["steps"]:
        if (ref := parse_step_id(step["step_id"])) is None:
            raise _UnusableRecord("orphan", f"{step['step_id'][:100]!r} is not the id of any step.")
        steps.append(ref)
    return work, steps
