"""The unit tier has no servers."""

import pytest


@pytest.fixture
def servers():
    pytest.fail("A test that needs Kafka or Postgres belongs in tests/integration or tests/system.")
