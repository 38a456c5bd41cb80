"""A worker: one process that serves some of an app's consumers."""

import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

from fanfold_consumers.app import App, Handler
from fanfold_consumers.concurrency.pools import start_thread
from fanfold_consumers.connections import Connections
from fanfold_consumers.handler.arguments import is_async
from fanfold_consumers.handler.invocation import Invoker
from fanfold_consumers.registration import Registrant, has_deployment, register
from fanfold_consumers.subscribers.feed import Feed
from fanfold_consumers.worker import isolation
from fanfold_consumers.worker.claims import RecordClaim
from fanfold_consumers.worker.heartbeat import Heartbeat
from fanfold_consumers.worker.held_replays import HeldReplays
from fanfold_consumers.worker.intake import Intake
from fanfold_consumers.worker.processes import services_on
from fanfold_consumers.worker.relief import Relief
from fanfold_consumers.worker.restore_watch import RestoreWatch
from fanfold_consumers.worker.result_sender import ResultSender
from fanfold_consumers.worker.roster import FEW_GROUPS, Roster
from fanfold_consumers.worker.scheduler import ConsumerSlots, ScheduledCall, Scheduler
from fanfold_consumers.worker.watchdog import Watchdog
from fanfold_foundation.catalog import WORKERS_FRESH_SECONDS, current_graph, older_versions
from fanfold_foundation.failures import describe
from fanfold_foundation.fault_log import FaultLog
from fanfold_foundation.migrator import require_current
from fanfold_foundation.postgres import Database, Session
from fanfold_foundation.settings import Settings
from fanfold_schemas.durations import spoken
from fanfold_schemas.envelopes import WORK
from fanfold_schemas.errors import FanfoldError, NotFound, Unavailable
from fanfold_schemas.ids import new_id
from fanfold_schemas.routing import TRIAL_LABEL, Offer, trial_of
from fanfold_schemas.sentences import counted, some_of
from fanfold_topics.admin import Admin
from fanfold_topics.names import Names
from fanfold_topics.outlet import Courier
from fanfold_topics.producer import Producer
from fanfold_topics.records import REPLAY, Record

log = logging.getLogger("fanfold.worker")

_TICK = 0.05
_QUICK_DRAIN_SECONDS = 1.0
"""A person waits for the worker of a command or a notebook, so it drains for longer only to save what is in flight."""
_PATIENCE = 10.0
"""How long each part of a stop waits for Kafka or Postgres."""


class Recycle(Exception):
    """The worker has stopped because only a new process can go on, as when handlers cannot be stopped."""


