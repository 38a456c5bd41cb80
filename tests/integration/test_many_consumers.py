"""A worker with more consumers than it keeps memberships for."""

import threading
from collections import Counter

import pytest
from harness import until

from fanfold import Consumer, Context, Event, Workflow, events
from fanfold_consumers.worker import roster
from fanfold_orchestrator.recovery import triage_groups
from fanfold_topics import admin

OWNED = {"owner": "tests", "respond_within": "1h"}


@pytest.fixture(autouse=True)
def few_places(monkeypatch):
    monkeypatch.setattr(roster, "FEW_GROUPS", 0)
    monkeypatch.setattr(roster, "KEPT_WHILE_IDLE", 0)
    monkeypatch.setattr(roster, "MOST_MEMBERSHIPS", 4)
    monkeypatch.setattr(roster, "_LINGER_SECONDS", 0.5)
    monkeypatch.setattr(roster, "_LOOK_SECONDS", 600)


def workflows(count, calls):
    def note(input: int, ctx: Context) -> int:
        calls[ctx.workflow, input, ctx.replay] += 1
        return input

    flows = [Workflow(f"w{number}", input=int, **OWNED) for number in range(count)]
    for flow in flows:
        flow.task(note)
    return flows


def readers():
    return sum(thread.name.startswith("fanfold reader") for thread in threading.enumerate())


def places_of(cluster, name):
    return cluster.names.group(name), cluster.admin.places([cluster.names.work(name)])


def test_all_are_served_in_turn_and_each_keeps_its_own_offsets(cluster, monkeypatch):
    monkeypatch.setattr(admin, "_PARTITIONS_AT_A_TIME", 20)
    monkeypatch.setattr(triage_groups, "_GROUPS_AT_A_TIME", 2)
    calls, most = Counter(), 0
    flows = workflows(7, calls)
    client = cluster.serve(*flows)
    assert readers() == 0
    for flow in flows:
        client.trigger(flow.name, 1)
    while len(calls) < len(flows):
        most = max(most, until(lambda: readers() + 1) - 1)
    until(lambda: client.run_counts().get("succeeded") == len(flows) and not readers())
    assert (most, set(calls.values())) == (4, {1})
    for flow in flows:
        assert sum(cluster.admin.committed(*places_of(cluster, flow.name)).values()) == 1
        cluster.produce(cluster.names.work(flow.name), b"garbage")
    for flow in flows:
        dlq = cluster.names.dlq(flow.name), 0
        until(lambda dlq=dlq: cluster.admin.end_offsets([dlq]) == {dlq: 1})
        until(lambda dlq=dlq, flow=flow: cluster.admin.committed(cluster.names.triage_group(flow.name), [dlq]))


@pytest.mark.parametrize("how", ["replay", "paused", "unannounced", "while stopped"])
@pytest.mark.slow
def test_moving_one_dormant_groups_offsets_replays_that_one(cluster, monkeypatch, how):
    calls = Counter()
    flows, client = workflows(2, calls), cluster.client
    cluster.orchestrator()
    worker = cluster.worker(*flows)
    client.run("w0", 1, timeout=60), client.run("w1", 1, timeout=60)
    until(lambda: not readers())
    group, places = places_of(cluster, "w1")
    if how == "replay":
        client.replay("w1", "earliest")
    elif how == "paused":
        client.pause_consumer("w1")
        cluster.admin.move(group, dict.fromkeys(places, 0))
        client.resume_consumer("w1")
    elif how == "unannounced":
        cluster.admin.move(group, dict.fromkeys(places, 0))
        monkeypatch.setattr(roster, "_LOOK_SECONDS", 0)
    else:
        worker.stop()
        cluster.admin.move(group, dict.fromkeys(places, 0))
        client.trigger("w0", 2)
        cluster.worker(*flows)
        until(lambda: calls.pop(("w0", 2, False), None))
    until(lambda: len(calls) == 3)
    assert calls == {("w0", 1, False): 1, ("w1", 1, False): 1, ("w1", 1, True): 1}


def test_dormant_subscribers_of_one_topic_each_get_its_events(cluster):
    [flow], seen = workflows(1, Counter()), Counter()
    listeners = [Consumer(name, **OWNED) for name in ("audit", "billing")]
    for listener in listeners:

        @listener.subscribe(events(flow, "run.succeeded"))
        def note(event: Event, ctx: Context) -> None:
            seen[ctx.workflow] += 1

    client = cluster.serve(flow, *listeners)
    for count in (1, 2):
        client.run("w0", count, timeout=60)
        until(lambda count=count: seen == {"audit.note": count, "billing.note": count} and not readers())
