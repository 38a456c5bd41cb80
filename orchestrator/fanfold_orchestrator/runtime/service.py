"""The orchestrator as a service: read what has arrived, commit it, publish, and commit the offsets last."""

import logging
import queue
import threading
import time
from contextlib import ExitStack, closing, suppress

import psycopg
from confluent_kafka import Message as KafkaMessage

from fanfold_foundation.fault_log import FaultLog
from fanfold_foundation.migrator import require_current
from fanfold_foundation.postgres import Database
from fanfold_foundation.settings import Settings
from fanfold_orchestrator.core.messages import Message, ResultMessage, Unusable, interpret
from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_orchestrator.recovery.lanes import JobContext
from fanfold_orchestrator.recovery.long_lists import has_long_lists
from fanfold_orchestrator.recovery.progress import Pace, Progress
from fanfold_orchestrator.recovery.quarantine import Quarantine
from fanfold_orchestrator.recovery.sweeper import Sweeper
from fanfold_orchestrator.runtime.committer import Committer
from fanfold_orchestrator.runtime.inbox import Inbox, OnRefusal
from fanfold_orchestrator.runtime.incident_log import IncidentLog
from fanfold_orchestrator.runtime.restore_gate import RestoreGate
from fanfold_orchestrator.runtime.tracing import trace_received
from fanfold_orchestrator.store import unchecked
from fanfold_orchestrator.store.registry import register_orchestrator
from fanfold_orchestrator.store.restores import Restored
from fanfold_schemas.errors import Cause, FanfoldError, Unavailable
from fanfold_schemas.ids import complete, read_ids
from fanfold_topics.admin import Admin, Place, consumer_topics
from fanfold_topics.headers import headers_of
from fanfold_topics.names import ORCHESTRATOR, Names
from fanfold_topics.outlet import Outlet
from fanfold_topics.positions import SavedPositions
from fanfold_topics.reader import Reader, origin, why_unreadable
from fanfold_topics.topic_watch import TopicWatch

log = logging.getLogger("fanfold.orchestrator")

_BATCH_RECORDS = 1000
_BATCH_BYTES = 2 * 1024 * 1024
_POLL_SECONDS = 0.1
_REDISPATCH_SECONDS = 0.25
_QUIET_SECONDS = 0.01
_FLUSH_SECONDS = 0.05
"""Events and offsets wait until no record has come for `_QUIET_SECONDS`, or for this long. No run waits for them."""
_FLOOD_FLUSH_SECONDS = 0.5
"""While batches are full. Each flush waits for a commit, with no other batch being decided meanwhile."""
_RECOMMIT_SECONDS = 2.0
_CONNECTIONS = 8
"""For the sweeper and its lanes, which seldom need more than two at a time."""


