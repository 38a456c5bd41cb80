"""Deleting runs, by hand and by `retain=`."""

import json
import threading
from contextlib import closing

import pytest
from harness import until

from fanfold import Consumer, Context, Event, NotFound, Outputs, Refused, Reject, Retry, Workflow, effect
from fanfold.client.backend import new_command
from fanfold.client.operation import run_sync
from fanfold_foundation.postgres import Database
from fanfold_orchestrator.store import deletion
from fanfold_schemas.commands import Delete, Rerun
from fanfold_topics.records import Record

OWNED = {"owner": "team", "respond_within": "1h"}
# What tables hold that belongs to no run. A new table must be emptied by deletion, or be named here.
OF_NO_RUN = {
    "consumer_controls", "consumers", "deferred_commands", "ended_sessions",
    "first_senders", "graphs", "known_subscribers", "loads",
    "migrations", "model_quotas", "model_slowdowns", "model_stats", "node_stats", "schedules", "secrets",
    "subscriptions", "tombstones", "versions", "workers", "workflows", "faults", "group_positions", "marks", "restores",
}  # fmt: skip


def row_counts(cluster):
    tables = cluster.sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", cluster.settings.namespace)
    names = {table["tablename"] for table in tables} - OF_NO_RUN
    counts = " UNION ALL ".join(f"SELECT '{name}' AS name, count(*) FROM ns.{name}" for name in names)
    return {row["name"]: row["count"] for row in cluster.sql(counts) if row["count"]}


def ids(cluster):
    return {row["id"] for row in cluster.sql("SELECT id FROM ns.runs")}


def read_by_all(cluster, group, topics):
    places = cluster.admin.places(topics)
    return cluster.admin.positions(group, places) == cluster.admin.end_offsets(places)


def test_deleting_a_tree_empties_every_table_and_replaying_it_does_nothing(cluster):
    child, flow = Workflow("child", input=int), Workflow("parent", input=list[int], **OWNED)
    audit, made, calls, heard = Consumer("audit"), [], [], []

    @effect(keep="It is only a note.")
    def record(number: int) -> None:
        made.append(number)

    @child.task(effects=[record], retry=Retry(backoff="10ms"))
    def work(input: int, ctx: Context) -> str:
        calls.append(input)
        if ctx.attempt == 1:
            raise RuntimeError("once")
        ctx.cached({"ask": input}, lambda: ctx.usage(model="local", input_tokens=5, cost=0.01))
        record(input)
        return f"{ctx.replay}" * 100_000

    each = flow.fanout("each", over="input", run=child)

    @flow.fanout(over="input", after=each)
    def picky(number: int) -> int:
        if number == 2:
            raise Reject("no")
        return number

    @audit.subscribe(flow.events("node.succeeded", node=picky))
    def note(event: Event[Outputs[int]]) -> None:
        heard.append(list(event.payload))

    client = cluster.serve(flow, audit)
    client.wait(client.trigger(flow, [1, 2, 3], run_id="doomed"), until=["blocked"])
    client.discard(run_id="doomed")
    client.wait("doomed", until=["succeeded"])
    client.replay("child", "earliest")
    until(lambda: row_counts(cluster).get("repeats") == 3 and client.runs(workflow="audit.note", status="succeeded"))
    filled = "attempts blobs commands effects generations items letters model_calls model_totals model_tree_totals"
    assert row_counts(cluster).keys() >= {*filled.split(), "repeats", "runs", "visits"}

    assert client.delete("doomed", by="ada").deleted == ["doomed"]
    with pytest.raises(NotFound, match="was deleted"):
        client.get("doomed")
    [delivery] = client.runs(workflow="audit.note")
    until(lambda: ids(cluster) == {delivery.id})
    before = len(calls), sorted(made), list(heard)

    def replay_everything():
        for topic in cluster.names.inbox:
            again = [Record(topic, each.key(), each.value(), each.headers()) for each in cluster.records(topic)]
            cluster.producer.deliver([each for each in again if b"control_consumer" not in each.value], timeout=30)
        for consumer in ("child", "parent.picky", "audit"):
            client.replay(consumer, "earliest")
        groups = {cluster.names.group(name): [cluster.names.work(name)] for name in ("child", "parent.picky")}
        groups[cluster.names.subscription_group("audit.note")] = [cluster.names.events("parent")]
        groups[cluster.names.group("orchestrator")] = cluster.names.inbox
        until(lambda: all(read_by_all(cluster, *each) for each in groups.items()))

    replay_everything()
    assert (len(calls), sorted(made), heard) == before
    assert (client.letters(), client.get(delivery.id).generation) == ([], 1)

    client.delete(workflow="audit.note")
    until(lambda: row_counts(cluster).keys() == {"commands"})
    left = cluster.sql("SELECT kind, run_id, sender FROM ns.commands WHERE run_id = 'doomed'")
    assert left == [{"kind": "delete", "run_id": "doomed", "sender": "ada"}]
    assert len(cluster.sql("SELECT run_id FROM ns.tombstones")) == 5


