"""No command is lost by overtaking the start of its run, and no read misses a run that was just triggered."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from approval_flows import new_flow
from apps.console_claims import console
from harness import until

from fanfold import END, Client, NotFound, Refused
from fanfold_orchestrator.recovery import missing_runs


def reviewed(name="payments", **options):
    flow = new_flow(name, **options)
    flow.wait("review", show="input", edges={"approve": END})
    return flow


def send(cluster, topic, **fields):
    cluster.produce(topic, json.dumps(fields).encode())


def deferred(cluster):
    return [row["run_id"] for row in cluster.sql("SELECT run_id FROM ns.deferred_commands ORDER BY place")]


def test_a_signal_outlives_a_restart_while_it_waits_and_one_for_no_run_is_an_orphan(cluster, monkeypatch):
    monkeypatch.setattr(missing_runs, "_GRACE_SECONDS", 3600)
    orchestrator, client = cluster.orchestrator(), cluster.client
    cluster.worker(reviewed())
    for run_id in ("late", "never"):
        send(cluster, cluster.names.signals, run_id=run_id, node="review", payload="approve")
    until(lambda: len(deferred(cluster)) == 2)
    orchestrator.stop()
    send(cluster, cluster.names.triggers, workflow="payments", run_id="late", input={"amount": 1})
    monkeypatch.setattr(missing_runs, "_GRACE_SECONDS", 0)
    cluster.orchestrator()
    assert client.wait("late", timeout=30).status == "succeeded"
    [letter] = until(client.letters)
    assert (letter.run_id, letter.reason, deferred(cluster)) == ("never", "orphan", [])
    with pytest.raises(Refused, match="no run 'never'"):
        client.pause("never")


def test_commands_from_another_client_wait_behind_a_backlog_of_triggers(cluster):
    flow, client = reviewed(), cluster.client
    cluster.worker(flow)
    *_, first, second, third = client.trigger_many(flow, [{"amount": 1}] * 300)
    with Client(cluster.settings) as other, ThreadPoolExecutor() as pool:
        sent = [
            pool.submit(other.signal, first, "review", "approve"),
            pool.submit(other.pause, second),
            pool.submit(other.cancel, third),
        ]
        until(lambda: len(cluster.records(cluster.names.commands) + cluster.records(cluster.names.signals)) == 3)
        cluster.orchestrator()
        for each in sent:
            each.result(30)
    assert [client.get(run).status for run in (first, second, third)] == ["succeeded", "paused", "cancelled"]
    assert cluster.sql("SELECT id FROM ns.letters") == []


def test_a_command_waits_for_a_child_that_has_yet_to_start(cluster, monkeypatch):
    monkeypatch.setattr(missing_runs, "_GRACE_SECONDS", 0)
    flow, gate = new_flow("parent"), threading.Event()

    @flow.task()
    def lines() -> list[dict]:
        gate.wait(30)
        return [{"id": "a"}, {"id": "b"}]

    flow.fanout("each", over=lines, key="id", run=reviewed("line", input=dict))
    client = cluster.serve(flow)
    client.trigger(flow, {"amount": 1}, run_id="r")
    for key in ("a", "mistyped"):
        send(cluster, cluster.names.signals, run_id=f"r/each/{key}", node="review", payload="approve")
    with ThreadPoolExecutor() as pool:
        labelled = pool.submit(client.signal, "r/each/b", "review", label="approve")
        until(lambda: len(deferred(cluster)) == 2)
        with pytest.raises(Refused, match="no run"):  # so the sweeper has looked at the others too
            client.pause("r/lines/a")
        assert len(deferred(cluster)) == 2
        gate.set()
        labelled.result(30)
    assert client.wait("r", timeout=30).status == "succeeded"
    assert [(letter.run_id, letter.reason) for letter in until(client.letters)] == [("r/each/mistyped", "orphan")]


def test_a_signal_to_a_cancelled_child_is_refused_once_no_parent_will_start_it_again(cluster):
    flow = new_flow("parent", input=list[dict])
    flow.fanout("each", over="input", key="id", run=reviewed("line", input=dict))
    client = cluster.serve(flow)
    client.wait(client.trigger(flow, [{"id": "a"}], run_id="r"), until="waiting", timeout=30)
    client.cancel("r")
    client.wait("r", timeout=30)
    with pytest.raises(Refused, match="had ended"):
        client.signal("r/each/a", "review", "approve")


def test_every_read_finds_a_run_that_was_just_triggered(cluster):
    flow = reviewed()
    client = cluster.serve(flow)
    with Client(cluster.settings) as other, console(cluster.settings) as http:
        reads = [
            *(lambda run, reader=reader: reader.get(run).id == run for reader in (client, other)),
            *(lambda run, reader=reader: len(reader.waits(run)) == 1 for reader in (client, other)),
            lambda run: len(other.items(run, "review")) == 1,
            lambda run: other.run_input(run) == {"amount": 1},
            lambda run: other.rerun(run) == 2,
            lambda run: run in [each.id for each in client.runs()],
            lambda run: run in [each.run_id for each in client.waits()],
            lambda run: http.get("/api/run", params={"run_id": run}).status_code == 200,
            lambda run: http.get("/run", params={"id": run}).status_code == 200,
        ]
        assert [read(client.trigger(flow, {"amount": 1})) for read in reads * 2] == [True] * 22
        with pytest.raises(NotFound, match="no run 'never'"):
            other.get("never")
