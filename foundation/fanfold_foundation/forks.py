"""What a forked process must not inherit: connections, threads and our signal handlers."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakSet


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, as its only thread. It must not block, so it leaves reconnecting to the next use."""


depth = 0
"""How many forks lie between this process and the one that imported this module."""
_aware: WeakSet[ForkAware] = WeakSet()
_handlers: dict[int, tuple[Any, Any]] = {}
"""By signal: ours, and the one that it replaced."""
_forking = threading.local()


def tell_of_forks(listener: ForkAware) -> None:
    _aware.add(listener)


def disown(inherited: object) -> None:
    """Keep the parent's object from ever being finalised here, which would wait for threads that are not there."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def on_signal(number: int, action: Callable[[], object]) -> None:
    """Handle a signal in this process alone. A fork gets the earlier handler, so that `terminate()` ends it."""

    def handler(*_: object) -> None:
        action()

    _handlers[number] = handler, signal.signal(number, handler)


def _before_fork() -> None:
    # Python drops a signal that reaches the child before it has its own handlers.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _handlers)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    global depth
    depth += 1
    while _handlers:
        number, (ours, earlier) = _handlers.popitem()
        if signal.getsignal(number) is ours:
            signal.signal(number, earlier)
    _unblock()
    for listener in list(_aware):
        listener.after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_unblock, after_in_child=_in_child)
