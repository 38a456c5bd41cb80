"""The calls that a worker holds: their slots, their results, and fencing them.

There is no lock here, because handlers' threads would queue on it. Instead, removing a call from a dict is atomic:
the thread that removes it from `held` sends its result, and the one that removes it from `running` frees its slot.
"""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Sequence

from fanfold_consumers.concurrency.pools import ThreadPool
from fanfold_consumers.errors import Fenced
from fanfold_consumers.handler.invocation import Invocation, Invoker
from fanfold_consumers.handler.spans import begin_step, end_step
from fanfold_consumers.step.failures import StepFailure
from fanfold_consumers.worker import liveness, subprocesses
from fanfold_consumers.worker.claims import RecordClaim
from fanfold_consumers.worker.exhaustion import Exhaustion, handed_back, shortage_behind
from fanfold_consumers.worker.isolation import ProcessPool
from fanfold_consumers.worker.result_sender import ResultSender
from fanfold_foundation import telemetry
from fanfold_schemas.envelopes import Result, RunFacts, Work
from fanfold_schemas.ids import Ids, StepRef

_CANCELLED_GRACE_SECONDS = 600.0
_QUICK_SECONDS = 0.01
_SIGNAL_SECONDS = 0.1
"""A signal that has ended a handler's subprocess has reached the worker by then, if it was sent to both."""
_INTERRUPTED = StepFailure("returned", "Its subprocess ended while the worker was being stopped.")

RecordPlace = tuple[str, int, int]
"""Of a work record: its consumer, partition and offset."""


class ConsumerSlots:
    """How many calls one consumer may run at a time in this worker, and those that wait for a slot."""

    def __init__(self, consumer: str, count: int) -> None:
        self.consumer = consumer
        self.count = count
        self.free = deque([None] * count)
        self.queue: deque[ScheduledCall] = deque()
        self.retries: deque[ScheduledCall] = deque()
        """They go first, having waited in line once already."""
        self.replays: deque[ScheduledCall] = deque()
        """They wait apart. Else a long replay would hold up every live step, and with those the consumer's window."""
        self._is_replays_turn = False
        self.closed = False
        self.last_seconds: dict[tuple[str, str], float] = {}
        """By workflow and node, how long its latest call took."""

    def queue_in_turn(self) -> "deque[ScheduledCall]":
        live = self.retries or self.queue
        self._is_replays_turn = bool(self.replays) and not (self._is_replays_turn and live)
        return self.replays if self._is_replays_turn else live

    def would_end_soon(self, works: Sequence[Work]) -> bool:
        """Whether each of their steps would find a free slot, and is of a node whose latest call was quick."""
        return sum(len(work["steps"]) for work in works) <= len(self.free) and all(
            self.last_seconds.get((work["workflow"], work["node"]), math.inf) < _QUICK_SECONDS for work in works
        )


class ScheduledCall(Invocation):
    """An invocation, with the claim that covers its steps and the task or thread that runs it."""

    __slots__ = ("claim", "isolated", "on_loop", "place", "size", "slots", "steps", "task", "thread")
    place: RecordPlace
    """Only a replay has one."""

    def __init__(
        self,
        invoker: Invoker,
        ids: Ids,
        work: Work,
        slots: ConsumerSlots,
        claim: RecordClaim | None,
        steps: list[StepRef],
        size: int,
        facts: RunFacts,
    ) -> None:
        """Without a claim, it is a replay."""
        Invocation.__init__(self, invoker, ids, work, claim is None, facts)
        self.slots = slots
        self.claim = claim
        self.steps = steps
        self.size = size
        binder = self.binder
        is_suspect = work["isolated"] and bool(invoker.services.app.locator)
        self.isolated = binder is not None and (is_suspect or binder.handler.isolate)
        self.on_loop = binder is not None and binder.is_async and not self.isolated
        self.task: asyncio.Task[None] | None = None
        self.thread: threading.Thread | None = None

    def begin_span(self) -> None:
        span = begin_step(self.invoker.services, self.slots.consumer, self.ids, self.work, self.facts, self.replay)
        if span is not None:
            self.span, self.ids = span, telemetry.ids_within(span, self.ids)

    def finish(self, unfinished: StepFailure | None = None) -> Result:
        """End its span, and give its one result."""
        result = self.result(unfinished) if unfinished else self.result()
        if self.span:
            end_step(self.span, result)
        return result


