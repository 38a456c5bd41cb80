"""The workers of one scenario. Each has one edition's code, and runs its steps against the real ledger."""

import itertools
from collections import defaultdict
from contextlib import closing
from types import SimpleNamespace

from fanfold.testing.memory import NullModelLog, NullSender
from fanfold.workflow.loader import app_of
from fanfold_consumers.effects.postgres_ledger import PostgresLedger
from fanfold_consumers.handler.invocation import Invocation, Invoker
from fanfold_consumers.ports.ledger import LedgerTiming
from fanfold_consumers.step.services import Services
from fanfold_consumers.worker.postgres_runs import PostgresRunDirectory
from fanfold_consumers.worker.version_check import VersionCheck
from fanfold_foundation.blobs import PostgresValues
from fanfold_foundation.postgres import Database
from fanfold_orchestrator.core.registry import ConsumerPolicy, Registry
from fanfold_schemas.envelopes import WORK
from fanfold_schemas.routing import Offer, WorkerShare
from model_based.backends import NAMES, OnPostgres
from model_based.editing.apps import TOP
from model_based.editing.source import source_of

_CLOCK = """
    CREATE SEQUENCE ns.clock; GRANT ALL ON ns.clock TO PUBLIC;
    CREATE OR REPLACE FUNCTION ns.now() RETURNS float8 LANGUAGE sql AS $$SELECT nextval('ns.clock') / 1000::float8$$"""


class WithLedger(OnPostgres):
    """The ledger compares its times with the orchestrator's, so both read one clock, which a seed can repeat."""

    def __init__(self, settings):
        super().__init__(settings)
        self._owner.execute(_CLOCK)
        self.settings, self.database = settings, self.enter_context(closing(Database(settings, "worker", size=2)))
        self.values = PostgresValues(self.database.patiently)
        self.ledger = PostgresLedger(self.database)
        self.ledger.timing = LedgerTiming(patience_seconds=600, backoffs=(0, 0), poll_seconds=0)

    def now(self):
        return self._owner.value("SELECT ns.now()")

    def set_clock(self, moment):
        self._owner.execute("SELECT setval('ns.clock', %s)", [int(moment * 1000) + 1])

    def rows(self, sql):
        return self._owner.rows(sql)


class Edition:
    """One state of the app's source, loaded."""

    def __init__(self, flow, outside):
        self.flow, self.source = flow, source_of(flow)
        module = {"__name__": "edited_app", "outside": lambda: outside}
        exec(self.source, module)
        self.app = app_of(module[TOP])
        self.version = self.app.graphs[TOP].version


class Workers:
    def __init__(self, backend):
        self.registry = Registry(b"secret", defaultdict(ConsumerPolicy), {})
        self.editions = {}
        """By the partition that each one's worker owns."""
        self._backend, self._invokers, self._partitions = backend, {}, itertools.count()

    def start(self, edition):
        backend, partition = self._backend, next(self._partitions)
        ports = backend.values, backend.ledger, NullModelLog(), NullSender(), PostgresRunDirectory(backend.database)
        self._invokers[partition] = Invoker(Services(edition.app, backend.settings, f"w{partition}", *ports))
        self.editions[partition] = edition
        self._announce()

    def stop(self, partition):
        self._invokers.pop(partition).close()
        del self.editions[partition]
        self._announce()

    def reading(self, topic):
        editions = self.editions.items()
        return {partition: each for partition, each in editions if topic in map(NAMES.work, each.app.consumers)}

    def close(self):
        for partition in list(self.editions):
            self.stop(partition)

    def _announce(self):
        self.registry.shares.clear()
        for partition, edition in self.editions.items():
            for consumer in edition.app.consumers:
                self.registry.consumers[consumer] = ConsumerPolicy()
                share = WorkerShare(2, [partition], Offer(edition.app.graphs))
                self.registry.shares.setdefault(consumer, []).append(share)

    def run(self, partition, ids, record):
        """The result that the partition's worker gives."""
        invoker = self._invokers[partition]
        invocation = Invocation(invoker, ids, WORK.decode(record.value))
        connections = SimpleNamespace(query=self._backend.database.patiently)
        scheduler = SimpleNamespace(refuse=lambda call, failure: call.fail(call.work["steps"], failure))
        check = VersionCheck("", "", Offer(invoker.services.app.graphs), connections, scheduler)
        headers = [(name, value.encode()) for name, value in record.headers]
        result = invoker.invoke(invocation) if check.admitted(None, headers, [invocation], []) else invocation.result()
        return {**result, "started_at": self._backend.now(), "seconds": 1.0}
