"""Waits, their signals and timers, and pausing."""

import json
import threading

import pytest
from harness import until
from pydantic import BaseModel

from fanfold import END, Context, History, Refused, Workflow


class Verdict(BaseModel):
    next: str
    note: str = ""


def new_flow(name="waiting", **options):
    return Workflow(name, owner="team", respond_within="1h", **options)


def approval(gate=None, **options):
    flow = new_flow(input=str)

    @flow.task()
    def draft(input: str) -> str:
        if gate:
            gate.wait(60)
        return input.upper()

    flow.wait("review", payload=Verdict, show=draft, edges={"approve": "publish", "reject": END}, **options)

    @flow.task()
    def publish(draft: str) -> str:
        return draft

    return flow


def waiting(client, run):
    assert client.wait(run, until=("waiting", "succeeded", "blocked"), timeout=30).status == "waiting"
    return run


def test_a_wait_survives_a_restart_and_checks_its_signal(cluster):
    flow, client = approval(), cluster.client
    services = [cluster.orchestrator(), cluster.worker(flow)]
    run = waiting(client, client.trigger(flow, "hello"))
    for service in services:
        service.stop()
    cluster.serve(flow)

    with pytest.raises(Refused, match="schema"):
        client.signal(run, "review", {"note": 1})
    with pytest.raises(Refused, match="Unknown edge 'maybe'"):
        client.signal(run, "review", {"next": "maybe"})
    plain = {"run_id": run, "node": "review", "payload": {"next": "approve"}}
    cluster.produce(cluster.names.signals, json.dumps(plain).encode())
    assert client.wait(run, timeout=30).status == "succeeded"
    assert client.output(run) == {"publish": "HELLO"}

    with pytest.raises(Refused, match="ended"):
        client.signal(run, "review", {"next": "reject"})
    assert client.letters() == []
    assert cluster.sql("SELECT reason, action FROM ns.letters ORDER BY id DESC LIMIT 1") == [
        {"reason": "stale", "action": "answered"}
    ]


def test_an_early_signal_is_kept(cluster):
    gate = threading.Event()
    client = cluster.serve(approval(gate))
    run = client.trigger("waiting", "hello")
    until(lambda: cluster.sql("SELECT id FROM ns.runs"))
    client.signal(run, "review", Verdict(next="reject", note="no"))
    gate.set()
    assert client.wait(run, timeout=30).status == "succeeded"
    assert client.output(run) == {"review": {"next": "reject", "note": "no"}}


def test_a_quorum_needs_every_approval_and_one_rejection_ends_it(cluster):
    client = cluster.serve(approval(count=2))
    approved, rejected = (waiting(client, client.trigger("waiting", text)) for text in "ab")
    for _ in range(2):
        client.signal(approved, "review", {"next": "approve"}, id="one click")
    assert client.get(approved).status == "waiting"
    with pytest.raises(Refused, match="different people"):
        client.signal(approved, "review", {"next": "approve"})
    client.signal(approved, "review", {"next": "approve"}, by="someone else")
    client.signal(rejected, "review", {"next": "reject"})
    assert [client.wait(run, timeout=30).status for run in (approved, rejected)] == ["succeeded"] * 2
    assert [list(client.output(run)) for run in (approved, rejected)] == [["publish"], ["review"]]


def test_timers_and_timeouts(cluster):
    timer = new_flow("timer")
    timer.wait("cool", timeout="50ms")
    timer.task(name="go", after="cool")(lambda: 1)
    strict = new_flow("strict")
    strict.wait("answer", payload=int, timeout="50ms")
    client = cluster.serve(timer, strict, approval(timeout="50ms", on_timeout="approve"))
    assert client.run(timer) == {"go": 1}
    assert client.run("waiting", "x") == {"publish": "X"}
    run = client.trigger(strict)
    assert client.wait(run, timeout=30).status == "blocked"
    assert [(letter.letter_class, letter.reason) for letter in client.letters()] == [("exhausted", "timeout")]


