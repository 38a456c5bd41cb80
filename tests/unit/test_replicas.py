"""How many replicas a topic needs while a broker is down. tests/deployment tries it on three brokers."""

from types import SimpleNamespace

import pytest

from fanfold_foundation.settings import Settings
from fanfold_topics.admin import thin_topics, wanted_replicas


def listing(up, **replicas):
    topics = {name: SimpleNamespace(partitions={0: SimpleNamespace(replicas=ids)}) for name, ids in replicas.items()}
    return SimpleNamespace(brokers=dict.fromkeys(up), topics=topics)


@pytest.mark.parametrize(
    ("cluster", "given", "wanted"),
    [
        (listing([1]), None, 1),
        (listing([1, 2], a=[1, 2]), None, 2),
        (listing([1, 2], a=[3]), None, 3),
        (listing([1, 2, 3, 4, 5]), None, 3),
        (listing([1, 2], a=[1, 2, 3]), 1, 1),
    ],
)
def test_a_broker_that_is_down_still_counts(cluster, given, wanted):
    assert wanted_replicas(Settings(replication=given), cluster) == wanted


def test_a_topic_is_thin_even_while_the_broker_that_it_lacks_is_down():
    assert thin_topics(Settings(), listing([1, 2], old=[1, 2, 3], new=[1, 2]), ["old", "new"]) == {"new"}
