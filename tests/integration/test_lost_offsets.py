"""Offsets that Kafka has forgotten are not a replay, and offsets that someone has reset still are."""

import json

import pytest
from alert_rules import firing
from harness import until

from fanfold import Consumer, Event, Workflow
from fanfold.doctor.checks import examine
from fanfold.monitoring.prometheus import scrape
from fanfold_topics.admin import consumer_topics

OWN = {"owner": "tests", "respond_within": "1h"}


def app(calls):
    flow, audit = Workflow("flow", input=list[int], **OWN), Consumer("audit", **OWN)

    @flow.fanout(over="input")
    def each(number: int) -> int:
        calls.append(number)
        return number

    @audit.subscribe(flow.events("run.succeeded"))
    def note(event: Event) -> None:
        calls.append(event.run_id)

    return flow, audit


def forget(cluster, *groups):
    """To a reader, a deleted group is the same as one whose offsets have expired."""
    for deletion in cluster.admin.client.delete_consumer_groups(list(groups)).values():
        deletion.result()


def groups_of(cluster):
    names = cluster.names
    return {
        names.group("orchestrator"): names.inbox,
        names.group("flow.each"): [names.work("flow.each")],
        names.group("audit"): [names.work("audit")],
        names.subscription_group("audit.note"): [names.events("flow")],
    }


def settle(cluster):
    admin = cluster.admin

    def is_settled():
        ends = {group: admin.end_offsets(admin.places(topics)) for group, topics in groups_of(cluster).items()}
        return all(admin.has_read(group, at) for group, at in ends.items()) and not cluster.sql(
            "SELECT id FROM ns.runs WHERE ended_at IS NULL UNION ALL SELECT '' FROM ns.outbox"
        )

    until(lambda: is_settled() and is_settled())


def run(cluster, calls, name, numbers):
    cluster.client.run("flow", numbers, run_id=name, timeout=60)
    until(lambda: name in calls)
    settle(cluster)


def findings(cluster, check):
    return [each.message for each in examine(cluster.settings) if each.check == check]


def test_forgotten_offsets_repeat_nothing_and_a_reset_replays(cluster, tmp_path):
    calls = []
    services = [cluster.orchestrator(), cluster.worker(*app(calls))]
    run(cluster, calls, "first", [1, 2, 3])
    for service in services:
        service.stop()
    forget(cluster, *groups_of(cluster))
    cluster.client.trigger("flow", [4], run_id="meanwhile")
    assert "will go on" in findings(cluster, "offsets")[0]
    assert cluster.client.replay("flow.each", "earliest", dry_run=True).records > 0

    cluster.orchestrator()
    worker = cluster.worker(*app(calls))
    until(lambda: "meanwhile" in calls)
    settle(cluster)
    assert sorted(calls, key=str) == [1, 2, 3, 4, "first", "meanwhile"]
    assert cluster.sql("SELECT sum(repeats)::int FROM ns.node_stats") == [{"sum": 0}], "no result was read twice"
    assert "and 1 more" in findings(cluster, "offsets")[-1]
    assert firing(tmp_path, scrape(cluster.database)) == {"FanfoldOffsetsLost"}

    worker.stop()
    for group in (cluster.names.group("flow.each"), cluster.names.subscription_group("audit.note")):
        cluster.admin.move(group, cluster.admin.first_offsets(cluster.admin.places(groups_of(cluster)[group])))
    calls.clear()
    cluster.worker(*app(calls))
    until(lambda: sorted(calls, key=str) == [1, 2, 3, 4, "first", "meanwhile"])


@pytest.mark.parametrize("damage", ["no saved positions", "offsets past the end"])
def test_reading_a_topic_from_its_start_unasked_repeats_nothing(cluster, damage):
    """The first is how 0.1.0 and a killed worker leave things, and the second how a broker that lost its tail does."""
    calls = []
    cluster.orchestrator()
    worker = cluster.worker(*app(calls))
    run(cluster, calls, "first", [1, 2, 3])
    worker.stop()
    groups = dict(list(groups_of(cluster).items())[1:])
    if damage == "no saved positions":
        forget(cluster, *groups)
        cluster.sql("DELETE FROM ns.group_positions WHERE group_id = ANY (%s)", list(groups))
    else:
        for group, topics in groups.items():
            cluster.admin.move(group, dict.fromkeys(cluster.admin.places(topics), 1000))

    cluster.worker(*app(calls))
    run(cluster, calls, "second", [4, 5, 6])
    assert sorted(calls, key=str) == [1, 2, 3, 4, 5, 6, "first", "second"]


def test_saved_positions_skip_nothing_of_a_topic_that_was_made_again(cluster):
    calls, admin, triggers = [], cluster.admin, cluster.names.triggers
    cluster.worker(*app(calls))

    def trigger(name):
        record = json.dumps({"workflow": "flow", "run_id": name, "input": []}).encode()
        cluster.produce(triggers, record, partition=0)

    orchestrator = cluster.orchestrator()
    trigger("old")
    until(lambda: "old" in calls)
    orchestrator.stop()
    admin.client.delete_topics([triggers])[triggers].result()
    until(lambda: triggers not in admin.partition_counts())
    admin.provision(consumer_topics(cluster.settings, "orchestrator"))
    del cluster.producer
    trigger("new")
    cluster.orchestrator()
    until(lambda: "new" in calls)
