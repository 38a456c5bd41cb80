"""Tells a process that has run out of memory, files or threads from an item that has merely failed."""

import errno
import mmap
import os
from collections.abc import Hashable, Iterator
from contextlib import ExitStack

from fanfold_consumers.step.failures import StepFailure
from fanfold_schemas.causes.health import ProcessExhausted

_SPARE_FILES = 8
_SPARE_BYTES = 16 * 1024 * 1024
_RESERVES = 4
_NO_THREAD = ("can't start new thread",)
_BY_ERRNO = {errno.ENOMEM: "memory", errno.EMFILE: "file descriptors", errno.ENFILE: "file descriptors"}


def shortage_behind(error: BaseException) -> str | None:
    """What the process lacked, if that caused `error`. Libraries may hide that, so the process is looked at too."""
    BaseException.with_traceback(error, None)  # its frames hold what the call had taken
    for link in _links(error):
        if isinstance(link, MemoryError):
            return "memory"
        if isinstance(link, OSError) and type(link.errno) is int and link.errno in _BY_ERRNO:
            return _BY_ERRNO[link.errno]
        if type(link) is RuntimeError and all(type(part) is str for part in link.args) and link.args == _NO_THREAD:
            return "threads"
    return present_shortage()


def _links(error: BaseException) -> Iterator[BaseException]:
    seen, unseen = set(), [error]
    while unseen:
        if id(link := unseen.pop()) not in seen:
            seen.add(id(link))
            yield link
            members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
            unseen += (each for each in (link.__cause__, link.__context__, *members) if each is not None)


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
