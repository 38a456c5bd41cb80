"""The thread that watches the clock. It writes no run state: it hands the loop what it finds."""

import logging
import math
import queue
import threading
import time
from collections.abc import Sequence

import psycopg

from fanfold_foundation.failures import is_passing
from fanfold_foundation.postgres import Database, Session
from fanfold_foundation.settings import Settings
from fanfold_orchestrator.core.messages import Message
from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_orchestrator.recovery.jobs import PeriodicJob, periodic_jobs
from fanfold_orchestrator.recovery.lost_steps import LostStepFinder
from fanfold_orchestrator.recovery.missing_runs import MissingRunFinder
from fanfold_orchestrator.recovery.outages import Outages
from fanfold_orchestrator.recovery.triage_groups import TriageGroups
from fanfold_orchestrator.store import outbox, sweeps
from fanfold_schemas.errors import Unavailable
from fanfold_topics.admin import Admin, Place
from fanfold_topics.names import Names
from fanfold_topics.producer import Producer

log = logging.getLogger("fanfold.orchestrator")

_IDLE_SECONDS = 1.0
_BUSY_SECONDS = 0.1
_ABANDONED_SECONDS = 3.0
_SILENCE_SECONDS = 5.0
_SLOW_KAFKA_SECONDS = 0.5
_RETRY_SECONDS = 0.25


class Sweeper(threading.Thread):
    def __init__(self, settings: Settings, database: Database, producer: Producer, stopping: threading.Event) -> None:
        super().__init__(name="fanfold-sweeper", daemon=True)
        self.found: queue.Queue[Sequence[Message]] = queue.Queue()
        """The loop takes each batch, and calls `task_done`."""
        self.backlog = False
        """Some visit waits for room, which a worker may bring without any message."""
        self._settings, self._database, self._producer, self._stopping = settings, database, producer, stopping
        self._names = Names(settings.namespace)
        self._admin = Admin(settings, timeout=3)
        self._outages = Outages(settings.worker_timeout)
        self._lost_steps = LostStepFinder(self._admin, self._names, self._outages)
        self._missing_runs = MissingRunFinder(self._admin, self._names)
        self._triage = TriageGroups(self._admin, self._names)
        self._wake = threading.Event()
        self._wakes_at = math.inf
        self._letters_changed = True
        self._consumer_count = 0
        self._looked_at = self._swept_at = self._saw_postgres_at = self._watch_at = 0.0
        self._postgres_failed = False
        self._kafka_failed_at: float | None = None
        self._results: list[Place] = []
        self._jobs = [
            *periodic_jobs(self._names, producer, stopping.is_set, settings.schedules),
            PeriodicJob(60, self._verify_triage_groups, time.monotonic()),
        ]

    def notice(self, unit: UnitOfWork) -> None:
        """Called by the loop after each commit."""
        letters_changed = bool(unit.changes.letters or unit.changes.closings)
        if letters_changed and not self._letters_changed:
            self._letters_changed = True
            self._wake.set()
        if unit.next_due is not None and unit.next_due < self._wakes_at:
            self._wake.set()

    def stop(self) -> None:
        self._wake.set()

    def run(self) -> None:
        session: Session | None = None
        failing = False
        while not self._stopping.is_set():
            try:
                session = session or self._database.connect()
                pause, failing = self._sweep(session), False
            except (Unavailable, psycopg.Error) as error:
                if isinstance(error, psycopg.Error) and not is_passing(error):
                    raise
                if not failing and not self._stopping.is_set():
                    log.warning("Timers and recovery wait for an outage to end: %s", " ".join(str(error).split()))
                pause, failing = _RETRY_SECONDS, True
                self._postgres_failed |= isinstance(error, psycopg.Error)
                if session and session.connection.closed:
                    session = None
            if not self._stopping.wait(0.02):
                self._wake.wait(pause)
            self._wake.clear()
            self._wakes_at = math.inf
        if session:
            session.connection.close()

    def _sweep(self, session: Session) -> float:
        """Returns how long to sleep."""
        now, retry_due, timer_due, in_flight, self.backlog, oldest_record, consumers = sweeps.outlook(session)
        age = _ABANDONED_SECONDS if self._swept_at else 0.5
        if not self._swept_at:
            self._outages.begin(now, sweeps.postgres_started_at(session))
        elif now - self._swept_at > _SILENCE_SECONDS + _IDLE_SECONDS:
            self._outages.note(self._swept_at, now, of_heartbeats=False)
        self._saw_postgres(now)
        self._swept_at = now
        if oldest_record is not None and oldest_record < now - age:
            outbox.publish_abandoned(session, self._producer, age, lambda: self._keep_watch(session))

        found: list[Message] = []
        if retry_due is not None and retry_due <= now:
            found += sweeps.due_timers(session, "delayed", now, self._outages.spans)
        timers_due = timer_due is not None and timer_due <= now
        if self._lost_steps.pending or timers_due or (in_flight and now - self._looked_at >= _IDLE_SECONDS):
            self._looked_at = now
            self._probe_kafka(now)
            found += self._lost_steps.find(session, now, timers_due)
        found += self._missing_runs.find(session, now)
        for job in self._jobs:
            if time.monotonic() - job.done_at >= job.every:
                job.done_at = time.monotonic()
                found += job.do(session) or ()
        if found:
            self.found.put(found)
            while self.found.unfinished_tasks and not self._keep_watch(session):
                self._stopping.wait(0.005)
        if self._letters_changed or consumers != self._consumer_count:
            self._letters_changed, self._consumer_count = False, 0  # so that a failure is followed by another try
            if self._triage.update(session, verify=False):
                self._consumer_count = consumers

        if found:
            return 0
        next_due = min((due for due in (retry_due, timer_due) if due is not None), default=math.inf)
        busy = self._lost_steps.pending or self._letters_changed or consumers != self._consumer_count or next_due <= now
        pause = _BUSY_SECONDS if busy or self._missing_runs.pending else min(_IDLE_SECONDS, next_due - now)
        self._wakes_at = now + pause
        return float(pause)

    def _saw_postgres(self, now: float) -> None:
        last = self._saw_postgres_at
        if last and (self._postgres_failed or now - last > _SILENCE_SECONDS + _IDLE_SECONDS):
            # We cannot tell what happened while we were not looking, so workers get time to show that they live.
            self._outages.note(last, now, of_heartbeats=True)
        self._saw_postgres_at, self._postgres_failed = now, False
        self._watch_at = time.monotonic() + _IDLE_SECONDS

    def _keep_watch(self, session: Session) -> bool:
        """For a sweep that waits, as for Kafka, which excuses no missing heartbeat. Returns whether to stop waiting."""
        if time.monotonic() > self._watch_at:
            self._saw_postgres(sweeps.clock(session))
        return self._stopping.is_set()

    def _probe_kafka(self, now: float) -> None:
        """Raises while any partition cannot take results, and notes how long that lasted."""
        failed_at, began = self._kafka_failed_at, time.monotonic()
        self._kafka_failed_at = since = failed_at or now
        self._results = self._results or self._admin.places([self._names.results])
        self._admin.end_offsets(self._results)
        self._kafka_failed_at, took = None, time.monotonic() - began
        if failed_at or took > _SLOW_KAFKA_SECONDS:
            self._outages.note(since - _IDLE_SECONDS, now + took, of_heartbeats=False)

    def _verify_triage_groups(self, session: Session) -> None:
        self._triage.update(session, verify=True)
        self._triage.trim(self._settings.topic_retention)
