"""An event loop whose timeouts stand still while a handler blocks it."""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any

import uvloop

_TURN_SECONDS = 0.1
_BLOCKED_SECONDS = 1.0
"""A loop that is merely busy turns more often than this."""
_MOST_POSTPONEMENTS = 10
_END_OF_SLEEP = getattr(asyncio.futures, "_set_result_unless_cancelled", None)


class PatientLoop(uvloop.Loop):
    """After a block, a plain loop fires every timeout before it reads the answers that came in time.

    So one handler's `time.sleep` would fail the requests of all the others, and leave their effects in doubt.
    """

    turned_at = float("inf")
    seconds_blocked = 0.0

    def keep_turning(self) -> None:
        self.note_turn()
        super().call_later(_TURN_SECONDS, self.keep_turning)

    def note_turn(self) -> None:
        now = time.monotonic()
        if now - self.turned_at > _BLOCKED_SECONDS:
            self.seconds_blocked += now - self.turned_at
        self.turned_at = now

    def call_later(self, delay: float, callback: Callable[..., Any], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        if callback is _END_OF_SLEEP or delay <= 0:
            return _call_later(self, delay, callback, *args, context=context)
        return _Timeout(self, delay, callback, args, copy_context() if context is None else context)


_call_later = uvloop.Loop.call_later


class _Timeout:
    """A timer that is put off by the time for which its loop was blocked."""

    __slots__ = ("_arguments", "_callback", "_context", "_due_at", "_handle", "_loop", "_postponements")

    def __init__(
        self,
        loop: PatientLoop,
        delay: float,
        callback: Callable[..., Any],
        arguments: tuple[Any, ...],
        context: Context,
    ) -> None:
        self._loop, self._callback, self._arguments, self._context = loop, callback, arguments, context
        loop.note_turn()
        self._due_at = loop.turned_at - loop.seconds_blocked + delay
        """On a clock that stands still while the loop is blocked."""
        self._postponements = 0
        self._handle = _call_later(loop, delay, self._fire, context=context)

    def _fire(self) -> None:
        loop = self._loop
        loop.note_turn()
        left = self._due_at - (loop.turned_at - loop.seconds_blocked)
        if loop.seconds_blocked and left > _TURN_SECONDS and self._postponements < _MOST_POSTPONEMENTS:
            self._postponements += 1
            self._handle = _call_later(loop, left, self._fire, context=self._context)
        else:
            self._callback(*self._arguments)

    def cancel(self) -> None:
        self._handle.cancel()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)
