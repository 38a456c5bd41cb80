"""Keeps a worker running in a child process, so that a handler which kills it costs only a restart."""

import json
import logging
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import psycopg

from fanfold_consumers.registration import Registrant
from fanfold_consumers.worker.processes import ending, handler_environment
from fanfold_foundation.postgres import Database
from fanfold_foundation.settings import Settings
from fanfold_schemas.errors import FanfoldError, Unavailable

log = logging.getLogger("fanfold.supervisor")

_TICK = 0.25
_MAX_BACKOFF = 10.0
_STEADY_SECONDS = 3.0
_LIVENESS_TIMEOUTS = 6
"""A worker that has not run a line of Python for this many worker timeouts is killed."""


@dataclass
class ProcessExit:
    worker_id: str = ""
    """Empty if the worker never became ready."""
    error: str = ""
    clean: bool = False
    returncode: int = 0

    def __str__(self) -> str:
        return self.error or f"It {ending(self.returncode)}."


class ServiceProcess:
    """One process of `fanfold.services.child` at a time. It dies with the thread that calls `run`."""

    def __init__(self, spec: dict[str, Any], environment: dict[str, str], quiet: bool) -> None:
        self.ready = threading.Event()
        self.serving: dict[str, dict[str, str]] = {}
        """Once a worker is ready: its `versions` by workflow, and the `labels` of the runs that it serves."""
        self._spec = {
            **spec,
            "parent": os.getpid(),
            "log_level": logging.WARNING if quiet else logging.INFO,
            "readable": True if quiet else None,
        }
        self._environment = environment
        self._stdout = 2 if quiet else None
        self._process: subprocess.Popen[bytes] | None = None
        self.stopping = False

    def run(self, liveness_timeout: float = float("inf")) -> ProcessExit:
        ours, theirs = os.pipe()
        command = [sys.executable, "-P", "-m", "fanfold.services.child", json.dumps({**self._spec, "pipe": theirs})]
        try:
            self._process = process = subprocess.Popen(
                command, env=self._environment, stdin=subprocess.DEVNULL, stdout=self._stdout, pass_fds=[theirs]
            )
        finally:
            os.close(theirs)
        if self.stopping:
            process.terminate()
        end, unread, silence = ProcessExit(), b"", 0.0
        with open(ours, "rb", buffering=0) as pipe:
            while True:
                if not select.select([pipe], [], [], _TICK)[0]:
                    if process.poll() is not None:  # a handler's fork may hold the pipe open
                        break
                    silence += _TICK  # counted, not timed, so that a suspended machine kills nothing
                    if end.worker_id and silence > liveness_timeout:
                        end.error = 'A handler held the interpreter for too long. Consider isolate="process".'
                        process.kill()
                    continue
                if not (data := pipe.read(65536)):
                    break
                silence = 0.0
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    self._take_report(end, *json.loads(line))
        end.returncode = process.wait()
        return end

    def _take_report(self, end: ProcessExit, kind: str, text: str) -> None:
        if kind == "ready":
            end.worker_id = text
            self.ready.set()
        elif kind == "serving":
            self.serving = json.loads(text)
        elif kind == "error":
            end.error = text
        elif kind == "stopped":
            end.clean = True

    def stop(self, number: int = signal.SIGTERM) -> None:
        self.stopping = True
        if self._process:
            self._process.send_signal(number)


class Supervisor:
    def __init__(
        self,
        locator: str,
        settings: Settings,
        consumers: Sequence[str] | None,
        default_owner: str | None,
        quiet: bool = False,
        registrant: Registrant = "worker",
        trier: str | None = None,
    ) -> None:
        self._settings = settings
        spec = {"service": "worker", "locator": locator, "consumers": consumers, "default_owner": default_owner}
        self.child = ServiceProcess(
            spec | {"registrant": registrant, "trier": trier}, handler_environment(settings), quiet
        )

    def run(self) -> int:
        """Restart the worker until `child.stop` is called. Raises `FanfoldError` if the worker cannot start at all."""
        child, backoff = self.child, 0.0
        while True:
            began = time.monotonic()
            end = child.run(_LIVENESS_TIMEOUTS * self._settings.worker_timeout)
            if end.clean:
                return 0
            if end.worker_id:
                self._mark_stopped(end.worker_id)
            if child.stopping:
                return 1 if end.worker_id else 0
            if not child.ready.is_set():
                raise FanfoldError(end.error or f"The worker did not start. {end} Its log is above.")
            steady = end.worker_id and time.monotonic() - began > _STEADY_SECONDS
            backoff = 0.1 if steady else min(max(2 * backoff, 0.1), _MAX_BACKOFF)
            log.warning("Restarting the worker. %s", end)
            resume_at = time.monotonic() + backoff
            while time.monotonic() < resume_at and not child.stopping:
                time.sleep(0.05)
            if child.stopping:
                return 0

    def _mark_stopped(self, worker_id: str) -> None:
        """Have its steps dispatched again at once. If Postgres is down, that happens when its lease expires."""
        from fanfold_consumers.worker.heartbeat import mark_stopped

        with (
            suppress(Unavailable, psycopg.OperationalError),
            closing(Database(self._settings, "worker", size=1)) as database,
            database.session() as session,
        ):
            mark_stopped(session, worker_id)


def serve_worker(
    locator: str, settings: Settings, consumers: Sequence[str] | None, default_owner: str | None = None
) -> int:
    """SIGTERM or SIGINT drains the worker, and a second SIGINT kills it. Returns the exit status."""
    supervisor = Supervisor(locator, settings, consumers, default_owner)
    child = supervisor.child
    signal.signal(signal.SIGTERM, lambda *_: child.stop())
    signal.signal(signal.SIGINT, lambda *_: child.stop(signal.SIGKILL if child.stopping else signal.SIGTERM))
    return supervisor.run()


def serve_orchestrator(settings: Settings) -> int:
    from fanfold.services.orchestrator import orchestrate

    orchestrate(settings)
    return 0
