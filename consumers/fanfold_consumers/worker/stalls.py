"""Stretches in which one handler keeps the others from running, by holding the GIL or blocking the event loop.

That time does not count towards the others' timeouts.
"""

import asyncio
import gc
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from contextvars import Context
from typing import Protocol

from fanfold_consumers.concurrency.pools import EventLoop, waiting_threads
from fanfold_consumers.step.execution import Execution, current_execution

_STALL_SECONDS = 0.25
_JUST_BEGUN = 1e-9
_IDLE_CPU_SECONDS = 0.003
_IDLE_LIMITS = 10
"""A call that used no CPU in a stall is seldom its cause, so its timeout may grow by this many times the limit."""


class RunningCall(Protocol):
    execution: Execution | None
    thread: threading.Thread | None
    on_loop: bool


def needs_loop(call: RunningCall) -> bool:
    return call.on_loop or call.thread in waiting_threads


class Stalls:
    def __init__(self, event_loop: EventLoop, limit: float) -> None:
        """A handler may itself hold the GIL, so stalls in which it used CPU add at most `limit` to its timeout."""
        self.blocked_for = 0.0
        """For how long one task has kept the loop from turning."""
        self.blocker: Execution | None = None
        """The call that this task belongs to."""
        self._event_loop, self._limit = event_loop, limit
        self._task: asyncio.Task[object] | None = None
        self._looked_at = self._loop_excused_until = time.monotonic()
        self._cpu_seconds: dict[threading.Thread, float] = {}

    def look(self, now: float, running: Sequence[RunningCall]) -> None:
        """Call it every few hundredths of a second. That it was called late shows that the GIL was held."""
        gap, self._looked_at = now - self._looked_at, now
        blocked = self._watch_loop(now, gap)
        timed = [(call, execution) for call in running if (execution := call.execution) and execution.deadline]
        threads = {call.thread for call, _ in timed if call.thread} | {self._event_loop.thread}
        before, self._cpu_seconds = self._cpu_seconds, {thread: _cpu_seconds(thread) for thread in threads}
        if not blocked and gap < _STALL_SECONDS:
            return
        for call, execution in timed:
            is_blocker = execution is self.blocker
            if gap >= _STALL_SECONDS:
                thread = self._event_loop.thread if is_blocker else call.thread
                own = self._cpu_seconds[thread] - before[thread] if thread in threads and thread in before else 0.0
                most = self._limit * (1 if own > _IDLE_CPU_SECONDS else _IDLE_LIMITS)
                execution.stalled_for += max(0, min(gap - own, most - execution.stalled_for))
            elif needs_loop(call) and not is_blocker:
                execution.stalled_for += blocked

    def _watch_loop(self, now: float, gap: float) -> float:
        """Returns for how much longer the loop is now known to have been blocked."""
        loop = self._event_loop.loop
        if now - loop.turned_at < _STALL_SECONDS:
            self._task, self.blocker, self.blocked_for = None, None, 0.0
            return 0.0
        if gap >= _STALL_SECONDS:
            self._loop_excused_until = now
        task = asyncio.current_task(loop)
        if task is not self._task or not self.blocked_for:
            self._task, self.blocker, self.blocked_for = task, _execution_of(task) if task else None, _JUST_BEGUN
            return 0.0
        self.blocked_for += min(gap, _STALL_SECONDS)
        since, self._loop_excused_until = max(loop.turned_at, self._loop_excused_until), now
        return now - since

    def holds_up(self, call: RunningCall) -> bool:
        """Whether it is waiting for a loop that another call blocks."""
        return self.blocked_for > _JUST_BEGUN and needs_loop(call) and call.execution is not self.blocker

    def is_still_blocking(self, execution: Execution | None) -> bool:
        blocks = execution is not None and execution is self.blocker and self.blocked_for > _STALL_SECONDS
        return blocks and asyncio.current_task(self._event_loop.loop) is self._task


def _execution_of(task: asyncio.Task[object]) -> Execution | None:
    """A handler's other tasks, and those of its effects, have it too. `Task.get_context` needs Python 3.12."""
    contexts = (part for part in gc.get_referents(task) if isinstance(part, Context))
    return next((context.get(current_execution) for context in contexts), None)


def _cpu_seconds(thread: threading.Thread) -> float:
    """0 where the system does not tell."""
    # Linux's id for that clock. Asking pthread_getcpuclockid for it can crash once the thread has ended.
    with suppress(OSError):
        return time.clock_gettime(~(thread.native_id or 0) << 3 | 6)
    return 0.0
