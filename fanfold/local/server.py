"""The life of one background server: started once, found again by any process, stopped safely."""

import fcntl
import json
import os
import signal
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TextIO

from fanfold.local.system import (
    LOOPBACK,
    Notify,
    exclusively,
    free_port,
    last_lines,
    port_is_free,
    run,
    to_stderr,
    write_private,
)
from fanfold_schemas.errors import FanfoldError

START_SECONDS = 120
STOP_SECONDS = 30


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


class Server(ABC):
    """A server with a private folder.

    The server inherits a lock on its pid file, which the kernel releases however it ends. The number in the file is
    believed only while that lock is held, so a stale one never names someone else's process.
    """

    name: ClassVar[str]
    listeners: ClassVar[tuple[str, ...]] = ("client",)
    stop_signal: ClassVar[signal.Signals]

    def __init__(self, home: Path) -> None:
        self.folder = home / self.name.lower()
        self.log = self.folder / "server.log"
        self._data = self.folder / "data"
        self._pid_file = self.folder / "server.pid"
        self._ports_file = self.folder / "ports.json"
        self._ready_file = self.folder / "ready"

    @abstractmethod
    def _launch(self, notify: Notify) -> None:
        """Create the data if there is none, then `_spawn` the server."""

    @abstractmethod
    def _serves(self) -> bool:
        """Whether the server can be used. Asked repeatedly after a launch."""

    def start(self, notify: Notify = to_stderr) -> None:
        """Return once the server can be used, starting it if need be."""
        if self.ready():
            return
        with self._managing():
            if not self.running():
                self._ready_file.unlink(missing_ok=True)
                self._await_exit()
                self._choose_ports(notify)
                notify(f"Starting local {self.name} on {self.address()}, with its data in {self.folder}")
                self._launch(notify)
            if not _wait_until(lambda: not self.running() or self._serves(), START_SECONDS):
                self._fail(f"has not answered in {START_SECONDS} s")
            if not self.running():
                self._fail("stopped while starting")
            self._ready_file.touch()

    def stop(self) -> None:
        """Return once the server has ended. Its data stays."""
        if not self.running():
            return
        with self._managing():
            self._ready_file.unlink(missing_ok=True)
            self._signal(self.stop_signal)
            if not _wait_until(lambda: not self._lock_is_held(), STOP_SECONDS):
                self._signal(signal.SIGKILL)
                self._await_exit()

    def pid(self) -> int | None:
        if not self._lock_is_held():
            return None
        pid = self._recorded_pid()
        # The children of a killed server hold its lock until they notice.
        with suppress(ProcessLookupError):
            if pid and os.getsid(pid) == pid:
                return pid
        return None

    def running(self) -> bool:
        return self.pid() is not None

    def ready(self) -> bool:
        """Whether the server is running and has finished starting."""
        return self.running() and self._ready_file.exists()

    def address(self, listener: str = "client") -> str:
        return f"{LOOPBACK}:{self._ports()[listener]}"

    def status(self) -> dict[str, Any]:
        pid = self.pid()
        return {"running": pid is not None, "pid": pid, "address": self.address() if pid else None}

    def _set_up(self, command: Sequence[str | Path], failure: str, **options: Any) -> None:
        """Run a program that writes the data. It holds the lock, so the next start waits for it if we are killed."""
        with self._locked_pid_file() as pid_file:
            run(command, failure, stdin=pid_file, **options)

    def _spawn(self, command: Sequence[str | Path], **options: Any) -> None:
        if self.log.exists():
            self.log.replace(self.log.with_name("previous.log"))
        with self._locked_pid_file() as pid_file, self.log.open("a") as log:
            # The locked file is the server's standard input. The shell records the pid there before it becomes the
            # server, so no server runs unrecorded, whenever this process is killed.
            process = subprocess.Popen(
                ["/bin/sh", "-c", 'echo $$ >&0 && exec "$@"', "sh", *command],
                stdin=pid_file,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )
        threading.Thread(target=process.wait, name=f"reap-{self.name}", daemon=True).start()
        _wait_until(lambda: self._recorded_pid() is not None or process.returncode is not None, START_SECONDS)

    def _ports(self) -> dict[str, int]:
        return dict(json.loads(self._ports_file.read_text()))

    def _choose_ports(self, notify: Notify) -> None:
        ports = self._ports() if self._ports_file.exists() else {}
        for listener in self.listeners:
            if listener not in ports:
                ports[listener] = free_port()
            elif not port_is_free(taken := ports[listener]):
                ports[listener] = free_port()
                notify(f"Another program has port {taken}, so local {self.name} moves to {ports[listener]}")
        write_private(self._ports_file, json.dumps(ports))

    def _recorded_pid(self) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int(self._pid_file.read_text())
        return None

    def _lock_is_held(self) -> bool:
        with self._explaining_os_errors():
            try:
                with self._pid_file.open() as pid_file:
                    fcntl.flock(pid_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            except FileNotFoundError:
                pass
            return False

    def _signal(self, number: signal.Signals) -> None:
        if pid := self.pid():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _await_exit(self) -> None:
        if not _wait_until(lambda: not self._lock_is_held(), STOP_SECONDS):
            raise FanfoldError(
                f"Processes of an earlier local {self.name} are still at work. "
                f"Wait for them, or end those that `lsof {self._pid_file}` lists."
            )

    def _fail(self, what: str) -> NoReturn:
        ending = last_lines(self.log.read_text(errors="replace"))
        raise FanfoldError(f"Local {self.name} {what}. Fix the cause in {self.log} and try again. It ends:\n{ending}")

    @contextmanager
    def _locked_pid_file(self) -> Iterator[TextIO]:
        with self._pid_file.open("w") as pid_file:
            fcntl.flock(pid_file, fcntl.LOCK_EX)
            yield pid_file

    @contextmanager
    def _managing(self) -> Iterator[None]:
        with self._explaining_os_errors():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with exclusively(self.folder / "manage.lock"):
                yield

    @contextmanager
    def _explaining_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FanfoldError(
                f"Cannot manage local {self.name} in {self.folder}: {error}. "
                "Fix that, or set FANFOLD_HOME to a folder that you can write."
            ) from error