class Worker:
    def __init__(
        self,
        app: App,
        settings: Settings,
        consumers: Sequence[str] | None = None,
        default_owner: str | None = None,
        isolation_command: Sequence[str] = isolation.COMMAND,
        registrant: Registrant = "worker",
        trier: str | None = None,
    ) -> None:
        """With a `trier`, a worker that finds its app deployed keeps to that person's trial."""
        self.id = f"{socket.gethostname()[:40]}-{os.getpid()}-{new_id()[:6]}"
        self.ready = threading.Event()
        """Set once it has registered and is heartbeating."""
        self.labels: dict[str, str] = {}
        """Once it is ready: the labels that a run must have for this worker to serve it."""
        self._app = app
        self._registrant, self._trier = registrant, trier
        self._settings = settings
        self._consumers = _chosen(app, consumers)
        self._default_owner = default_owner
        self._isolation_command = isolation_command
        self._stop_asked = False
        self._stopping = threading.Event()
        self._failure: BaseException | None = None
        self._restores = RestoreWatch(lambda: self._fail(Recycle("Postgres has been restored since it started.")))

    def stop(self) -> None:
        """Makes `run` drain and return. It takes no lock, so a signal handler may call it."""
        self._stop_asked = True

    def why_unhealthy(self) -> str | None:
        if self._stop_asked:
            return f"The worker is stopping: {describe(self._failure)}" if self._failure else "The worker is stopping."
        if not self.ready.is_set():
            return "The worker is starting."
        now, limit = time.monotonic(), self._settings.worker_timeout
        for trouble, since, allowed in (
            ("Postgres has not taken the worker's heartbeat", self._heartbeat.beaten_at, limit),
            ("Kafka has not taken the worker's results", self._results.stuck_since(), 2 * limit),
            ("Kafka has refused the worker every topic that it reads", self._roster.refused_since(), 2 * limit),
        ):
            if now - since > allowed:
                return f"{trouble} for {spoken(now - since)}."
        return None

    def run(self) -> None:
        with ExitStack() as stack:
            self._open(stack)
            if not self._restores.wait(self._database, lambda: self._stop_asked):
                return
            self._heartbeat.beat()
            beating = self._start("heartbeat", self._heartbeat.run)
            sending = self._start("results", lambda: self._results.run(self._scheduler.held, self._scheduler.running))
            self._start("unsent results", self._results.unsent.run)
            readers = {"roster": self._roster.run, "relief": self._relief.run, "replays": self._held_replays.run}
            reading = [self._start(*reader) for reader in readers.items()]
            if self._registrant != "worker" and self._database.patiently(self._has_company):
                time.sleep(WORKERS_FRESH_SECONDS)  # or the first steps of its command's run could go to the others
            self.ready.set()
            log.info("Worker %s serves %s", self.id, _listed(self._consumers))
            try:
                while not self._stop_asked:
                    self._tick(_TICK)
            finally:
                self._drain(reading)
                with suppress(Unavailable):  # then they are replayed once more
                    self._held_replays.release_finished()
                self._results.close(_PATIENCE)
                sending.join(_PATIENCE + 1)
                self._heartbeat.end(_PATIENCE)
                beating.join(_PATIENCE + 1)
        if self._failure:
            raise self._failure

    def _open(self, stack: ExitStack) -> None:
        app, settings = self._app, self._settings
        # Claims and heartbeats have a pool of their own, which no handler can exhaust.
        self._database = database = stack.enter_context(closing(Database(settings, "worker", size=4)))
        require_current(database)
        if self._registrant == "local":
            app.source = app.source or new_id()  # a notebook's code is in no file
        register(app, settings, database, self._default_owner, self._registrant, f"worker {self.id}")
        only = database.patiently(self._kept_for)
        if self._registrant == "worker" and not only:
            database.patiently(self._warn_unless_current)
        if self._trier and database.patiently(lambda session: has_deployment(session, app)):
            self.labels = {TRIAL_LABEL: self._trier}
        offers = {consumer: _offer(app, consumer, trial_of(self.labels), only) for consumer in self._consumers}
        # The handlers' effects, model calls and values share another.
        handlers_database = stack.enter_context(closing(Database(settings, "worker", size=12)))
        self._producer = Producer(settings)
        services = services_on(app, settings, self.id, handlers_database, self._producer)
        invoker = stack.enter_context(closing(Invoker(services)))
        self._processes = processes = stack.enter_context(
            closing(isolation.ProcessPool(services, self._isolation_command))
        )
        released: deque[list[RecordClaim]] = deque()
        faults = FaultLog(database)
        self._results = ResultSender(settings, released, faults)
        self._scheduler = scheduler = stack.enter_context(
            closing(Scheduler(invoker, processes, self._results, released))
        )
        self._watchdog = Watchdog(scheduler, invoker, faults)
        self._heartbeat = Heartbeat(services, database, scheduler, released, offers, self._restores)
        courier = Courier(settings, self._producer, faults)
        connections = Connections(settings, database, courier, faults, Admin(settings, timeout=2), self._stopping)
        all_slots = [ConsumerSlots(name, _slot_count(app, name)) for name in self._consumers]
        siblings = min(len(all_slots), FEW_GROUPS)
        self._held_replays = HeldReplays(self.id, self._consumers, connections, scheduler)
        self._heartbeat.intakes = self._intakes = [
            Intake(
                slots,
                offers[slots.consumer],
                connections,
                invoker,
                scheduler,
                self._heartbeat.soon.set,
                siblings,
                self._restores,
                self._held_replays,
            )
            for slots in all_slots
        ]
        self._relief = Relief(self._intakes, connections, self._heartbeat.soon.set)
        feeds = [
            Feed(subscription, connections, intake.is_paused)
            for intake in self._intakes
            for subscription in app.subscriptions.values()
            if subscription.consumer == intake.consumer and not (self.labels or only)
        ]
        self._heartbeat.roster = self._roster = Roster([*self._intakes, *feeds], connections, self._start)

    def _has_company(self, session: Session) -> bool:
        sql = "SELECT EXISTS (SELECT FROM ns.live_workers WHERE id <> %s AND serving ?| %s)"
        return bool(session.value(sql, [self.id, list(self._consumers)]))

    def _kept_for(self, session: Session) -> frozenset[str]:
        try:
            return older_versions(session, self._settings.older_versions.replace(",", " ").split())
        except NotFound as error:
            raise FanfoldError(f"FANFOLD_OLDER_VERSIONS: {error} Name those in this worker's code.") from None

    def _warn_unless_current(self, session: Session) -> None:
        for workflow, graph in self._app.graphs.items():
            if (current := current_graph(session, workflow)) and current.version != graph.version:
                log.warning(
                    "This worker has version %s of %s, and %s stays current. If this is a rollback, deploy the app.",
                    *(graph.version, workflow, current.version),
                )

    def _start(self, name: str, part: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                part()
            except BaseException as error:
                if isinstance(error, Unavailable) and self._stopping.is_set():
                    log.warning("Stopping in an outage: %s", error)
                else:
                    self._fail(error)

        return start_thread(name, guarded)

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.stop()

    def _tick(self, seconds: float) -> None:
        time.sleep(seconds)
        if reason := self._watchdog.watch():
            self._fail(Recycle(reason))
        elif self._processes.has_other_code:
            self._fail(Recycle("its isolated processes load another version of the app than the one that it has."))

    def _wait(self, done: Callable[[], bool], deadline: float) -> None:
        while not done() and time.monotonic() < deadline:
            self._tick(0.01)

    def _drain(self, reading: list[threading.Thread]) -> None:
        scheduler, began = self._scheduler, time.monotonic()
        self.stop()
        for intake in self._intakes:
            intake.slots.closed = True
        self._heartbeat.soon.set()
        self._stopping.set()
        self._wait(lambda: not any(thread.is_alive() for thread in reading), began + _PATIENCE)
        self._hand_back(scheduler.unstarted())
        deadline = began + self._settings.drain_timeout
        if self._registrant in ("local", "guest"):
            self._wait(self._is_drained, min(deadline, began + _QUICK_DRAIN_SECONDS))
            self._wind_down(deadline)
        else:
            self._wait(self._is_drained, deadline)
        # One that blocks the loop is lost with the worker, so that if it does so again it gets a process of its own.
        self._hand_back([call for call in list(scheduler.held) if not self._watchdog.has_cost_the_loop(call)])
        self._tick(0)
        self._wait(lambda: not self._watchdog.protected, time.monotonic() + _PATIENCE)

    def _is_drained(self) -> bool:
        return not self._scheduler.held or self._watchdog.all_stuck

    def _wind_down(self, deadline: float) -> None:
        """Hand each call back as soon as it has no model call and no effect in flight."""
        has_told = False
        while not self._is_drained() and (left := deadline - time.monotonic()) > 0:
            idle, busy = [], 0
            for call in list(self._scheduler.held):
                if execution := call.execution:
                    execution.winds_down = True
                if execution and execution.has_something_in_flight:
                    busy += 1
                elif not self._watchdog.has_cost_the_loop(call):
                    idle.append(call)
            self._hand_back(idle)
            if not busy:
                return
            if not has_told:
                has_told = True
                log.warning(
                    "Waiting up to %s for the model calls and effects of %s. "
                    "Ctrl-C stops at once, but the calls are then paid for again, and the effects are in doubt.",
                    *(spoken(left), counted(busy, "step")),
                )
            self._tick(_TICK)

    def _hand_back(self, held: list[ScheduledCall]) -> None:
        replays = []
        for call in held:
            if result := self._scheduler.take_back(call):
                if not call.replay:
                    self._results.send((call.ids, result, call.claim))
                    continue
                # Its offset is committed and nobody would dispatch it again, so it goes back on its topic.
                topic = Names(self._settings.namespace).work(call.slots.consumer)
                replays.append(Record(topic, None, WORK.encode(call.work), [*call.ids.headers(), REPLAY]))
        with suppress(Unavailable):
            self._producer.deliver(replays, _PATIENCE)
            return
        log.warning("%d replayed records were left undone. Replay again.", len(replays))


def _listed(consumers: list[str]) -> str:
    return some_of(consumers[:FEW_GROUPS], len(consumers)) or "no consumer"


def _chosen(app: App, names: Sequence[str] | None) -> list[str]:
    served = [name for name, spec in app.consumers.items() if not spec.external]
    for name in names or ():
        if name not in served:
            problem = "is external, so no worker serves it" if name in app.consumers else "is not in this app"
            raise FanfoldError(f"The consumer {name!r} {problem}. Choose from: {', '.join(served)}.")
    return list(dict.fromkeys(names)) if names else served


def _offer(app: App, consumer: str, trial: str, only: frozenset[str]) -> Offer:
    """Whole workflows, because an older version may have one of their nodes on this consumer."""
    workflows = {handler.workflow for handler in app.handlers.values() if handler.consumer == consumer}
    return Offer({workflow: app.graphs[workflow] for workflow in sorted(workflows)}, trial, only=only)


def _slot_count(app: App, consumer: str) -> int:
    def wanted(handler: Handler) -> int:
        if handler.isolate:  # each slot is a process
            return handler.concurrency or isolation.POOL_SIZE
        return max(handler.concurrency or 0, 256 if is_async(handler) else 32)

    own = [handler for handler in app.handlers.values() if handler.consumer == consumer]
    return app.consumers[consumer].slots or max(map(wanted, own), default=32)
