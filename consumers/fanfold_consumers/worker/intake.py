"""Reads one consumer's work topic: decode, claim, commit the offset, hand over."""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from confluent_kafka import KafkaException, Message

from fanfold_consumers.concurrency.turn import Turn
from fanfold_consumers.connections import Connections, RefusalReason
from fanfold_consumers.handler.invocation import Invoker, facts_of
from fanfold_consumers.worker import claims
from fanfold_consumers.worker.claims import RecordClaim, StepRange, Verdicts
from fanfold_consumers.worker.held_replays import HeldReplays
from fanfold_consumers.worker.restore_watch import RestoreWatch
from fanfold_consumers.worker.scheduler import ConsumerSlots, ScheduledCall, Scheduler
from fanfold_consumers.worker.version_check import VersionCheck
from fanfold_schemas import limits, values
from fanfold_schemas.envelopes import FACTS, WORK, Step, Undecodable, Work
from fanfold_schemas.errors import Unavailable
from fanfold_schemas.ids import PACKED, Headers, Ids, StepRef, complete, parse_step_ids, read_ids, step_traceparent
from fanfold_schemas.routing import Offer
from fanfold_topics.headers import headers_of
from fanfold_topics.names import Names
from fanfold_topics.positions import SavedPositions
from fanfold_topics.reader import Reader, origin, why_unreadable
from fanfold_topics.records import REPLAY, Record
from fanfold_topics.topic_watch import TopicWatch

log = logging.getLogger("fanfold.worker")


_READ_LIMIT = 1000
_PACKED_READ_LIMIT = 32
"""A replay could otherwise turn one read into a quarter of a million calls."""
_POLL_SECONDS = 0.2
_QUEUED_CALLS = 16384
"""Reading pauses above this. It is twice what the orchestrator sends ahead, so only a replay reaches it."""
_QUEUED_BYTES = 128 * 1024 * 1024

_new = tuple.__new__
"""Makes a named tuple in a third of the time that its class takes."""
_claim_batches = itertools.count()
"""Numbers this process's claim statements, which makes each of them safe to repeat."""


class _DecodedWork(NamedTuple):
    message: Message
    ids: Ids
    work: Work
    steps: list[StepRef]
    claim: RecordClaim
    headers: Headers


