"""Enforces timeouts, stops the calls that have been given up, and tells when only a new process can go on."""

import ctypes
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from fanfold_consumers.concurrency.pools import start_thread
from fanfold_consumers.errors import Fenced
from fanfold_consumers.handler.invocation import Invoker
from fanfold_consumers.worker import liveness, subprocesses
from fanfold_consumers.worker.exhaustion import present_shortage
from fanfold_consumers.worker.scheduler import ScheduledCall, Scheduler
from fanfold_consumers.worker.stalls import Stalls, needs_loop
from fanfold_foundation.fault_log import FaultLog, FaultSet, FaultSite
from fanfold_schemas.causes.health import EventLoopBlocked
from fanfold_schemas.errors import Cause

ABANDONED_THREADS = 32
"""More than this many, still alive well after they were interrupted, recycle the process."""
GRACE_SECONDS = 3.0
"""How long a handler that has timed out may go on before it counts as impossible to stop."""
REPORTED_SECONDS = 5.0
"""An event loop that has been blocked for this long is a fault, which the doctor and the runs that wait name."""
_REPORTED_RUNS = 20


@dataclass
class _Abandoned:
    call: ScheduledCall
    grace_ends_at: float
    interrupted: bool = False
    processes_ended: bool = False
    loop_interrupted: bool = False

    @property
    def alive(self) -> bool:
        call = self.call
        return bool(call.thread and call.thread.is_alive()) or bool(call.task and not call.task.done())


class Watchdog:
    def __init__(self, scheduler: Scheduler, invoker: Invoker, faults: FaultLog) -> None:
        self._faults, self._worker_id = FaultSet(faults), invoker.services.worker_id
        self._scheduler = scheduler
        self._event_loop = invoker.event_loop
        self._resources = invoker.resources.made
        self._stall_limit = liveness.stall_limit(invoker.services.settings)
        self._stalls = Stalls(invoker.event_loop, self._stall_limit)
        self._abandoned: dict[int, _Abandoned] = {}
        self._loop_lost = False
        self._probe_at = 0.0
        self._shortages_seen = 0

    def watch(self) -> str | None:
        """Enforce timeouts, and interrupt what is fenced. Call it often. Returns a reason to recycle the process."""
        now, scheduler = time.monotonic(), self._scheduler
        running = list(scheduler.running)
        self._stalls.look(now, running)
        self._faults.update(self._blocked_loop(running))
        for call in running:
            if (execution := call.execution) and execution.is_overdue(now) and not self._stalls.holds_up(call):
                scheduler.time_out(call, GRACE_SECONDS)
        scheduler.answer_failed(now)
        while scheduler.abandoned:
            call, grace = scheduler.abandoned.popleft()
            self._abandoned[id(call)] = _Abandoned(call, now + grace)
        abandoned = list(self._abandoned.values())
        self._end_processes(abandoned)
        lingering = [one for one in abandoned if self._interrupt(one) and now > one.grace_ends_at]
        self._loop_lost = self._stalls.blocked_for > 0 and self._is_loop_lost(running, lingering)
        if self._loop_lost:
            return "an `async def` handler blocks the event loop for too long. Make it a plain `def`."
        if sum(one.call.thread is not None for one in lingering) > ABANDONED_THREADS:
            return f'over {ABANDONED_THREADS} abandoned threads are still running. Consider isolate="process".'
        if shortage := self._shortage(now):
            return f"it has run out of {shortage}. Look for a leak in its handlers, or lower its consumers' slots."
        return None

    def _blocked_loop(self, running: list[ScheduledCall]) -> dict[FaultSite, Cause]:
        blocker = self._stalls.blocker
        if blocker is None or self._stalls.blocked_for < REPORTED_SECONDS:
            return {}
        cause = EventLoopBlocked(self._worker_id, blocker.handler.workflow, blocker.handler.node, blocker.ids.run_id)
        waiting = sorted({call.ids.run_id for call in running if needs_loop(call)})[:_REPORTED_RUNS]
        return {FaultSite(f"event loop {self._worker_id}", run_id=run_id): cause for run_id in ("", *waiting)}

    def _is_loop_lost(self, running: list[ScheduledCall], lingering: list[_Abandoned]) -> bool:
        stalls = self._stalls
        others = [call for call in running if stalls.holds_up(call)]
        if not any(one.call.execution is stalls.blocker for one in lingering):
            return bool(others) and stalls.blocked_for > self._stall_limit
        # Ending the process would leave the effects that the others are making in doubt.
        return stalls.blocked_for > (self._stall_limit if any(map(_is_protected, others)) else GRACE_SECONDS)

    def _shortage(self, now: float) -> str | None:
        if now > self._probe_at:
            self._probe_at = now + 1
            shortage = "threads" if self._scheduler.threads.is_starved else present_shortage()
            self._shortages_seen = self._shortages_seen + 1 if shortage else 0
            if shortage and self._shortages_seen > 1:
                self._scheduler.exhaustion.declare(shortage)
        return self._scheduler.exhaustion.shortage

    def _end_processes(self, abandoned: list[_Abandoned]) -> None:
        executions = []
        for one in abandoned:
            if not one.processes_ended and not _is_protected(one.call):
                one.processes_ended = True
                if one.call.execution and subprocesses.has_started_any(one.call.execution):
                    executions.append(one.call.execution)
        if executions:
            with suppress(RuntimeError):  # out of threads, so the keeper will soon end them
                start_thread("subprocesses", subprocesses.end_processes_of, executions, list(self._resources.values()))

    def _interrupt(self, abandoned: _Abandoned) -> bool:
        """Returns whether it is still running."""
        call = abandoned.call
        if not abandoned.alive:
            del self._abandoned[id(call)]
            return False
        if not abandoned.interrupted and not call.isolated and not _is_protected(call):
            abandoned.interrupted = True
            if call.thread:
                _raise_in(call.thread)
            else:
                self._event_loop.loop.call_soon_threadsafe(_cancel, abandoned)
        # A cancel reaches a task only when it awaits.
        if not (abandoned.loop_interrupted or _is_protected(call)) and self._stalls.is_still_blocking(call.execution):
            abandoned.loop_interrupted = True
            _raise_in(self._event_loop.thread)
        return True

    @property
    def all_stuck(self) -> bool:
        """Whether all that is held waits for an event loop which a timed-out handler blocks."""
        return self._loop_lost and all(map(needs_loop, list(self._scheduler.held)))

    @property
    def protected(self) -> bool:
        """Whether an abandoned call is in the middle of an effect, or still being stopped."""
        return any(_is_protected(one.call) or one.call.isolated for one in list(self._abandoned.values()))

    def has_cost_the_loop(self, call: ScheduledCall) -> bool:
        return self._loop_lost and call.execution is not None and call.execution is self._stalls.blocker


def _raise_in(thread: threading.Thread) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Fenced))


def _is_protected(call: ScheduledCall) -> bool:
    return call.execution is not None and call.execution.protections > 0


def _cancel(abandoned: _Abandoned) -> None:
    if _is_protected(abandoned.call):
        abandoned.interrupted = False
    elif abandoned.call.task:
        abandoned.call.task.cancel()
