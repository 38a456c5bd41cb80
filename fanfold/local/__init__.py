"""Real Apache Kafka and real Postgres on this machine, started on demand and without Docker."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from fanfold.local.kafka import Kafka
from fanfold.local.postgres import ORCHESTRATOR, OWNER, WORKER, Postgres
from fanfold.local.system import Notify, to_stderr
from fanfold_foundation.settings import variable_of

__all__ = ["Endpoints", "LocalServers", "default_home"]


def default_home() -> Path:
    """Where the local servers keep their data: `FANFOLD_HOME`, or else the user's data folder."""
    return Path(os.environ.get("FANFOLD_HOME") or platformdirs.user_data_path("fanfold")).expanduser()


@dataclass(frozen=True)
class Endpoints:
    """How to reach the servers. `repr` leaves out what holds a password."""

    kafka: str
    database_url: str = field(repr=False)
    orchestrator_database_url: str = field(repr=False)
    worker_database_url: str = field(repr=False)
    librdkafka: dict[str, str] = field(repr=False, default_factory=dict)

    def kafka_login(self) -> dict[str, str]:
        return {variable_of("librdkafka", name): value for name, value in self.librdkafka.items()}

    def env(self) -> dict[str, str]:
        return {
            "FANFOLD_KAFKA": self.kafka,
            **self.kafka_login(),
            "FANFOLD_DATABASE_URL": self.database_url,
            "FANFOLD_ORCHESTRATOR_DATABASE_URL": self.orchestrator_database_url,
            "FANFOLD_WORKER_DATABASE_URL": self.worker_database_url,
        }


class LocalServers:
    """The Kafka and the Postgres of one home. They outlive the process that starts them."""

    def __init__(self, home: Path | None = None) -> None:
        self.home = (home or default_home()).resolve()
        self.kafka = Kafka(self.home)
        self.postgres = Postgres(self.home)

    def start(self, notify: Notify = to_stderr) -> Endpoints:
        """Start whichever server is not up, and return once both can be used."""
        if endpoints := self.endpoints():
            return endpoints
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor() as pool:
            for started in [pool.submit(server.start, notify) for server in (self.kafka, self.postgres)]:
                started.result()
        return self._endpoints()

    def stop(self) -> None:
        """Stop both servers. Their data stays."""
        try:
            self.kafka.stop()
        finally:
            self.postgres.stop()

    def status(self) -> dict[str, Any]:
        return {"home": str(self.home), "kafka": self.kafka.status(), "postgres": self.postgres.status()}

    def endpoints(self) -> Endpoints | None:
        """The endpoints if both servers are up. Starts nothing."""
        return self._endpoints() if self.kafka.ready() and self.postgres.ready() else None

    def _endpoints(self) -> Endpoints:
        owner, orchestrator, worker = map(self.postgres.url, (OWNER, ORCHESTRATOR, WORKER))
        return Endpoints(self.kafka.address(), owner, orchestrator, worker, self.kafka.login())
