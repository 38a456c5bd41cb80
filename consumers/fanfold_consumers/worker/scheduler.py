"""The calls that a worker holds: their slots, their timeouts, and fencing them.

There is no lock here, because handlers' threads would queue on it. Instead, removing a call from a dict is atomic:
the thread that removes it from `held` sends its result, and the one that removes it from `_running` frees its slot.
"""

import asyncio
import ctypes
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from fanfold_consumers.concurrency.pools import ThreadPool
from fanfold_consumers.errors import Fenced
from fanfold_consumers.handler.invocation import Invocation, Invoker
from fanfold_consumers.handler.spans import begin_step, end_step
from fanfold_consumers.step.failures import StepFailure
from fanfold_consumers.worker.claims import RecordClaim
from fanfold_consumers.worker.isolation import ProcessPool
from fanfold_consumers.worker.result_sender import ResultSender
from fanfold_foundation import telemetry
from fanfold_schemas.envelopes import Result, Work
from fanfold_schemas.ids import Ids, StepRef

ABANDONED_THREADS = 32
"""More than this many, still alive well after they were interrupted, recycle the process."""
GRACE_SECONDS = 3.0
"""How long a handler that has timed out may go on before it counts as impossible to stop."""
_CANCELLED_GRACE_SECONDS = 600.0


class ConsumerSlots:
    """How many calls one consumer may run at a time in this worker, and those that wait for a slot."""

    def __init__(self, consumer: str, count: int) -> None:
        self.consumer = consumer
        self.count = count
        self.free = deque([None] * count)
        self.queue: deque[ScheduledCall] = deque()
        self.closed = False


class ScheduledCall(Invocation):
    """An invocation, with the claim that covers its steps and the task or thread that runs it."""

    __slots__ = ("claim", "isolated", "on_loop", "size", "slots", "steps", "task", "thread")

    def __init__(
        self,
        invoker: Invoker,
        ids: Ids,
        work: Work,
        slots: ConsumerSlots,
        claim: RecordClaim | None,
        steps: list[StepRef],
        size: int,
    ) -> None:
        """Without a claim, it is a replay."""
        super().__init__(invoker, ids, work, claim is None)
        self.slots = slots
        self.claim = claim
        self.steps = steps
        self.size = size
        binder = self.binder
        self.isolated = binder is not None and (work["isolated"] or binder.handler.isolate)
        self.on_loop = binder is not None and binder.is_async and not self.isolated
        self.task: asyncio.Task[None] | None = None
        self.thread: threading.Thread | None = None

    def begin_span(self) -> None:
        span = begin_step(self.invoker.services, self.slots.consumer, self.ids, self.work, self.facts, self.replay)
        if span is not None:
            self.span, self.ids = span, telemetry.ids_within(span, self.ids)

    def finish(self, *unfinished: StepFailure) -> Result:
        """End its span, and give its one result."""
        result = self.result(*unfinished)
        if self.span:
            end_step(self.span, result)
        return result


@dataclass
class _Abandoned:
    call: ScheduledCall
    grace_ends_at: float
    interrupted: bool = False

    @property
    def alive(self) -> bool:
        call = self.call
        return bool(call.thread and call.thread.is_alive()) or bool(call.task and not call.task.done())


