"""Runs calls in child processes, one at a time each, so that a crash or a timeout ends that call alone.

The parent sends a line of JSON with a Work record, or an empty message to fence the call. The child answers with
its `_ChildClock` again and again, and then with the Result.
"""

import json
import logging
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import NamedTuple

from fanfold_consumers.app import App
from fanfold_consumers.concurrency.pools import start_thread
from fanfold_consumers.handler.invocation import Invocation, Invoker
from fanfold_consumers.models.attribution import mark_worker_process
from fanfold_consumers.step.execution import Execution
from fanfold_consumers.step.failures import StepFailure, failure_of
from fanfold_consumers.step.printed import printed_by
from fanfold_consumers.step.services import Services
from fanfold_consumers.worker import exhaustion, keeper
from fanfold_consumers.worker.processes import ending, handler_environment, services_on
from fanfold_foundation import catalog, forks
from fanfold_foundation.postgres import Database
from fanfold_foundation.settings import load_settings
from fanfold_schemas.contracts import obstacle
from fanfold_schemas.envelopes import RESULT, WORK, Work
from fanfold_schemas.graph import EFFECT_NODES
from fanfold_schemas.ids import Ids
from fanfold_topics.producer import Producer

COMMAND = (sys.executable, "-P", "-m", "fanfold.services.isolated")
"""Takes Fanfold's log level, and passes its other arguments to `serve` with the function that loads an app."""
POOL_SIZE = max(4, os.cpu_count() or 1)

_TICK = 0.05
_FENCE_SECONDS = 0.2
"""How long a fenced child has to report that it is in the middle of an effect, before it is killed."""
_SLOW_SECONDS = 1.0
"""About what a process takes to start. Steps that wait behind a quicker call are done sooner without another."""
_OTHER_CODE = b"other code"
"""A child's answer if the app that it has just loaded does not fit the version that its worker serves."""
_SPENT = b"spent"
"""Comes before the result of a child that has run out of something, and must get no more calls."""


class _ChildClock(NamedTuple):
    deadline: float | None
    """On the monotonic clock, which processes share. None while it is stopped."""
    protected: bool
    has_something_in_flight: bool
    printed: str | None
    """Set if the handler has printed more, since a timeout or a crash leaves no result to carry that."""


@dataclass(eq=False)
class _ChildProcess:
    process: subprocess.Popen[bytes]
    connection: Connection
    is_used: bool = False
    is_spent: bool = False

    def kill(self) -> int:
        """Kill it, and any programs that its handler started. Returns its exit code."""
        self.process.send_signal(keeper.KILL)
        return self.process.wait()


class ProcessPool:
    def __init__(self, services: Services, command: Sequence[str]) -> None:
        level = str(logging.getLogger("fanfold").level)
        self._command = [*command, level, services.app.locator, services.worker_id]
        self.has_other_code = False
        """Set once the app's files have changed so much that only a new worker can use them."""
        self._graphs = services.app.graphs
        self._settings = services.settings
        # Handlers that ask for isolation are bounded by their consumers' slots. Steps that are isolated only
        # because they may have crashed a worker need a bound of their own, which slow calls widen.
        self._suspects, self._further_places = threading.Semaphore(1), threading.Semaphore(POOL_SIZE - 1)
        self._idle: list[_ChildProcess] = []
        self._alive: set[_ChildProcess] = set()
        # A child dies with the thread that started it, so that thread must last.
        self._starter = ThreadPoolExecutor(1, "fanfold starter")

    def run(self, invocation: Invocation) -> None:
        """Blocks until `invocation` has its outcomes, or has been fenced and its process killed."""
        while execution := invocation.next_call():
            if execution.handler.isolate:
                self._call(invocation, execution)
            else:
                with self._suspects:
                    self._call(invocation, execution)

    def _call(self, invocation: Invocation, execution: Execution) -> None:
        if execution.fenced:
            return
        steps = execution.work["steps"]
        try:
            child = self._take()
        except (OSError, RuntimeError) as error:
            invocation.error = error
            invocation.fail(steps, failure_of(error))
            return
        with suppress(EOFError, OSError):
            version = self._graphs[execution.handler.workflow].version
            header = json.dumps([execution.ids, execution.replay, version]).encode()
            child.connection.send_bytes(b"%b\n%b" % (header, WORK.encode(execution.work)))
            if (answer := self._follow(child, invocation, execution)) is not None:
                child.is_used = True
                if child.is_spent:
                    self._kill(child)
                else:
                    self._idle.append(child)
                if answer == _OTHER_CODE:
                    self.has_other_code = True
                    invocation.fail(steps, StepFailure("returned", "The app's files have changed under its worker."))
                else:
                    result, signature = RESULT.decode(answer), execution.services.signature
                    if result["worker"] != signature.name:  # it loaded the app later, perhaps after an edit
                        signature.withhold(execution.work)
                    invocation.record(result["outcomes"])
                return
        if not execution.fenced:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(2)  # to tell how it ended by itself
        has_ended = child.process.returncode is not None
        execution.deadline = None
        returncode = self._kill(child)
        how, by_system = ending(returncode), has_ended and returncode == -signal.SIGKILL
        if execution.handler.effects or execution.handler.node in EFFECT_NODES:
            execution.services.ledger.abandon(execution.ids.step_id, execution.services.worker_id)
        if by_system and child.is_used:  # for lack of memory, which earlier calls may have taken
            invocation.fail(steps, exhaustion.handed_back("memory"))
        elif not invocation.started_at:
            error_text = f"Crash: The process {how} before the handler started. See its log."
            invocation.fail(steps, StepFailure("crash", error_text))
        elif not invocation.split(steps):
            invocation.fail(steps, StepFailure("crash", f"Crash: The handler's process {how}."))

    def _follow(self, child: _ChildProcess, invocation: Invocation, execution: Execution) -> bytes | None:
        """Mirror the child's clock for the watchdog. Returns its result, or None when it is to be killed."""
        connection, fenced_at, protected, slow_at = child.connection, 0.0, False, None
        while True:
            if slow_at and time.monotonic() > slow_at:
                slow_at = math.inf
                if not execution.handler.isolate and self._further_places.acquire(blocking=False):
                    self._suspects.release()
            if connection.poll(_TICK):
                message = connection.recv_bytes()
                if RESULT.holds(message) or message == _OTHER_CODE:
                    execution.deadline = None
                    return message
                if message == _SPENT:
                    child.is_spent = True
                    continue
                deadline, protected, is_in_flight, printed = json.loads(message)
                execution.calls_in_flight, slow_at = int(is_in_flight), slow_at or time.monotonic() + _SLOW_SECONDS
                if printed is not None:
                    execution.printed = bytearray(printed.encode())
                invocation.start_clock(execution)  # for the result's times; the child knows the real deadline
                execution.deadline = deadline
            elif child.process.poll() is not None and not connection.poll():
                return None  # it has died, and a process that it forked holds the pipe open
            if execution.fenced and not fenced_at:
                fenced_at = time.monotonic()
                connection.send_bytes(b"")
            patience = self._settings.drain_timeout if protected else _FENCE_SECONDS
            if fenced_at and time.monotonic() > fenced_at + patience:
                return None

    def _take(self) -> _ChildProcess:
        with suppress(IndexError):
            while (child := self._idle.pop()).process.poll() is not None:
                self._kill(child)
            return child
        return self._starter.submit(self._start).result()

    def _start(self) -> _ChildProcess:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                keeper.kept([*self._command, str(theirs.fileno())]),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                env=handler_environment(self._settings),
            )
        child = _ChildProcess(process, ours)
        self._alive.add(child)
        return child

    def _kill(self, child: _ChildProcess) -> int:
        self._alive.discard(child)
        returncode = child.kill()
        child.connection.close()
        return returncode

    def close(self) -> None:
        """Idle children tear down their resources and exit. The others are killed."""
        for child in self._idle:
            child.connection.close()
        for child in self._idle:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(5)
        for child in list(self._alive):
            child.kill()
        self._starter.shutdown()


