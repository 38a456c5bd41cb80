"""The parent of a process that runs handlers. When that process ends, it ends all that the handlers left running.

It is a program of its own because a process that is killed cannot clean up. On Linux it also adopts the orphans among
those processes, so none escapes. It imports little, since it starts before every worker and stays.
"""

import ctypes
import os
import resource
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

KILL = signal.SIGUSR1
"""Makes a keeper kill its process. SIGTERM is passed on."""

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 0.5


def kept(command: Sequence[str]) -> list[str]:
    """`command` under a keeper, which exits as it does. They die with the thread that starts them."""
    return [sys.executable, "-P", __file__, str(os.getpid()), *command]


def end_descendants() -> None:
    import psutil

    # Asked first, so that multiprocessing's tracker outlives the others and removes their semaphores.
    for number in (signal.SIGTERM, *[signal.SIGKILL] * 5):
        left = psutil.Process().children(recursive=True)
        for process in left:
            with suppress(psutil.Error):
                process.send_signal(number)
        if not left:
            return
        psutil.wait_procs(left, _GRACE_SECONDS)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def _keep(parent: int, command: list[str]) -> int:
    """Returns the process's exit code, which is negative for a signal."""
    awaited = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGALRM, KILL}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # or macOS drops it
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_PDEATHSIG, KILL)
    if not (child := os.fork()):
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.execv(command[0], command)
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0 if sys.platform == "linux" else 0.5)  # to look for the parent
    while True:
        number = signal.sigwait(awaited)
        if number == KILL or os.getppid() != parent:
            os.kill(child, signal.SIGKILL)
        elif number == signal.SIGTERM:
            os.kill(child, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])


def _exit_with(code: int) -> None:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":
    _code = _keep(int(sys.argv[1]), sys.argv[2:])
    with suppress(ChildProcessError):  # nothing is left
        os.waitpid(-1, os.WNOHANG)
        end_descendants()
    _exit_with(_code)
