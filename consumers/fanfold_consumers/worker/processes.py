"""What every process that runs handlers needs: its services, its environment, and to die with its parent."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from fanfold_consumers.app import App
from fanfold_consumers.step.execution import Services, current_execution
from fanfold_consumers.step.pools import start_thread
from fanfold_foundation.blobs import PostgresValues
from fanfold_foundation.postgres import Database, Session
from fanfold_foundation.settings import Settings
from fanfold_topics.producer import Producer

_PR_SET_PDEATHSIG = 1


def open_services(app: App, settings: Settings, worker_id: str, connections: int) -> Services:
    database = Database(settings, "worker", connections)

    def run(action: Callable[[Session], Any]) -> Any:
        execution = current_execution.get()
        return execution.query(action) if execution else database.patiently(action)

    return Services(app, settings, worker_id, PostgresValues(run), database, Producer(settings))


def environment(settings: Settings) -> dict[str, str]:
    """For a process that is to have exactly `settings`."""
    ours = {f"FANFOLD_{name.upper()}" for name in Settings.model_fields}
    return {**{name: value for name, value in os.environ.items() if name not in ours}, **settings.environment()}


def handler_environment(settings: Settings) -> dict[str, str]:
    """For a process that runs handlers. It gets no credential that is stronger than a worker's, if there is one."""
    url = settings.worker_database_url or settings.database_url
    reduced = {"database_url": url, "worker_database_url": None, "orchestrator_database_url": None}
    variables = environment(settings.model_copy(update=reduced))
    return {name: value for name, value in variables.items() if not name.startswith("FANFOLD_CONSOLE_")}


def die_with(parent: int) -> None:
    """On Linux the end of the parent's *thread* counts, and the kernel does it, so a held GIL cannot prevent it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    else:
        start_thread("parent", watch)


def ending(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    return f"was killed by signal {-returncode} ({signal.strsignal(-returncode)})"
