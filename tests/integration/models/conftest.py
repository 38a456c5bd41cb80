"""A mock provider, and steps that need no worker."""

import contextlib

import pytest
from deferred_cases import case, protocol, served  # noqa: F401
from harness import Cluster, namespace_on
from model_server import ModelServer
from model_steps import Run

from fanfold_foundation.postgres import Database


@pytest.fixture(scope="session")
def shared(servers, tmp_path_factory):
    with (
        namespace_on(servers) as settings,
        Cluster(settings, tmp_path_factory.mktemp("models")) as cluster,
        contextlib.closing(Database(settings, "worker")) as database,
    ):
        yield cluster, database


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def run(shared):
    return Run(*shared)
