"""The processes that each call starts, so that stopping the call ends them too.

A thread that waits for a process cannot be interrupted, and cancelling a task leaves its process running.
"""

import asyncio.subprocess
import functools
import gc
import multiprocessing.pool
import multiprocessing.process
import os
import subprocess
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil
import uvloop

from fanfold_consumers.concurrency.pools import start_thread
from fanfold_consumers.models.attribution import mark_worker_process
from fanfold_consumers.step.execution import Execution, StepState, current_execution
from fanfold_foundation import forks

_HANDLES = (subprocess.Popen, multiprocessing.process.BaseProcess, asyncio.subprocess.Process)
_NOT_SEARCHED = (
    types.ModuleType, types.FrameType, types.CoroutineType, types.GeneratorType, threading.Thread, uvloop.Loop,
    asyncio.Future, BaseException, Execution,
)  # fmt: skip
_MOST_SEARCHED = 500_000
_starting = threading.RLock()
"""One handler's fork must not inherit the pipes with which another is starting a process, and hold them open."""


class _Started(StepState):
    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        self.processes: list[psutil.Process] = []
        self.pools: list[multiprocessing.pool.Pool] = []
        self.in_system: set[int] = set()
        """The threads that wait in `os.system`, which does not tell its process's id."""


def track_subprocesses() -> None:
    """Call it once, before the app is imported."""
    mark_worker_process()
    _after(subprocess.Popen, "__init__", lambda started, _, popen: _add(started, popen.pid))
    _after(multiprocessing.process.BaseProcess, "start", lambda started, _, process: _add(started, process.pid))
    _after(multiprocessing.pool.Pool, "__init__", lambda started, _, pool: started.pools.append(pool))
    _after(os, "fork", lambda started, pid, _: _add(started, pid))
    for name in ("subprocess_exec", "subprocess_shell"):
        setattr(uvloop.Loop, name, _tracking_transport(getattr(uvloop.Loop, name)))
    os.system = _tracking_thread(os.system)


def _started() -> _Started | None:
    execution = current_execution.get()
    return _Started.of(execution) if execution and not execution.is_forked else None


def _add(started: _Started | None, pid: int) -> None:
    if started and pid:
        with suppress(psutil.Error, OSError):
            started.processes.append(psutil.Process(pid))  # which is never confused with a later one of that id


def _after(owner: object, name: str, note: Callable[[_Started, Any, Any], None]) -> None:
    """`note` gets the function's result and its first argument."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def tracking(*args: Any, **kwargs: Any) -> Any:
        with nullcontext() if forks.depth else _starting:
            result = function(*args, **kwargs)
        if started := _started():
            note(started, result, args[0] if args else None)
        return result

    setattr(owner, name, tracking)


def _tracking_transport(method: Callable[..., Any]) -> Callable[..., Any]:
    async def tracking(*args: Any, **kwargs: Any) -> Any:
        transport, protocol = await method(*args, **kwargs)
        _add(_started(), transport.get_pid())
        return transport, protocol

    return tracking


def _tracking_thread(system: Callable[[Any], int]) -> Callable[..., int]:
    @functools.wraps(system)
    def tracking(command: Any) -> int:
        threads = started.in_system if (started := _started()) else set()
        threads.add(threading.get_native_id())
        try:
            return system(command)
        finally:
            threads.discard(threading.get_native_id())

    return tracking


def has_started_any(execution: Execution | None) -> bool:
    return execution is not None and _Started.existing(execution) is not None


def end_processes_of(executions: Iterable[Execution], resources: Iterable[object]) -> None:
    """Spares those that a resource or a module still refers to, such as a pool that started them on first use."""
    found = [started for execution in executions if (started := _Started.existing(execution))]
    processes = [process for started in found for process in started.processes if process.is_running()]
    processes += (process for started in found for thread in list(started.in_system) for process in _shell_of(thread))
    if not processes:
        return
    shared = list(_reachable([*resources, *_app_globals()], (multiprocessing.pool.Pool, *_HANDLES)))
    spared = set()
    for handle in shared:
        with suppress(AttributeError, ValueError):  # a pool, or one that is closed
            spared.add(handle.pid)
    doomed = []
    for process in processes:
        with suppress(psutil.Error):
            doomed += [] if process.pid in spared else [process, *process.children(recursive=True)]
    for pool in {pool for started in found for pool in started.pools}.difference(shared):
        start_thread("pool stop", pool.terminate).join(1)  # or it would replace its processes
    for process in doomed:
        with suppress(psutil.Error):
            process.kill()


def _shell_of(thread: int) -> Iterator[psutil.Process]:
    with suppress(OSError, psutil.Error):  # only Linux tells
        yield from map(psutil.Process, map(int, Path(f"/proc/self/task/{thread}/children").read_text().split()[-1:]))


def _app_globals() -> Iterator[object]:
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if package not in sys.stdlib_module_names and package.partition("_")[0] not in ("fanfold", "psutil"):
            yield from gc.get_referents(*gc.get_referents(module))


def _reachable(roots: list[object], kinds: tuple[type, ...]) -> Iterator[Any]:
    """Nearest first, and never through running code or another module's variables."""
    seen = {id(part) for module in list(sys.modules.values()) for part in gc.get_referents(module)}
    unseen = deque(roots)
    while unseen and len(seen) < _MOST_SEARCHED:
        if id(value := unseen.popleft()) not in seen and _may_be_searched(value):
            seen.add(id(value))
            if issubclass(type(value), kinds):
                yield value
            unseen += filter(gc.is_tracked, gc.get_referents(value))


def _may_be_searched(value: object) -> bool:
    """The standard library's classes and functions lead to its registries of all pools and processes."""
    if issubclass(type(value), type | types.FunctionType):
        return str(getattr(value, "__module__", "")).partition(".")[0] not in sys.stdlib_module_names
    return not issubclass(type(value), _NOT_SEARCHED)
