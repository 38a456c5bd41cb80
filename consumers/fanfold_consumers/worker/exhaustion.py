"""Tells a process that has run out of memory, files or threads from an item that has merely failed."""

import errno
import mmap
import os
from collections.abc import Hashable
from contextlib import ExitStack, suppress

import psutil

from fanfold_consumers.step.failures import StepFailure, chain_of, members_of
from fanfold_schemas.causes.health import ProcessExhausted

_SPARE_FILES = 8
_SPARE_BYTES = 16 * 1024 * 1024
_RESERVES = 4
_NO_THREAD = ("can't start new thread",)
_BY_ERRNO = {errno.ENOMEM: "memory", errno.EMFILE: "file descriptors", errno.ENFILE: "file descriptors"}


def shortage_behind(error: BaseException) -> str | None:
    """What the process lacked, if that caused `error`. Libraries may hide that, so the process is looked at too."""
    BaseException.with_traceback(error, None)  # its frames hold what the call had taken
    with suppress(Exception):  # a user's exception may raise when it is looked at
        for link in (link for member in members_of(error) for link in chain_of(member)):
            if isinstance(link, MemoryError):
                return present_shortage() if _could_double() else "memory"
            if isinstance(link, OSError) and link.errno in _BY_ERRNO:
                return _BY_ERRNO[link.errno]
            if type(link) is RuntimeError and link.args == _NO_THREAD:
                return "threads"
    return present_shortage()


def _could_double() -> bool:
    """If so, a new process would have little more room, and the call that ran short asked for too much."""
    try:
        mmap.mmap(-1, psutil.Process().memory_info().vms, mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        return False
    return True


def _take_spares(held: ExitStack) -> None:
    for _ in range(_SPARE_FILES):
        held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    held.enter_context(mmap.mmap(-1, _SPARE_BYTES, mmap.MAP_PRIVATE))  # never touched, so it takes no real memory


def present_shortage() -> str | None:
    try:
        with ExitStack() as held:
            _take_spares(held)
    except OSError as error:
        return _BY_ERRNO.get(error.errno or 0)
    except MemoryError:
        return "memory"
    return None


def handed_back(shortage: str) -> StepFailure:
    cause = ProcessExhausted(shortage)
    return StepFailure("returned", str(cause), cause.encode())


class Exhaustion:
    """Decides when a worker needs a new process. It holds back enough for the old one to hand its work over."""

    def __init__(self) -> None:
        self.shortage: str | None = None
        """Set once the process must be replaced."""
        self._first_victim: Hashable | None = None
        self._reserve = ExitStack()
        for _ in range(_RESERVES):
            _take_spares(self._reserve)

    def note(self, shortage: str, item: Hashable) -> None:
        """One item that runs short may be asking for too much. A second, or a process with nothing spare, is not."""
        if self._first_victim not in (None, item) or present_shortage():
            self.declare(shortage)
        self._first_victim = item

    def declare(self, shortage: str) -> None:
        self.close()
        self.shortage = self.shortage or shortage

    def close(self) -> None:
        self._reserve.pop_all().close()
