"""Runs Fanfold's services for a test, in threads or as processes, and looks at what they wrote."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
import time

import confluent_kafka
from spare_schemas import SpareSchemas, new_name

from fanfold_foundation.migrator import migrate
from fanfold_foundation.postgres import Database
from fanfold_foundation.settings import Settings
from fanfold_topics.admin import Admin, consumer_topics
from fanfold_topics.names import ORCHESTRATOR, Names
from fanfold_topics.producer import Producer
from fanfold_topics.records import Record


def until(condition, timeout=60):
    """Wait until `condition()` is truthy, and return it."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(0.02)
    return value


def kafka_config(settings):
    """What a client of the test's own needs to connect."""
    login = {name: value for name, value in settings.librdkafka.items() if name.startswith(("security.", "sasl."))}
    return {"bootstrap.servers": settings.kafka} | {name: value.get_secret_value() for name, value in login.items()}


_spares = {}


@contextlib.contextmanager
def reusing_schemas(endpoints):
    """Meanwhile, namespaces on these servers take over the schemas of those that have ended."""
    with contextlib.closing(SpareSchemas(endpoints.database_url)) as _spares[endpoints.database_url]:
        try:
            yield
        finally:
            del _spares[endpoints.database_url]


@contextlib.contextmanager
def namespace_on(endpoints, **overrides):
    spares = _spares.get(endpoints.database_url)
    with spares.lend() if spares else contextlib.nullcontext(new_name()) as name:
        settings = Settings(
            **{
                "kafka": endpoints.kafka,
                "database_url": endpoints.database_url,
                "orchestrator_database_url": endpoints.orchestrator_database_url,
                "worker_database_url": endpoints.worker_database_url,
                "owner": "platform",
                "respond_within": "1h",
                "partitions": 2,
                "worker_timeout": 4,
                "drain_timeout": 2,
                **overrides,
                "librdkafka": endpoints.librdkafka | overrides.get("librdkafka", {}),
            },
            namespace=name,
        )
        if not spares:
            migrate(settings)
        admin = Admin(settings, timeout=30)
        admin.provision(consumer_topics(settings, ORCHESTRATOR))
        try:
            yield settings
        finally:
            ours = [topic for topic in admin.partition_counts() if topic.startswith(f"{name}.")]
            for deletion in admin.client.delete_topics(ours).values():
                deletion.result()
            if not spares:
                with contextlib.closing(Database(settings, "owner")) as database, database.session() as session:
                    session.execute(f"DROP SCHEMA {name} CASCADE")


class Service:
    """An orchestrator or a worker, running in a thread."""

    def __init__(self, service):
        self.service = service
        self.error = None
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _run(self):
        try:
            self.service.run()
        except BaseException as error:
            self.error = error
            raise

    def stop(self):
        self.service.stop()
        self.thread.join(60)
        assert not self.thread.is_alive()
        if error := self.error:
            self.error = None
            raise error


class Cluster(contextlib.ExitStack):
    def __init__(self, settings, folder):
        super().__init__()
        self.settings = settings
        self.folder = folder
        self.names = Names(settings.namespace)
        self.admin = Admin(settings, timeout=30)
        self.database = self.enter_context(contextlib.closing(Database(settings, "owner")))
        self.env = {**os.environ, **settings.environment()}

    @functools.cached_property
    def client(self):
        from fanfold import Client

        return self.enter_context(Client(self.settings))

    def serve(self, *flows):
        """Start an orchestrator and a worker, and return the client."""
        self.orchestrator()
        self.worker(*flows)
        return self.client

    def orchestrator(self):
        from fanfold_orchestrator.runtime.service import Orchestrator

        return self._start(Orchestrator(self.settings))

    def worker(self, *flows, consumers=None):
        from fanfold.workflow.loader import app_of
        from fanfold_consumers.worker.service import Worker

        running = self._start(Worker(app_of(*flows), self.settings, consumers))
        until(lambda: running.service.ready.is_set() or running.error)
        return running

    def _start(self, service):
        running = Service(service)
        self.callback(running.stop)
        return running

    def cli(self, *arguments, **options):
        """Run a `fanfold` command to its end."""
        command = [sys.executable, "-m", "fanfold", *map(str, arguments)]
        options = {"env": self.env, "cwd": self.folder, "timeout": 120, **options}
        return subprocess.run(command, capture_output=True, text=True, **options)

    def spawn(self, *arguments, **options):
        """Start a `fanfold` command in a process group of its own, which `kill` or the test's end kills."""
        command = [sys.executable, "-m", "fanfold", *map(str, arguments)]
        process = subprocess.Popen(command, start_new_session=True, **{"env": self.env, "cwd": self.folder, **options})
        self.callback(self.kill, process)
        return process

    def kill(self, process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def sql(self, query, *params):
        """Rows as dicts, read with the owner's rights."""

        def run(session):
            cursor = session.execute(query, params or None)
            names = [column.name for column in cursor.description or ()]
            return [dict(zip(names, row, strict=True)) for row in cursor] if names else []

        return self.database.patiently(run)

    @functools.cached_property
    def producer(self):
        return Producer(self.settings)

    def produce(self, topic, value, headers=(), key=None, partition=-1):
        return self.producer.deliver([Record(topic, key, value, list(headers), partition)], timeout=30)[0]

    def records(self, topic):
        """Every record that is on `topic` now."""
        places = self.admin.places([topic])
        first, end = self.admin.first_offsets(places), self.admin.end_offsets(places)
        config = {**kafka_config(self.settings), "group.id": "tests", "enable.auto.commit": False}
        found = []
        with contextlib.closing(confluent_kafka.Consumer({**config, "fetch.wait.max.ms": 10})) as reader:
            reader.assign([confluent_kafka.TopicPartition(*place, offset) for place, offset in first.items()])
            expected = sum(end.values()) - sum(first.values())
            until(lambda: found.extend(reader.consume(10_000, 0.02)) or len(found) >= expected)
        return found