class Scheduler:
    def __init__(
        self, invoker: Invoker, processes: ProcessPool, results: ResultSender, released: deque[list[RecordClaim]]
    ) -> None:
        self.held: dict[ScheduledCall, bool] = {}
        """Every call whose result has not been sent, whether or not it has started."""
        self.running: dict[ScheduledCall, bool] = {}
        self.abandoned: deque[tuple[ScheduledCall, float]] = deque()
        """For the watchdog to stop, each with how long it may go on."""
        self._failed_at: dict[ScheduledCall, float] = {}
        """Those whose subprocesses may have been ended by a signal that is also stopping this worker."""
        self.exhaustion = Exhaustion()
        self._invoker, self._event_loop = invoker, invoker.event_loop
        self._processes = processes
        self._send = results.send
        self._released = released
        self.threads = ThreadPool(self._run_in_thread)

    def submit(self, slots: ConsumerSlots, calls: list[ScheduledCall]) -> None:
        self._invoker.may_trace = telemetry.tracer() is not None
        self.held.update(dict.fromkeys(calls, True))
        for call in calls:
            (slots.replays if call.replay else slots.retries if call.steps[0][2] > 1 else slots.queue).append(call)
        self._fill(slots)

    def _fill(self, slots: ConsumerSlots) -> None:
        queue, retries, replays, free = slots.queue, slots.retries, slots.replays, slots.free
        while (queue or retries or replays) and free and not slots.closed:
            try:
                free.pop()
            except IndexError:
                return
            try:
                call = (slots.queue_in_turn() if retries or replays else queue).popleft()
            except IndexError:
                free.append(None)
                continue
            if self._invoker.may_trace:
                call.begin_span()
            self.running[call] = True
            if call.on_loop:
                self._event_loop.submit(self._run_on_loop, call)
            else:
                self.threads.submit(call)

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
            if not self.running.pop(call, False):
                return False  # abandoned, and an interrupt may still be on its way to this thread
            self._finish(call)
        except Fenced:
            return False
        except MemoryError:  # the drain hands the call back
            self.exhaustion.declare("memory")
        return True

    async def _run_on_loop(self, call: ScheduledCall) -> None:
        call.task = asyncio.current_task(self._event_loop.loop)  # finding the loop would cost a system call
        try:  # noqa: SIM105 (`suppress` would take a twentieth of a quick step)
            await call.run_async()
        except asyncio.CancelledError:
            pass  # the handler has cancelled its own task, so its steps are handed back
        if self.running.pop(call, False):
            call.task = None
            self._finish(call)

    def _finish(self, call: ScheduledCall) -> None:
        liveness.pulse.give()
        if call.error is not None and not self._excuse_shortage(call) and subprocesses.has_started_any(call.execution):
            self._failed_at[call] = time.monotonic()
        else:
            self._answer(call)
        self._free_slot(call)

    def _answer(self, call: ScheduledCall) -> None:
        if self.held.pop(call, False):
            result, work = call.finish(), call.work
            call.slots.last_seconds[work["workflow"], work["node"]] = result["seconds"]
            self._send((call.ids, result, call.claim))

    def _excuse_shortage(self, call: ScheduledCall) -> bool:
        shortage, call.error = None if call.error is None else shortage_behind(call.error), None
        if shortage:
            self.exhaustion.note(shortage, call.steps[0][:2])
            call.slots.closed |= self.exhaustion.shortage is not None
            call.excuse(handed_back(shortage))
        return shortage is not None

    def _abandon(self, call: ScheduledCall, grace: float) -> bool:
        """Make sure that `call` gives no result of its own, and stop it. False if it has already given one."""
        if not self.held.pop(call, False):
            return False
        call.fence()
        if self.running.pop(call, False):
            self.abandoned.append((call, grace))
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
        return [call for call in list(self.held) if call not in self.running and call not in self._failed_at]

    def answer_failed(self, now: float) -> None:
        for call, failed_at in list(self._failed_at.items()):
            if now > failed_at + _SIGNAL_SECONDS:
                if call.slots.closed:
                    call.excuse(_INTERRUPTED)
                self._answer(call)
                del self._failed_at[call]

    def time_out(self, call: ScheduledCall, grace: float) -> None:
        if self._abandon(call, grace):
            self._send((call.ids, call.finish(call.timed_out()), call.claim))

    def close(self) -> None:
        self.threads.close()
        self.exhaustion.close()
