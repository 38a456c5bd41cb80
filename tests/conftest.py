"""Fixtures on real Kafka and Postgres. Each test gets a namespace of its own."""

import gc

import pytest
from harness import Cluster, namespace_on, reusing_schemas

from fanfold.local import LocalServers

pytest.register_assert_rewrite("effect_cases")

# With the SDKs and pandas loaded, the collector's default pace would take a quarter of the tests' time.
gc.set_threshold(50_000, 10, 10)


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.collect()
    gc.freeze()  # pytest goes on to collect five times more


@pytest.fixture(scope="session")
def servers():
    with reusing_schemas(endpoints := LocalServers().start()):
        yield endpoints


@pytest.fixture
def settings(servers):
    with namespace_on(servers) as settings:
        yield settings
    gc.collect()  # a Kafka client keeps its threads and sockets until it is collected


@pytest.fixture
def cluster(settings, tmp_path):
    with Cluster(settings, tmp_path) as cluster:
        yield cluster