class Intake:
    def __init__(
        self,
        slots: ConsumerSlots,
        offer: Offer,
        connections: Connections,
        invoker: Invoker,
        scheduler: Scheduler,
        on_assignment: Callable[[], None],
        intake_count: int,
        restores: RestoreWatch,
        held_replays: HeldReplays,
    ) -> None:
        self.consumer = consumer = slots.consumer
        self.family = " ".join(offer.graphs)
        self.slots = slots
        self.partitions: list[int] = []
        self.paused = False
        """Set while the consumer is paused, or has left its group so that its offsets can be moved."""
        self.unseated = False
        """Set while it leaves its place in the group to a worker with other code."""
        self.is_stalled = False
        """Set while its group is stuck in a rebalance."""
        self.in_relief = False
        """Set while another thread reads its topic for lost steps."""
        self.recommit = False
        """Set it to commit the offsets again, so that Kafka does not forget those of an idle group."""
        self._connections = connections
        self._check = VersionCheck(invoker.services.worker_id, consumer, offer, connections, scheduler)
        self._invoker = invoker
        self._scheduler = scheduler
        self._on_assignment = on_assignment
        self._siblings = intake_count
        self._restores = restores
        self._held_replays = held_replays
        self._turn = Turn()
        self._settings = connections.settings
        self._names = Names(self._settings.namespace)
        self.topic = self._names.work(consumer)
        self.group = self._names.group(consumer)
        self._newly_assigned = False
        self._meets_packs = True

    def is_paused(self) -> bool:
        return self.paused

    def may_read(self) -> bool:
        return not (self._connections.stopping.is_set() or self.paused or self.unseated)

    def run(self, turn: Turn) -> None:
        self._turn, siblings = turn, self._siblings
        saved, watch = SavedPositions(self.group, self._connections.query), TopicWatch(self._connections.admin)
        self._reader = Reader(
            self._settings, self.group, [self.topic], self._assign, siblings=siblings, saved=saved, watch=watch
        )
        with closing(self._reader) as reader:
            try:
                while self.may_read() and not (turn.is_over and not self._check.replays):
                    self._read(reader)
                self._check.pass_on_replays(at_once=True)
            except Unavailable:
                if not self._connections.stopping.is_set():  # else we gave up on an outage, before committing anything
                    raise
            finally:
                self.is_stalled = False
        self._assign([])

    def _assign(self, partitions: list[int]) -> None:
        self.partitions = sorted(partitions)
        self._newly_assigned = bool(partitions)
        self._check.assigned_at = time.monotonic()
        self._turn.note_assignment()
        self._on_assignment()

    def _read(self, reader: Reader) -> None:
        self._check.pass_on_replays()
        full = self._is_full() or bool(self._check.replays)
        reader.pause(full)
        limit = min(_READ_LIMIT, _PACKED_READ_LIMIT) if self._meets_packs else _READ_LIMIT
        messages = reader.read(limit, 0.02 if full else _POLL_SECONDS)
        self.is_stalled = reader.is_stalled
        if self._newly_assigned:
            self._newly_assigned = False
            self._report_expired()
        if messages:
            self._turn.note_records()
            calls = self._accept(self._restores.without_lost(messages))
            self._meets_packs = len(calls) > 2 * len(messages)
            with self._held_replays.holding(calls) as has_replays:
                with suppress(KafkaException):  # in a rebalance; the claims keep the next owner from repeating them
                    reader.commit(wait=has_replays)  # or one that crashes its worker would be read again for ever
                self._scheduler.submit(self.slots, calls)
        elif self.recommit:
            self.recommit = False
            with suppress(KafkaException):
                reader.recommit()

    def relieve(self, message: Message) -> None:
        """Run the live steps of a record that was read outside the group. All else is left to the group's reader."""
        headers = headers_of(message)
        ids = read_ids(headers)
        try:
            work, _ = _decode(message, ids)
        except _UnusableRecord:
            return
        if "lends" not in facts_of(work) and self._check.is_taker(ids.run_id, work, headers, self._check.shares()):
            self._scheduler.submit(self.slots, self._accept(self._restores.without_lost([message]), in_relief=True))

    def _is_full(self) -> bool:
        queues = self.slots.queue, self.slots.retries, self.slots.replays
        if (count := sum(map(len, queues))) > _QUEUED_CALLS:
            return True
        may_be_large = count > _QUEUED_BYTES // limits.RECORD_BYTES
        return may_be_large and sum(call.size for queue in queues for call in list(queue)) > _QUEUED_BYTES

    def _report_expired(self) -> None:
        admin, places = self._connections.admin, [(self.topic, partition) for partition in self.partitions]
        with suppress(Unavailable):
            firsts = {place: first for place, first in admin.first_offsets(places).items() if first}
            for place, committed in admin.committed(self.group, list(firsts)).items():
                if committed < firsts[place]:
                    log.warning(
                        "Offsets %d to %d of %s, partition %d, expired before they were read. "
                        "Unfinished steps among them will be dispatched again; finished ones cannot be replayed.",
                        *(committed, firsts[place] - 1, *place),
                    )

    def _accept(self, messages: list[Message], in_relief: bool = False) -> list[ScheduledCall]:
        refusals: list[Record] = []
        received: list[_DecodedWork] = []
        asked: dict[tuple[str, StepRange], None] = {}
        batch = next(_claim_batches)
        for message in messages:
            headers = headers_of(message)
            ids = read_ids(headers)
            try:
                work, steps = _decode(message, ids)
            except _UnusableRecord as unusable:
                refusals.append(self._refusal(message, ids, *unusable.args))
                continue
            ranges = claims.ranges_of(steps, batch)
            if (ids[0], ranges[0]) not in asked:  # or else it was published twice
                asked.update(dict.fromkeys((ids[0], each) for each in ranges))
                claim = RecordClaim(ranges, packed=PACKED in headers)
                ids = ids if ids[2] else complete(ids, origin(message))
                received.append(_DecodedWork(message, ids, work, steps, claim, headers))
        calls = []
        if received:
            worker_id = self._invoker.services.worker_id
            end_soon = self.slots.would_end_soon([record.work for record in received])
            claiming = claims.claim_in_relief if in_relief else partial(claims.claim, end_soon=end_soon)
            verdicts = self._connections.query(lambda session: claiming(session, worker_id, list(asked)))
            rivals = self._check.rivals(has_replays="replay" in verdicts.values())
            for record in received:
                found = self._judged_calls(record, verdicts, refusals) if verdicts else self._claimed_calls(record)
                calls += self._check.admitted(record.message, record.headers, found, rivals)
        if refusals:
            self._connections.deliver(refusals)
        return calls

    def _claimed_calls(self, record: _DecodedWork) -> list[ScheduledCall]:
        calls = self._calls(record, record.work["steps"], record.steps, record.claim)
        record.claim.open_calls = len(calls)
        return calls

    def _judged_calls(self, record: _DecodedWork, verdicts: Verdicts, refusals: list[Record]) -> list[ScheduledCall]:
        """For when some steps are not ours to run."""
        ids = record.ids
        kept: defaultdict[str, dict[StepRef, Step]] = defaultdict(dict)
        for ref, step in zip(record.steps, record.work["steps"], strict=True):
            kept[verdicts.get((ids.run_id, ref), "run")][ref] = step
        if "skip" in kept and "lends" in facts_of(record.work):
            kept["replay"] = kept.pop("skip")
        if "orphan" in kept:
            error = f"The run {ids.run_id!r} has no step {ids.step_id!r}."
            refusals.append(self._refusal(record.message, ids, "orphan", error))
        calls = self._calls(record, list(kept["run"].values()), list(kept["run"]), record.claim)
        record.claim.open_calls = len(calls)
        if "replay" in kept and not (REPLAY in record.headers or self._reader.is_replayed(record.message)):
            kept["skip"] = kept.pop("replay")
        if not calls and "skip" in kept:
            self._scheduler.release(record.claim)  # its steps may have ended just after they were claimed
        replays = self._calls(record, list(kept["replay"].values()), list(kept["replay"]), None)
        for replay in replays:
            replay.place = self.consumer, record.message.partition() or 0, record.message.offset() or 0
        return calls + replays

    def _calls(
        self, record: _DecodedWork, steps: list[Step], refs: list[StepRef], claim: RecordClaim | None
    ) -> list[ScheduledCall]:
        """One for them all, or one for each if they were packed. Without a claim they are replays."""
        message, (run_id, _, traceparent), work = record[:3]
        invoker, slots, size = self._invoker, self.slots, len(message) // len(record.steps)
        facts = facts_of(work)
        if steps and not record.claim.packed:
            ids = Ids(run_id, steps[0]["step_id"], traceparent)
            return [ScheduledCall(invoker, ids, {**work, "steps": steps}, slots, claim, refs, size * len(steps), facts)]
        calls = []
        for step, ref in zip(steps, refs, strict=True):
            own, (visit, index, attempt) = work.copy(), ref
            own["steps"] = [step]
            ids = _new(Ids, (run_id, step["step_id"], step_traceparent(traceparent, visit, index, attempt, True)))
            calls.append(ScheduledCall(invoker, ids, own, slots, claim, [ref], size, facts))
        return calls

    def _refusal(self, message: Message, ids: Ids, reason: RefusalReason, error: str) -> Record:
        return self._connections.refusal(self.consumer, message, ids, origin(message), reason, error)


class _UnusableRecord(Exception):
    """Its arguments are a `RefusalReason` and the error's text."""


def _decode(message: Message, ids: Ids) -> tuple[Work, list[StepRef]]:
    if unreadable := why_unreadable(message):
        raise _UnusableRecord("undecodable", unreadable)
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
    named = [step["step_id"] for step in work["steps"]]
    parsed = parse_step_ids(named)
    if len(steps := list(filter(None, parsed))) < len(named):
        raise _UnusableRecord("orphan", f"{named[parsed.index(None)][:100]!r} is not the id of any step.")
    if len(set(steps)) < len(steps):
        raise _UnusableRecord("undecodable", "The record holds the same step twice.")
    return work, steps