class _ChildServer:
    """The child's side."""

    def __init__(self, invoker: Invoker, database: Database, connection: Connection) -> None:
        self._database = database
        self._invoker = invoker
        self._connection = connection
        self._lock = threading.Lock()
        self._invocations: SimpleQueue[Invocation | None] = SimpleQueue()
        self._current: Invocation | None = None
        self._reported: tuple[float, bytes, bool] | None = None
        invoker.on_start = lambda _execution: self._report()

    def run(self) -> None:
        start_thread("listener", self._listen)
        is_used = False
        while invocation := self._invocations.get():
            result = self._invoker.invoke(invocation)
            shortage = exhaustion.shortage_behind(invocation.error) if invocation.error else None
            if shortage and is_used:  # in a new process, the fault is the item's own
                invocation.excuse(exhaustion.handed_back(shortage))
                result = invocation.result()
            is_used, invocation.error = True, None
            with self._lock:
                if shortage:
                    self._connection.send_bytes(_SPENT)
                if self._current is invocation:
                    self._current = None
                self._connection.send_bytes(RESULT.encode(result))
        self._invoker.close()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                if not self._connection.poll(_TICK if self._current else None):
                    self._report()
                elif message := self._connection.recv_bytes():
                    header, _, work = message.partition(b"\n")
                    ids, replay, version = json.loads(header)
                    if self._fits(version, decoded := WORK.decode(work)):
                        self._current = Invocation(self._invoker, Ids(*ids), decoded, replay)
                        self._invocations.put(self._current)
                    else:
                        self._connection.send_bytes(_OTHER_CODE)
                elif invocation := self._current:
                    invocation.fence()
                    self._report()
        self._invocations.put(None)

    def _fits(self, version: str, work: Work) -> bool:
        own = self._invoker.services.app.graphs.get(work["workflow"])
        if own is None or own.version == version:
            return own is not None
        served = self._database.patiently(lambda session: catalog.graph_of_version(session, version))
        return served is not None and obstacle(served, own, work["node"]) is None

    def _report(self) -> None:
        with self._lock:
            if (invocation := self._current) and invocation.started_at and (execution := invocation.execution):
                deadline = execution.deadline if execution.is_overdue(float("inf")) else None
                now = invocation.started_at, bytes(execution.printed or b""), execution.withholds_printed
                printed, self._reported = None if now == self._reported else printed_by(execution), now
                clock = _ChildClock(deadline, execution.protections > 0, execution.has_something_in_flight, printed)
                self._connection.send_bytes(json.dumps(clock).encode())


def serve(load: Callable[[str], App], arguments: Sequence[str]) -> None:
    locator, worker_id, descriptor = arguments
    os.set_inheritable(int(descriptor), False)
    forks.on_signal(signal.SIGTERM, lambda: None)  # systemd sends it to all; the worker decides when this one ends
    mark_worker_process()
    app, settings = load(locator), load_settings()
    database = Database(settings, "worker", size=4)
    services = services_on(app, settings, worker_id, database, Producer(settings))
    _ChildServer(Invoker(services), database, Connection(int(descriptor))).run()
