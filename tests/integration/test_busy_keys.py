"""A record key with a long backlog holds up only itself."""

import threading

import pytest
from harness import until

from fanfold import Consumer
from fanfold_consumers.subscribers import feed
from fanfold_topics.admin import Topic
from fanfold_topics.records import Record

BACKLOG = 40


@pytest.fixture
def subscribe(cluster, monkeypatch):
    """Serves records that are each a key, a partition and a number. Those with a key in capitals wait for the gate."""
    monkeypatch.setattr(feed, "SPARE_DELIVERIES", 4)
    monkeypatch.setattr(feed, "BATCH", 4)
    topic, handled, gate = f"{cluster.settings.namespace}.orders", [], threading.Event()
    cluster.admin.provision([Topic(topic, 2, None)])
    orders = Consumer("orders", slots=2, owner="team", respond_within="1h")

    @orders.subscribe(topic)
    def apply(order: tuple[str, int]) -> None:
        if order[0].isupper():
            gate.wait()
        handled.append(order)

    def send(records):
        records = [Record(topic, key, f'["{key}", {n}]'.encode(), [], partition) for key, partition, n in records]
        cluster.producer.deliver(records, timeout=30)

    cluster.serve(orders)
    cluster.callback(gate.set)
    return send, handled, gate


def deliveries(cluster):
    return cluster.sql("SELECT count(*) FROM ns.runs")[0]["count"]


def test_other_keys_of_its_own_partition_and_of_others_go_ahead(cluster, subscribe):
    send, handled, gate = subscribe
    send(("BUSY", 0, n) for n in range(BACKLOG))
    until(lambda: deliveries(cluster) > 12)
    send([("near", 0, 0), ("far", 1, 0), ("near", 0, 1)])
    until(lambda: len(handled) == 3)
    assert [n for key, n in handled if key == "near"] == [0, 1]
    gate.set()
    until(lambda: len(handled) == BACKLOG + 3)
    assert handled[3:] == [("BUSY", n) for n in range(BACKLOG)]


def test_a_backlog_stays_in_kafka_while_its_keys_have_work_for_every_slot(cluster, subscribe, monkeypatch):
    send, handled, gate = subscribe
    checks, is_crowded = [], feed.Feed._is_crowded
    monkeypatch.setattr(feed.Feed, "_is_crowded", lambda *given: checks.append(is_crowded(*given)) or checks[-1])
    send((key, 0, n) for n in range(10) for key in "ABC")
    until(lambda: deliveries(cluster) > 6 and checks[-10:] == [True] * 10)
    assert deliveries(cluster) <= 2 + 4 + 2 * 4
    gate.set()
    until(lambda: len(handled) == 30)
