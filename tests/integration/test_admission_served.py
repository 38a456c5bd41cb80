"""Each way into a run refuses what a type's code does. The rules themselves are in the unit tier."""

import json
import threading
from typing import Annotated

import pytest
from approval_flows import new_flow
from apps.console_claims import console
from door_flows import Order, orders
from harness import until
from pydantic import AfterValidator

from fanfold import Client, Refused, Reject, Unavailable

BACKWARDS = {"next": "approve", "end": "2026-01-01"}


def waiting(client, run="r"):
    assert client.wait(run, until=("waiting", "blocked"), timeout=30).status == "waiting"


def test_every_interface_refuses_what_a_validator_does_and_nothing_is_spent(cluster):
    seen = []
    client = cluster.serve(flow := orders(seen))
    client.trigger(flow, Order(cents=1), run_id="warm")
    waiting(client, "warm")
    for workflow in (flow, "orders", "orders"):
        with pytest.raises(Refused, match="cannot be negative"):
            client.trigger(workflow, {"cents": -5}, run_id="r")
    cluster.produce(cluster.names.triggers, b'{"workflow": "orders", "run_id": "k", "input": {"cents": -5}}')
    assert [cause.code for cause in client.wait("k", timeout=30).causes][:1] == ["input_refused"]
    for _ in range(2):
        client.trigger("orders", {"cents": 5}, run_id="r")
    waiting(client)
    with pytest.raises(Refused, match="different input"):
        client.trigger("orders", {"cents": 6}, run_id="r")

    with pytest.raises(Refused, match="it ends before it starts"):
        client.signal("r", "review", BACKWARDS)
    with console(cluster.settings) as http:
        form = {"run_id": "r", "node": "review", "generation": client.get("r").generation, "visit": 1, "signals": 0}
        fields = {"field.start": "2027-01-01", "field.end": BACKWARDS["end"], "field.fee": "0"}
        refusals = [
            http.post("/do/signal", data=form | {"label": "approve", **fields}),
            http.post("/api/run/signal", json={"run_id": "r", "node": "review", "payload": BACKWARDS}),
        ]
        assert [(one.status_code, "it ends before it starts" in one.text) for one in refusals] == [(422, True)] * 2
    assert client.letters() == []
    cluster.produce(cluster.names.signals, json.dumps({"run_id": "r", "node": "review", "payload": BACKWARDS}).encode())
    assert "it ends before it starts" in until(client.letters)[0].error

    client.signal("r", "review", label="approve")
    assert client.wait("r", timeout=30).status == "succeeded"
    with pytest.raises(Refused, match="cannot be negative"):
        client.rerun("r", set={"cents": -1})
    client.rerun("r", set={"note": "rush"})
    waiting(client)
    assert [one.cents for one in seen] == [100, 500, 500, 500]
    assert len({one.serial for one in seen[1:]}) == 1
    assert [visit.node for visit in client.get("r").nodes] == ["draft", "review"]


def test_an_answer_given_while_no_worker_takes_work_is_kept_through_a_restart(cluster, caplog):
    seen = []
    orchestrator, client = cluster.orchestrator(), cluster.client
    cluster.worker(orders(seen))
    client.trigger("orders", {"cents": 5}, run_id="r")
    waiting(client)
    client.pause_consumer("orders")
    client.signal("r", "review", BACKWARDS)
    client.signal("r", "review", label="approve")
    assert "waits for a worker to check its value" in caplog.text
    orchestrator.stop()
    cluster.orchestrator()
    client.resume_consumer("orders")
    assert client.wait("r", timeout=30).status == "succeeded"
    assert seen[0] == seen[1]
    assert "it ends before it starts" in client.letters()[0].error


def test_one_correction_for_the_letters_of_several_runs_is_judged_before_any_is_closed(cluster):
    flow, gate = new_flow(input=None), threading.Event()

    @flow.task()
    def order() -> Annotated[Order, AfterValidator(lambda order: gate.wait() and order)]:
        raise Reject("A person must give it.")

    @flow.task()
    def total(order: Order) -> int:
        return order.cents

    client = cluster.serve(flow)
    cluster.callback(gate.set)
    runs = client.trigger_many(flow, [None, None])
    until(lambda: len(client.letters()) == 2)
    output = {"cents": -5, "note": "", "serial": 1}
    with pytest.raises(Refused, match="cannot be negative"):
        client.resolve(all=True, output=output)
    assert len(client.letters()) == 2
    with Client(cluster.settings, patience=1) as hasty, pytest.raises(Unavailable) as slow:
        hasty.resolve(all=True, output=output | {"cents": 5})
    assert slow.value.cause.code == "awaits_check"
    gate.set()
    until(lambda: client.run_counts() == {"succeeded": 2})
    assert [client.output(run) for run in runs] == [{"total": 500}] * 2
