"""A lasting fault stops only what it touches, is shown, and loses nothing. `make test-faults` has the slower cases."""

import contextlib
import json
import os
import threading

import broken_topics
import confluent_kafka
import pytest
from broken_topics import OWNED, bystander, faults_found, limit_records, shown_faults
from harness import kafka_config, until

from fanfold import Workflow
from fanfold.monitoring.prometheus import scrape
from fanfold_schemas import validation
from fanfold_schemas.envelopes import EVENT
from fanfold_schemas.errors import Unavailable
from fanfold_topics import topic_watch
from fanfold_topics.admin import Topic
from fanfold_topics.positions import SavedPositions
from fanfold_topics.producer import Producer
from fanfold_topics.reader import Reader
from fanfold_topics.records import Record


def noise(size):
    return os.urandom(size // 2).hex()


def echo(name="echo"):
    flow = Workflow(name, input=str, **OWNED)

    @flow.task()
    def repeat(input: str) -> str:
        return input

    return flow


def events(cluster, workflow, run_id):
    found = (EVENT.decode(record.value()) for record in cluster.records(cluster.names.events(workflow)))
    return list(dict.fromkeys(event["type"] for event in found if event["run_id"] == run_id))


def test_an_event_that_kafka_refuses_is_set_aside_and_no_other_record_waits_for_it(cluster):
    flow, other, topic = echo(), bystander(), cluster.names.events("echo")
    client = cluster.serve(flow, other)
    limit_records(cluster, topic, 3000)
    client.run(flow, noise(10_000), run_id="large", timeout=30)
    client.run(flow, "small", run_id="small", timeout=30)
    assert client.run(other, 1, timeout=30) == {"second_try": 1}
    until(lambda: "run.succeeded" in events(cluster, "echo", "small"))
    until(lambda: shown_faults(cluster) == {"record_refused"})
    assert "run.succeeded" not in events(cluster, "echo", "large")
    assert topic in client.get("large").why and "max.message.bytes" in client.get("large").why
    assert "get" not in [each.operation for each in client.get("large").remedies], "that is the view in hand"
    assert [topic in message for message in faults_found(cluster)] == [True]
    assert 'cause="record_refused"' in scrape(cluster.database)

    limit_records(cluster, topic)
    cluster.sql("UPDATE ns.unsent SET due_at = 1")  # as after its pause
    until(lambda: not shown_faults(cluster))
    assert "run.succeeded" in events(cluster, "echo", "large")
    assert cluster.sql("SELECT id FROM ns.unsent") == []


def test_a_result_that_kafka_refuses_is_kept_and_its_step_does_not_run_again(cluster):
    flow, calls = Workflow("sized", input=int, **OWNED), []

    @flow.task()
    def make(input: int) -> str:
        calls.append(input)
        return noise(input)

    client = cluster.serve(flow)
    limit_records(cluster, cluster.names.results, 3000)
    run = client.trigger(flow, 10_000)
    until(lambda: "max.message.bytes" in client.get(run).why)
    assert len(client.run(flow, 10, timeout=30)["make"]) == 10
    limit_records(cluster, cluster.names.results)
    assert client.wait(run, timeout=30).status == "succeeded"
    assert calls == [10_000, 10]
    until(lambda: not shown_faults(cluster))


def test_an_open_transaction_holds_back_only_the_timers_of_the_runs_in_it(cluster):
    flow = Workflow("asks", **OWNED)
    flow.wait("answer", payload=int, timeout="1h")
    client = cluster.serve(flow)
    for run_id in ("signalled", "other"):
        client.wait(client.trigger(flow, run_id=run_id), until=["waiting"], timeout=30)
    producer = confluent_kafka.Producer(
        {**kafka_config(cluster.settings), "transactional.id": cluster.settings.namespace}
    )
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(cluster.names.signals, json.dumps({"run_id": "signalled", "node": "answer", "payload": 7}))
    producer.produce(cluster.names.triggers, json.dumps({"workflow": "asks", "run_id": "later"}))
    assert producer.flush(30) == 0
    cluster.sql("UPDATE ns.items SET due_at = ns.now(); UPDATE ns.runs SET version = version + 1")
    until(lambda: client.get("other").status != "waiting")
    assert "open Kafka transaction" in client.get("signalled").why
    producer.commit_transaction(30)
    assert client.wait("signalled", until=["succeeded", "failed", "blocked"], timeout=30).status == "succeeded"
    assert client.output("signalled") == {"answer": 7}


def test_a_batch_that_cannot_be_unpacked_is_a_letter_and_its_partition_goes_on(cluster):
    settings_of_reader = {"receive.message.max.bytes": "2000000", "fetch.max.bytes": "1500000"}
    properties = cluster.settings.librdkafka | settings_of_reader
    cluster.settings = type(cluster.settings)(**dict(cluster.settings) | {"librdkafka": properties})
    flow, names = echo(), cluster.names
    client = cluster.serve(flow, other := bystander())
    config = {"compression.type": "zstd", "message.max.bytes": 10**8, "batch.size": 10**8, "linger.ms": 1000}
    producer = confluent_kafka.Producer({**kafka_config(cluster.settings), **config})
    topics = names.triggers, names.signals, names.work("echo.repeat")
    for place in cluster.admin.places(topics) * 3:
        producer.produce(place[0], bytes(3_000_000), partition=place[1])
    assert producer.flush(30) == 0
    trigger = json.dumps({"workflow": "echo", "run_id": "behind", "input": "x"}).encode()
    cluster.produce(names.triggers, trigger, partition=0)
    assert client.wait("behind", timeout=30).status == "succeeded"
    assert client.run(other, 1, timeout=30) == {"second_try": 1}  # its timer waits for the signals to be read
    until(lambda: {letter.origin.rpartition(":")[0] for letter in client.letters()} == {
        f"{topic}:{number}" for topic, number in cluster.admin.places(topics)
    })  # fmt: skip
    assert {(one.letter_class, "cannot be unpacked" in one.error) for one in client.letters()} == {("poison", True)}


def test_a_plain_trigger_with_a_deleted_id_is_a_letter_unless_it_is_from_before(cluster):
    flow = echo()
    client = cluster.serve(flow)
    trigger = json.dumps({"workflow": "echo", "run_id": "once", "input": "x"}).encode()
    cluster.produce(cluster.names.triggers, trigger, partition=0)
    client.wait("once", timeout=30)
    client.delete("once")
    until(lambda: cluster.sql("SELECT run_id FROM ns.tombstones"))
    [first] = cluster.records(cluster.names.triggers)
    producer = confluent_kafka.Producer(kafka_config(cluster.settings))
    producer.produce(cluster.names.triggers, trigger, partition=0, timestamp=first.timestamp()[1])
    producer.produce(cluster.names.triggers, trigger, partition=0)
    assert producer.flush(30) == 0
    [letter] = until(client.letters)
    assert (letter.run_id, letter.origin[-2:], "was deleted" in letter.error) == ("once", ":2", True)


def test_other_runs_go_on_while_a_long_list_is_checked(cluster, monkeypatch):
    began, may_end, check = threading.Event(), threading.Event(), validation.Check.chunks

    def slowly(*arguments):
        began.set()
        assert may_end.wait(60)
        check(*arguments)

    monkeypatch.setattr(validation.Check, "chunks", slowly)
    flow = Workflow("long", **OWNED)

    @flow.task(deadline="1h")
    def numbers() -> list[int]:
        return list(range(20_000))

    client = cluster.serve(flow, other := bystander())
    run = client.trigger(flow)
    assert began.wait(30)
    cluster.sql("UPDATE ns.items SET due_at = 1, queued_at = ns.now() + 60; UPDATE ns.runs SET version = version + 1")
    assert client.run(other, 1, timeout=30) == {"second_try": 1}
    may_end.set()
    assert client.wait(run, timeout=30).status == "succeeded"
    assert cluster.sql("SELECT attempt FROM ns.attempts WHERE outcome <> 'error'") == []
    until(lambda: not cluster.sql("SELECT id FROM ns.unchecked_results"))


def test_a_job_that_keeps_failing_stops_no_other(cluster):
    client = cluster.serve(flow := bystander())
    cluster.sql("ALTER TABLE ns.schedules RENAME TO hidden")
    until(lambda: shown_faults(cluster) == {"job_failing"})
    assert client.run(flow, 1, timeout=30) == {"second_try": 1}
    assert ["firing schedules" in message for message in faults_found(cluster)] == [True]
    cluster.sql("ALTER TABLE ns.hidden RENAME TO schedules")
    until(lambda: not shown_faults(cluster))


@pytest.mark.parametrize("old_reader", ["notices", "commits and leaves", "has left"])
def test_a_topic_that_is_made_again_is_read_from_its_start(cluster, monkeypatch, old_reader):
    topic, group = f"{cluster.settings.namespace}.orders", cluster.names.group("orders")
    monkeypatch.setattr(topic_watch, "LOOK_SECONDS", 0.2)

    def reader():
        saved = SavedPositions(group, cluster.database.patiently, beginnings={(topic, 0): 1})
        watch = topic_watch.TopicWatch(cluster.admin)
        return contextlib.closing(Reader(cluster.settings, group, [topic], saved=saved, watch=watch))

    def write(*values):
        Producer(cluster.settings).deliver([Record(topic, None, value, [], 0) for value in values], timeout=30)

    cluster.admin.provision([Topic(topic, 1, None)])
    write(b"before its beginning", b"old")
    with reader() as first:
        until(lambda: first.read(10, 0.1))
        first.commit()
        if old_reader != "has left":
            broken_topics.delete(cluster, topic)()
            first.recommit()  # an offset of the old topic, which would skip records of the new
        if old_reader == "notices":
            with pytest.raises(Unavailable):
                until(lambda: first.read(10, 0.1) and False, timeout=20)
    if old_reader == "has left":
        broken_topics.delete(cluster, topic)()
    if old_reader == "commits and leaves":
        assert cluster.admin.committed(group, [(topic, 0)]) == {(topic, 0): 2}
    write(b"first", b"second", b"third")
    with reader() as second:
        assert until(lambda: second.read(10, 0.1), timeout=20)[0].value() == b"first"


def test_a_rebalance_does_not_hide_that_a_topic_was_made_again(cluster):
    topic, watch = f"{cluster.settings.namespace}.orders", topic_watch.TopicWatch(cluster.admin)
    cluster.admin.provision([Topic(topic, 1, None)])
    watch.begin([topic], {})
    watch.begin([topic], {})
    assert watch.remade() == []
    broken_topics.delete(cluster, topic)()
    watch.begin([], {})
    watch.begin([topic], {})
    assert (watch.remade(), watch.remade()) == ([topic], [])