def test_what_must_stay_stays(cluster):
    child, flow = Workflow("child", input=str), Workflow("flow", input=list[str], **OWNED)
    audit, hold, gate = Consumer("audit"), threading.Event(), threading.Event()

    @effect(manual="Phone the customer.")
    def post() -> None: ...

    @child.task()
    def step(input: str) -> None:
        if hold.is_set():
            gate.wait()

    each = flow.fanout("each", over="input", run=child)

    @flow.fanout(over="input", after=each, tolerate=1)
    def tolerant(case: str) -> None:
        if case == "letter":
            raise Reject("no")

    @flow.task(after=tolerant, effects=[post], on_error="fail")
    def finish(input: list[str]) -> None:
        if input == ["undo"]:
            post()
            raise Reject("no")

    @audit.subscribe(flow.events("run.started"))
    def slow(event: Event[list[str]]) -> None:
        if event.payload == ["delivery"]:
            gate.wait()

    client = cluster.serve(flow, audit)
    cluster.callback(gate.set)
    cases = ["plain", "letter", "undo", "shadow", "child", "delivery"]
    for run_id in client.trigger_many(flow, [[case] for case in cases], run_ids=cases):
        client.wait(run_id, until=["succeeded", "failed"])
    until(lambda: client.run_counts(workflow="audit.slow") == {"running": 1, "succeeded": 5})
    client.discard(run_id="undo")
    hold.set()
    client.rerun("shadow", shadow=True)
    [its_child] = client.runs(parent="child")
    client.rerun(its_child.id)
    client.wait(client.trigger(flow, ["live"], run_id="live"), until=["running"])

    preview = json.loads(cluster.cli("runs", "delete", "--workflow", "flow", "--dry-run", "--json").stdout)
    reasons = {
        "letter": "open dead letters",
        "undo": "yet to be undone",
        "shadow": "a shadow",
        "child": "Its child",
        "delivery": "The delivery",
        "live": "not ended",
    }
    assert (preview["deleted"], preview["kept"].keys()) == (["plain"], reasons.keys())
    assert all(words in preview["kept"][run_id] for run_id, words in reasons.items())
    assert client.get("plain").status == "succeeded"
    with pytest.raises(Refused, match="whole tree"):
        client.delete(client.runs(parent="plain")[0].id)
    with pytest.raises(Refused, match="Say which"):
        client.delete()
    with pytest.raises(NotFound):
        client.delete(["plain", "misspelt"])
    assert client.delete(before="1h").deleted == []
    for run_id, words in reasons.items():  # the orchestrator judges for itself
        command = new_command(Delete(run_id=run_id), None)
        with pytest.raises(Refused, match=words if run_id != "shadow" else "not ended"):
            run_sync(client.backend.ask(command))

    assert cluster.cli("runs", "delete", "--all").stdout.strip() == "Deleted 1 run. 6 must stay."
    assert {run.id for run in client.runs()} == reasons.keys()