class Scheduler:
    def __init__(
        self, invoker: Invoker, processes: ProcessPool, results: ResultSender, released: deque[list[RecordClaim]]
    ) -> None:
        self.held: dict[ScheduledCall, bool] = {}
        """Every call whose result has not been sent, whether or not it has started."""
        self._running: dict[ScheduledCall, bool] = {}
        self._abandoned: dict[int, _Abandoned] = {}
        self._loop_lost = False
        self._event_loop = invoker.event_loop
        self._processes = processes
        self._send = results.send
        self._released = released
        self._threads = ThreadPool(self._run_in_thread)

    def submit(self, slots: ConsumerSlots, calls: list[ScheduledCall]) -> None:
        self.held.update(dict.fromkeys(calls, True))
        slots.queue.extend(calls)
        self._fill(slots)

    def _fill(self, slots: ConsumerSlots) -> None:
        queue, free = slots.queue, slots.free
        while queue and free and not slots.closed:
            try:
                free.pop()
            except IndexError:
                return
            try:
                call = queue.popleft()
            except IndexError:
                free.append(None)
                continue
            call.begin_span()
            self._running[call] = True
            if call.on_loop:
                self._event_loop.submit(self._run_on_loop, call)
            else:
                self._threads.submit(call)

    def _free_slot(self, call: ScheduledCall) -> None:
        call.slots.free.append(None)
        self._fill(call.slots)

    def _run_in_thread(self, call: ScheduledCall) -> bool:
        try:
            call.thread = threading.current_thread()
            if call.isolated:
                self._processes.run(call)
            else:
                call.run()
            if not self._running.pop(call, False):
                return False  # abandoned, and an interrupt may still be on its way to this thread
        except Fenced:
            return False
        self._finish(call)
        return True

    async def _run_on_loop(self, call: ScheduledCall) -> None:
        call.task = asyncio.current_task(self._event_loop.loop)  # finding the loop would cost a system call
        # The handler may have cancelled its own task. Its steps are then handed back.
        with suppress(asyncio.CancelledError):
            await call.run_async()
        if self._running.pop(call, False):
            call.task = None
            self._finish(call)

    def _finish(self, call: ScheduledCall) -> None:
        if self.held.pop(call, False):
            self._send((call.ids, call.finish(), call.claim))
        self._free_slot(call)

    def _abandon(self, call: ScheduledCall, grace: float) -> bool:
        """Make sure that `call` gives no result of its own, and stop it. False if it has already given one."""
        if not self.held.pop(call, False):
            return False
        call.fence()
        if self._running.pop(call, False):
            self._abandoned[id(call)] = _Abandoned(call, time.monotonic() + grace)
            self._free_slot(call)
        return True

    def drop(self, call: ScheduledCall) -> None:
        """Stop a call whose steps are no longer current. It sends no result."""
        if self._abandon(call, _CANCELLED_GRACE_SECONDS) and call.claim:
            self.release(call.claim)
            if call.span:
                end_step(call.span, None)

    def release(self, claim: RecordClaim) -> None:
        """For one of its calls that will send no result."""
        self._released.append([claim])

    def refuse(self, call: ScheduledCall, failure: StepFailure) -> None:
        """Answer for a call that was never submitted."""
        call.fail(call.work["steps"], failure)
        self._send((call.ids, call.finish(), call.claim))

    def take_back(self, call: ScheduledCall) -> Result | None:
        """The result that hands `call` back, unless it has ended."""
        return call.finish() if self._abandon(call, _CANCELLED_GRACE_SECONDS) else None

    def unstarted(self) -> list[ScheduledCall]:
        return [call for call in list(self.held) if call not in self._running]

    def watch(self) -> str | None:
        """Enforce timeouts, and interrupt what is fenced. Call it often. Returns a reason to recycle the process."""
        if not self._running and not self._abandoned:
            return None
        now = time.monotonic()
        running, abandoned = list(self._running), list(self._abandoned.values())
        blocker = None
        if (stuck := now - self._event_loop.loop.turned_at) > 0.2 and (
            task := asyncio.current_task(self._event_loop.loop)
        ):
            blocker = next((call for call in (*running, *(one.call for one in abandoned)) if call.task is task), None)
        # A handler that blocks the loop must not use up the attempts of those that wait for it.
        spare_others = blocker is not None and (blocker.fenced or _timeout_of(blocker) is not None)
        for call in running:
            execution = call.execution
            if execution and execution.is_overdue(now) and not (spare_others and call.on_loop and call is not blocker):
                self._time_out(call)
        lingering = [one for one in abandoned if self._interrupt(one) and now > one.grace_ends_at]
        self._loop_lost = stuck > GRACE_SECONDS and any(one.call.on_loop for one in lingering)
        if self._loop_lost:
            return "an `async def` handler blocks the event loop past its timeout. Make it a plain `def`."
        if sum(one.call.thread is not None for one in lingering) > ABANDONED_THREADS:
            return f'over {ABANDONED_THREADS} abandoned threads are still running. Consider isolate="process".'
        return None

    def _time_out(self, call: ScheduledCall) -> None:
        if self._abandon(call, GRACE_SECONDS):
            self._send((call.ids, call.finish(call.timed_out()), call.claim))

    def _interrupt(self, abandoned: _Abandoned) -> bool:
        """Returns whether it is still running."""
        call = abandoned.call
        if not abandoned.alive:
            del self._abandoned[id(call)]
            return False
        if not abandoned.interrupted and not call.isolated and not _is_protected(call):
            abandoned.interrupted = True
            if call.thread:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(call.thread.ident or 0), ctypes.py_object(Fenced)
                )
            else:
                self._event_loop.loop.call_soon_threadsafe(_cancel, abandoned)
        return True

    @property
    def all_stuck(self) -> bool:
        """Whether all that is held waits for an event loop which a timed-out handler blocks."""
        return self._loop_lost and all(call.on_loop for call in list(self.held))

    @property
    def protected(self) -> bool:
        """Whether an abandoned call is in the middle of an effect, or still being stopped."""
        return any(_is_protected(one.call) or one.call.isolated for one in list(self._abandoned.values()))

    def close(self) -> None:
        self._threads.close()


def _timeout_of(call: ScheduledCall) -> float | None:
    return call.binder.handler.timeout if call.binder else None


def _is_protected(call: ScheduledCall) -> bool:
    return call.execution is not None and call.execution.protections > 0


def _cancel(abandoned: _Abandoned) -> None:
    if _is_protected(abandoned.call):
        abandoned.interrupted = False
    elif abandoned.call.task:
        abandoned.call.task.cancel()