class Orchestrator:
    """Any number may run: safety comes from row locks and fencing, never from owning a partition."""

    def __init__(self, settings: Settings) -> None:
        if not (settings.owner and settings.respond_within):
            raise FanfoldError(
                "The orchestrator's DLQ has no owner. Set FANFOLD_OWNER to the team that answers for it, "
                "and FANFOLD_RESPOND_WITHIN to how soon, such as 4h."
            )
        self._settings = settings
        self._names = Names(settings.namespace)
        self._stop_asked = threading.Event()
        self._stopping = threading.Event()
        """Ends the loop and the sweeper, which a restore does too."""
        self._sweeper: Sweeper | None = None
        self._progress: Progress | None = None
        self._gate: RestoreGate | None = None
        self._closed_topics: dict[str, Cause] = {}
        self._results: list[Place] = []
        self._repeatable: list[Place] = []
        """What moves the runs that are under way. New ones wait for a rebalance to end."""
        self._running = self._backlog = False
        self._incidents = IncidentLog()
        self.ready = threading.Event()

    def stop(self) -> None:
        self._stop_asked.set()
        self._stopping.set()

    def why_unhealthy(self) -> str | None:
        if self._running and self._progress:
            return str(stall) if (stall := self._progress.stall()) else None
        if self._stop_asked.is_set():
            return "The orchestrator is stopping."
        return (self._gate and self._gate.obstacle) or "The orchestrator is starting, or waits for Postgres or Kafka."

    def run(self) -> None:
        settings = self._settings
        with ExitStack() as stack:
            database = stack.enter_context(closing(Database(settings, "orchestrator", size=_CONNECTIONS)))
            require_current(database)
            self._register(database)
            outlet = Outlet(settings, self._closed_topics)
            self._gate = gate = RestoreGate(settings, database, self._stop_asked)
            try:
                while self._pass(gate, database, outlet):
                    with suppress(Restored):
                        self._run_until_stopped(gate, database, outlet)
            except Unavailable:
                if not self._stop_asked.is_set():
                    raise

    def _pass(self, gate: RestoreGate, database: Database, outlet: Outlet) -> bool:
        """Whether to go on, once any restore has been recovered."""
        self._stopping = threading.Event()
        if not self._stop_asked.is_set():
            with closing(self._committer(database, outlet, Pace(), Quarantine(FaultLog(database)))) as committer:
                gate.wait(committer.apply)
                committer.flush()
        return not self._stop_asked.is_set()

    def _committer(
        self, database: Database, outlet: Outlet, pace: Pace, quarantine: Quarantine, gate: RestoreGate | None = None
    ) -> Committer:
        return Committer(
            database, outlet, self._names, self._stop_asked.is_set, self._committed, pace, quarantine, gate
        )

    def _run_until_stopped(self, gate: RestoreGate, database: Database, outlet: Outlet) -> None:
        settings, names, stopping, faults = self._settings, self._names, self._stopping, FaultLog(database)
        group, context = names.group(ORCHESTRATOR), JobContext(database, faults, stopping)
        with ExitStack() as stack:
            self._progress = progress = Progress(2 * settings.worker_timeout, faults)
            self._sweeper = sweeper = Sweeper(settings, context, self._closed_topics, progress)
            committer = self._committer(database, outlet, progress.messages, sweeper.quarantine, gate)
            stack.callback(committer.close)
            # Saved with a mark, so that they never run ahead of a database that has been restored.
            saved, admin = SavedPositions(group, committer.query), Admin(settings, timeout=3)

            def connect(on_refusal: OnRefusal) -> Reader:
                reader = Reader(
                    settings,
                    group,
                    names.inbox,
                    saved=saved,
                    watch=TopicWatch(admin),
                    on_refusal=on_refusal,
                    repeatable=self._repeatable,
                    gives_way=names.triggers,  # so that a flood of runs does not outgrow the windows and the cache
                )
                reader.mark = gate.marks.mark
                return reader

            inbox = stack.enter_context(closing(Inbox(names, faults, connect)))
            sweeper.start()
            self._running = True
            self.ready.set()
            log.info("The orchestrator of %r is running.", settings.namespace)
            try:
                self._serve(inbox, committer, sweeper, gate, progress.messages)
            finally:
                self._running = False
                stopping.set()
                self._incidents.tick(last=True)
                sweeper.stop()
                sweeper.join(5)

    def _register(self, database: Database) -> None:
        settings = self._settings
        names, counts = self._names, Admin(settings).provision(consumer_topics(settings, ORCHESTRATOR))
        topics, partitions = (names.results, names.commands, names.signals), counts[names.results]
        self._repeatable = [(topic, number) for topic in topics for number in range(counts[topic])]
        self._results = [(names.results, number) for number in range(partitions)]
        owner, respond_within = settings.owner or "", settings.respond_within or 0
        database.patiently(
            lambda session: register_orchestrator(session, owner, respond_within, partitions), self._stopping.is_set
        )

    def _committed(self, unit: UnitOfWork) -> None:
        self._backlog = any(visit.dispatch.queue is not None for visit in unit.changes.visits)
        self._incidents.notice(unit)
        if self._sweeper:
            self._sweeper.notice(unit)

    def _serve(self, inbox: Inbox, committer: Committer, sweeper: Sweeper, gate: RestoreGate, pace: Pace) -> None:
        more_to_do, uncommitted = True, False
        unflushed_since: float | None = None
        handled_at = recommitted_at = 0.0
        while not self._stopping.is_set():
            self._incidents.tick()
            if not sweeper.is_alive() and not self._stopping.is_set():
                raise FanfoldError("The orchestrator's timer thread died; the error is above.")
            if unflushed_since is None:
                inbox.try_again_if_due()
            reader = inbox.reader
            pause = _POLL_SECONDS if unflushed_since is None else _QUIET_SECONDS
            records = reader.read(_BATCH_RECORDS, 0 if more_to_do else pause)
            is_flood = len(records) >= _BATCH_RECORDS
            try:
                found, applied = sweeper.found.get_nowait()
            except queue.Empty:
                found, applied = (), None
            now = time.monotonic()
            waited = (self._backlog or sweeper.backlog) and now - handled_at > _REDISPATCH_SECONDS
            if records or found or more_to_do or waited:
                *earlier, last = _by_size(gate.unread(records))
                committer.publisher.may_hold = reader.owns(self._results)
                handle = committer.handle_ahead if is_flood and not found else committer.handle
                for some in earlier:
                    handle(self._messages(some, committer, sweeper))
                more_to_do = handle([*self._messages(last, committer, sweeper), *found])
                handled_at, unflushed_since, reader.mark = now, unflushed_since or now, gate.marks.mark
            if applied:
                sweeper.quarantine.release(found)
                applied.set()
            if committer.can_dispatch and (records or not inbox.is_cut_off):
                pace.advance()
            uncommitted = uncommitted or bool(records)
            longest = _FLOOD_FLUSH_SECONDS if is_flood else _FLUSH_SECONDS
            if unflushed_since is not None and (not records or now - unflushed_since > longest):
                committer.flush()
                reader.mark = gate.marks.mark
                if uncommitted:
                    reader.commit()
                unflushed_since, uncommitted = None, False
            elif not records and now - recommitted_at > _RECOMMIT_SECONDS:
                with suppress(psycopg.Error):  # a new mark shows the loss of what only workers have written, too
                    committer.query(lambda session: None)
                reader.mark = gate.marks.mark
                # Timers wait for these offsets, and an outage or a rebalance may have swallowed a commit.
                reader.recommit()
                recommitted_at = now
        committer.flush()
        inbox.reader.mark = gate.marks.mark
        inbox.reader.commit()

    def _messages(self, records: list[KafkaMessage], committer: Committer, sweeper: Sweeper) -> list[Message]:
        """Without the results whose lists must be checked first, which the sweeper hands back."""
        messages = list(map(self._interpret, records))
        if not (long := [one for one in messages if isinstance(one, ResultMessage) and has_long_lists(one)]):
            return messages
        try:
            committer.query(lambda session: unchecked.add(session, long))
        except psycopg.Error:
            return messages  # the loop can check them too, though all else waits meanwhile
        sweeper.check_lists_soon()
        return [one for one in messages if not any(one is other for other in long)]

    def _interpret(self, record: KafkaMessage) -> Message:
        ids = read_ids(headers_of(record))
        if error := why_unreadable(record):
            return Unusable(complete(ids, origin(record)), origin(record), b"", "undecodable", error)
        message = interpret(
            self._names, record.topic() or "", ids, origin(record), record.value() or b"", record.timestamp()[1]
        )
        return trace_received(message, ids)


def _by_size(records: list[KafkaMessage]) -> list[list[KafkaMessage]]:
    """At least one batch. A transaction takes many times the size of its values in memory."""
    batches: list[list[KafkaMessage]] = [[]]
    size = 0
    for record in records:
        if size > _BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(record)
        size += len(record)
    return batches