@pytest.mark.slow
def test_retention_passes_the_runs_that_must_stay_and_spares_other_workflows(cluster):
    brief, lasting = Workflow("brief", input=bool, retain="1s", **OWNED), Workflow("lasting", **OWNED)
    audit = Consumer("audit", **OWNED)
    lasting.task(name="step")(lambda: 1)
    audit.subscribe(lasting.events("run.succeeded"), name="note", retain="1s")(lambda event: None)
    brief.task(name="split")(lambda input: [input])

    @brief.fanout(over="split", tolerate=1)
    def step(fails: bool) -> None:
        if fails:
            raise Reject("no")

    client = cluster.serve(brief, lasting, audit)
    client.run(lasting, run_id="lasting")
    staying = client.trigger_many(brief, [True] * (deletion.RUNS_AT_A_TIME + 20))
    until(lambda: client.run_counts(workflow="brief") == {"succeeded": len(staying)})
    client.trigger_many(brief, [False] * 5)
    until(lambda: len(cluster.sql("SELECT run_id FROM ns.tombstones")) == 6 and len(ids(cluster)) == len(staying) + 1)
    assert ids(cluster) == {"lasting", *staying}
    client.discard(all=True)
    until(lambda: ids(cluster) == {"lasting"})


def test_a_late_subscriber_is_told_that_a_payload_went_with_its_run(cluster):
    flow, late, heard = Workflow("wide", input=list[int], **OWNED), Consumer("late"), []
    flow.fanout(over="input", name="same")(lambda number: number)

    @late.subscribe(flow.events("run.started", "node.succeeded"))
    def note(event: Event) -> None:
        heard.append((event.type, event.payload))

    client = cluster.serve(flow)
    client.run(flow, [1, 2], run_id="gone")
    client.delete("gone")
    cluster.worker(late)
    [letter] = until(client.letters)
    assert (letter.consumer, "was deleted" in letter.error) == ("late", True)
    assert heard == [("run.started", [1, 2])]


def refusals_in_turn(cluster, *bodies):
    """Commands for different runs keep their order only if they share a partition. These go out as one batch."""
    backend, commands = cluster.client.backend, [new_command(body, None) for body in bodies]
    cluster.producer.deliver([backend.record(command)._replace(partition=0) for command in commands], timeout=30)
    return [answer.refusal for answer in run_sync(backend.answers([command.id for command in commands], "command"))]


def test_children_are_gone_as_soon_as_their_parent_is(cluster):
    inner, child = Workflow("inner", input=int), Workflow("child", input=list[int])
    flow, gate = Workflow("parent", input=list[list[int]], **OWNED), threading.Event()

    @inner.task()
    def work(input: int) -> int:
        gate.wait()
        return input

    child.fanout("each", over="input", run=inner)
    flow.fanout("each", over="input", run=child)
    client = cluster.serve(flow)
    cluster.callback(gate.set)
    gate.set()
    client.run(flow, [[1]], run_id="top", timeout=60)
    descendants = ids(cluster) - {"top"}
    [child_id] = (run.id for run in client.runs(parent="top"))

    gate.clear()
    of_rerun, of_delete = refusals_in_turn(cluster, Rerun(run_id=child_id), Delete(run_id="top"))
    assert of_rerun is None and of_delete.obstacle == "live_child"
    gate.set()
    assert client.wait(child_id, until=["succeeded"]).generation == 2

    with closing(Database(cluster.settings, "orchestrator", size=1)) as database, database.session() as session:
        session.execute("SELECT pg_advisory_lock('ns.tombstones'::regclass::oid::int8)")  # nothing is purged
        of_delete, of_rerun = refusals_in_turn(cluster, Delete(run_id="top"), Rerun(run_id=child_id))
        assert of_delete is None and "no run" in str(of_rerun)
        for run_id in descendants:
            for read in (client.get, client.output, client.wait, client.rerun, lambda one: client.outputs([one])):
                with pytest.raises(NotFound, match="was deleted"):
                    read(run_id)
            with pytest.raises(Refused, match="no run"):
                run_sync(client.backend.ask(new_command(Rerun(run_id=run_id), None)))
            assert client.runs(parent=run_id) == client.runs(parent="top") == []
        assert len(descendants) == 2 and ids(cluster) == {"top", *descendants}
    until(lambda: not ids(cluster))