def test_a_signal_that_was_on_time_beats_its_timer_when_the_orchestrator_was_away(cluster):
    flow, client = approval(timeout="1h", on_timeout="reject"), cluster.client
    orchestrator = cluster.orchestrator()
    cluster.worker(flow)
    run = waiting(client, client.trigger(flow, "hello"))
    orchestrator.stop()
    plain = {"run_id": run, "node": "review", "payload": {"next": "approve"}}
    cluster.produce(cluster.names.signals, json.dumps(plain).encode())
    cluster.sql("UPDATE ns.items SET due_at = ns.now() WHERE state = 'waiting'")
    cluster.orchestrator()
    assert client.wait(run, timeout=30).status == "succeeded"
    assert client.output(run) == {"publish": "HELLO"}


def test_a_token_answers_its_wait_once(cluster):
    flow, tokens = new_flow(), []

    @flow.task()
    def order(ctx: Context) -> None:
        tokens.append(ctx.signal_token("delivered"))

    flow.wait("delivered", payload=str, count=2, after=order)
    client = cluster.serve(flow)
    run = waiting(client, client.trigger(flow))
    with pytest.raises(Refused, match="not issued here"):
        client.signal(token=tokens[0][:-2], payload="forged")
    client.signal(token=tokens[0], payload="first")
    with pytest.raises(Refused, match="has been used"):
        client.signal(token=tokens[0], payload="again")
    client.signal(run, "delivered", "second")
    client.wait(run, timeout=30)
    assert client.output(run) == {"delivered": ["first", "second"]}


def test_the_same_approval_twice_does_not_answer_the_next_lap(cluster):
    flow = new_flow()

    @flow.task(max_visits=3, on_max_visits="summary")
    def draft(ctx: Context, review: Verdict | None) -> str:
        return f"draft {ctx.visit} after {review and review.note}"

    flow.wait("review", payload=Verdict, show=draft, edges={"again": draft, "stop": "summary"})

    @flow.task()
    def summary(draft: History[str]) -> list[str]:
        return list(draft)

    client = cluster.serve(flow)
    run = waiting(client, client.trigger(flow))
    client.signal(run, "review", {"next": "again", "note": "a"})
    waiting(client, run)
    with pytest.raises(Refused, match="name visit 2"):
        client.signal(run, "review", {"next": "again", "note": "a"})
    assert [wait.visit for wait in client.waits()] == [2]
    for visit, note in ((2, "b"), (3, "c")):
        client.signal(waiting(client, run), "review", {"next": "again", "note": note}, visit=visit)
    assert client.wait(run, timeout=30).status == "succeeded"
    assert client.output(run) == {"summary": ["draft 1 after None", "draft 2 after a", "draft 3 after b"]}


def test_a_rerun_asks_again_only_if_what_was_shown_has_changed(cluster):
    client = cluster.serve(approval())
    run = waiting(client, client.trigger("waiting", "hello"))
    client.signal(run, "review", {"next": "approve"})
    client.wait(run, timeout=30)

    client.rerun(run, start="draft")
    assert client.wait(run, until=("waiting", "succeeded"), timeout=30).status == "succeeded"
    cluster.sql("UPDATE ns.generations SET input = '\"other\"'")
    client.rerun(run, start="draft")
    waiting(client, run)
    assert [wait.shown for wait in client.waits()] == ["OTHER"]


def test_a_paused_run_or_consumer_is_given_no_work(cluster):
    flow = approval()
    client = cluster.serve(flow)
    run = waiting(client, client.trigger(flow, "a"))
    client.pause(run)
    client.signal(run, "review", {"next": "approve"})
    assert client.get(run).status == "paused"
    client.pause_consumer("waiting")
    client.resume(run)
    assert cluster.sql("SELECT ready, running FROM ns.visits WHERE node = 'publish'") == [{"ready": 1, "running": 0}]
    client.resume_consumer("waiting")
    assert client.wait(run, timeout=30).status == "succeeded"
