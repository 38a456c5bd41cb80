"""Each way of answering a wait, from the sender to Postgres. The rules themselves are in the unit tier."""

import re
import shlex
import threading

import pytest
from approval_flows import mailing, new_flow, new_world, payments
from apps.console_claims import console
from harness import until

from fanfold import END, Consumer, Context, Event, Refused


def waiting(client, run="r"):
    assert client.wait(run, until=("waiting", "blocked"), timeout=30).status == "waiting"
    return client.waits(run)[0]


def test_what_was_printed_or_mailed_answers_only_its_own_question(cluster):
    world = new_world()
    client = cluster.serve(payments(world, show="draft"))
    client.trigger("payments", {"amount": 10}, run_id="r")
    first = waiting(client)
    client.rerun("r", set={"amount": 99})
    second = waiting(client)
    client.rerun("r")
    waiting(client)

    stale = cluster.cli(*shlex.split(first.command)[1:])
    assert (stale.returncode, "the question has changed" in stale.stderr) == (1, True)
    assert "fanfold waits list --run=r" in stale.stderr
    with console(cluster.settings) as http:
        form = {"run_id": "r", "node": "review", "generation": 1, "visit": 1, "signals": 0, "label": "approve"}
        refusals = [
            http.post("/do/signal", data=form),
            http.post("/api/run/signal", json={"run_id": "r", "node": "review", "label": "approve"}),
            http.post(f"/signals/{world.tokens[0]}", json="approve"),
        ]
        assert [(one.status_code, one.json()["code"]) for one in refusals] == [(422, "question_changed")] * 3
        assert (world.paid, second.generation) == ([], 2)
        assert http.post(f"/signals/{world.tokens[1]}", json="approve").status_code == 200
    assert client.wait("r", timeout=30).status == "succeeded"
    assert (world.paid, client.letters()) == ([99], [])


def test_a_rerun_mails_a_new_link_only_for_a_new_question(cluster):
    world = new_world()
    client = cluster.serve(mailing(world, updates=True))
    client.trigger("payments", {"amount": 10}, run_id="r")
    for changes, mails in (({"memo": "x"}, 1), ({"amount": 99}, 2)):
        waiting(client)
        client.rerun("r", set=changes)
        waiting(client)
        assert len(world.tokens) == mails
    client.signal(token=world.tokens[-1], payload="approve")
    assert (client.wait("r", timeout=30).status, world.paid) == ("succeeded", [99])


def test_one_person_counts_once_across_the_client_the_console_and_the_api(cluster):
    world, token = new_world(), "operator-" * 3
    client = cluster.serve(payments(world, show="input", count=2))
    client.trigger("payments", {"amount": 10}, run_id="r")
    waiting(client)
    client.signal("r", "review", "approve", by="Ann")
    with console(cluster.settings) as http:
        for nobody in ({}, {"by": " "}):
            body = {"run_id": "r", "node": "review", "label": "approve", **nobody}
            assert http.post("/api/run/signal", json=body).json()["fields"]["person"] is None
    with console(cluster.settings, operator_token=token) as http:

        def approve(**sender):
            body = {"run_id": "r", "node": "review", "label": "approve", **sender}
            return http.post("/api/run/signal", json=body, headers={"authorization": f"Bearer {token}"}).json()

        assert [approve(**sender)["fields"]["person"] for sender in ({"by": "ann"}, {})] == ["ann", None]
        assert approve(by="Bo") == {"run_id": "r"}
        assert "already answered by Ann, Bo (api): approve" in approve(by="Cy")["error"]
    assert client.wait("r", timeout=30).status == "succeeded"
    assert client.letters() == []


def test_an_answer_that_came_too_late_counts_once_the_wait_is_redriven(cluster):
    flow = new_flow()
    flow.wait("review", edges={"approve": END}, timeout="1h")
    client = cluster.serve(flow)
    client.trigger(flow, {"amount": 1}, run_id="r")
    waiting(client)
    cluster.sql("UPDATE ns.items SET due_at = ns.now()")
    [letter] = until(client.letters)
    with pytest.raises(Refused, match=f"dead letter {letter.id}"):
        client.signal("r", "review", "approve", id="one click")
    client.redrive([letter.id])
    client.signal("r", "review", "approve", id="one click")
    assert client.wait("r", timeout=30).status == "succeeded"


def test_a_subscriber_answers_the_question_of_its_event(cluster):
    flow, late, seen = new_flow(), threading.Event(), []

    @flow.task(max_visits=2)
    def draft(input, ctx: Context) -> str:
        return f"{input['amount']} in lap {ctx.visit}"

    flow.wait("review", show=draft, edges={"approve": END, "again": draft})
    desk = Consumer("desk", owner="team", respond_within="1h")

    @desk.subscribe(flow.events("node.waiting"))
    def decide(event: Event[str], ctx: Context) -> None:
        late.wait(30)
        seen.append((event.payload, event.visit))
        ctx.signal(event.run_id, event.node, "again" if event.payload == "99 in lap 1" else "approve", by="ann")

    client = cluster.serve(flow, desk)
    client.trigger(flow, {"amount": 10}, run_id="r")
    waiting(client)
    client.rerun("r", set={"amount": 99})
    waiting(client)
    late.set()
    assert client.wait("r", timeout=30).status == "succeeded"
    assert seen == [("10 in lap 1", 1), ("99 in lap 1", 1), ("99 in lap 2", 2)]
    with pytest.raises(Refused, match="already answered by ann: approve"):
        client.signal("r", "review", "approve", visit=2)


def test_a_wait_that_carries_over_does_not_count_a_subscribers_signal_again(cluster):
    flow = new_flow()
    flow.task(name="part")(lambda: 1)
    flow.wait("parts", payload=str, count=2)
    desk = Consumer("desk", owner="team", respond_within="1h")

    @desk.subscribe(flow.events("node.succeeded", node="part"))
    def report(event: Event[int], ctx: Context) -> None:
        ctx.signal(event.run_id, "parts", "from the desk")

    def signals_answered():
        return len(cluster.sql("SELECT id FROM ns.commands WHERE kind = 'signal' AND refusal IS NULL"))

    client = cluster.serve(flow, desk)
    client.trigger(flow, {"amount": 1}, run_id="r")
    until(lambda: signals_answered() == 1)
    waiting(client)
    client.rerun("r")
    until(lambda: signals_answered() == 2)
    client.signal("r", "parts", "by hand")
    assert client.wait("r", timeout=30) and client.output("r", "parts") == ["from the desk", "by hand"]


def test_a_timer_is_no_approval(cluster):
    flow = new_flow()
    flow.wait("cool_off", timeout="1h")
    flow.wait("review", edges={"approve": END})
    client = cluster.serve(flow)
    client.trigger(flow, {"amount": 1}, run_id="r")
    waiting(client)
    assert [[wait.node for wait in client.waits(timers=timers)] for timers in (True, False)] == [
        ["cool_off", "review"],
        ["review"],
    ]
    with console(cluster.settings) as http:
        page = http.get("/approvals").text
    assert (re.findall("<h2>(.*?)</h2>", page), re.findall(r'count waiting">(\d+)', page)) == (["review"], ["1"])
