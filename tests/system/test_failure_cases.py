"""Known ways for consumers and workflow engines to break, at the scale at which they do."""

import asyncio
import json
import subprocess
import threading
import time
from collections import Counter

import pytest
from confluent_kafka import TopicPartition
from harness import until
from model_server import ModelServer
from openai import AsyncOpenAI
from pydantic import SecretStr

from fanfold import END, Consumer, Context, Outputs, Redrive, Refused, Reject, Retry, Workflow, effect, http_client
from fanfold.client.backend import new_command
from fanfold_schemas.commands import Rerun
from fanfold_topics.records import Record

ONCE = Retry(attempts=1)
NEARLY_TOO_LARGE = 990_000


def workflow(input=list[int], name="flow", **options):
    return Workflow(name, input=input, owner="tests", respond_within="1h", **options)


def undoable(writes):
    @effect
    async def write(value: int) -> None:
        writes.append(value)

    @write.undo
    async def erase(value: int) -> None:
        writes.append(-value)

    return write


def failed_attempts(cluster):
    return cluster.sql("SELECT outcome, error FROM ns.attempts")


def has_read(cluster, consumer, topics):
    places = cluster.admin.places(topics)
    return cluster.admin.positions(cluster.names.group(consumer), places) == cluster.admin.end_offsets(places)


# Workers and Kafka


@pytest.mark.slow
def test_a_handler_of_three_poll_intervals_causes_no_rebalance(cluster, monkeypatch):
    for name in ("max.poll.interval.ms", "session.timeout.ms"):
        monkeypatch.setitem(cluster.settings.librdkafka, name, SecretStr("2000"))
    flow, seen, group = workflow(), [], cluster.names.group("flow")

    @flow.task()
    def slow() -> None:
        for _ in range(12):
            described = cluster.admin.client.describe_consumer_groups([group])[group].result()
            seen.append((described.state.name, *(member.member_id for member in described.members)))
            time.sleep(0.5)

    cluster.serve(flow).run(flow, [], timeout=60)
    assert seen == [("STABLE", seen[0][1])] * 12
    assert failed_attempts(cluster) == []


def test_workers_stop_cleanly_with_1000_handlers_in_flight(cluster):
    flow, calls, may_end = workflow(), Counter(), threading.Event()

    @flow.fanout(over="input", consumer=Consumer("slow", slots=1000))
    async def slow(number: int) -> int:
        calls[number] += 1
        while not may_end.is_set():
            await asyncio.sleep(0.2)
        return number

    cluster.settings = cluster.settings.model_copy(update={"drain_timeout": 60})
    cluster.orchestrator()
    first = cluster.worker(flow)
    run = cluster.client.trigger(flow, list(range(3000)))
    until(lambda: len(calls) >= 1000)
    second = cluster.worker(flow)
    first.service.stop()
    cluster.worker(flow)
    second.service.stop()
    try:
        until(lambda: cluster.admin.member_count(cluster.names.group("slow")) == 1)
    finally:
        may_end.set()
    assert cluster.client.wait(run, timeout=60).status == "succeeded"
    assert cluster.client.output(run, "slow") == list(range(3000))
    assert (set(calls.values()), failed_attempts(cluster)) == ({1}, [])


HAZARDS = """
import ctypes
from fanfold import Retry, Workflow

flow = Workflow("hazards", input=list[int], owner="tests", respond_within="1h")

@flow.fanout(over="input", retry=Retry(attempts=1), timeout=5, tolerate=1)
def act(number: int) -> int:
    while number == 500:
        {}
    return number
"""


@pytest.mark.parametrize(
    ("hazard", "reason"), [pytest.param("ctypes.string_at(0)", "crash", marks=pytest.mark.slow), ("pass", "timeout")]
)
def test_one_item_in_1000_that_segfaults_or_spins_fails_alone(cluster, tmp_path, hazard, reason):
    (tmp_path / "hazards.py").write_text(HAZARDS.format(hazard))
    cluster.orchestrator()
    cluster.spawn("worker", "hazards.py")
    until(lambda: cluster.sql("SELECT name FROM ns.workflows"))
    assert cluster.client.run("hazards", list(range(1000)), timeout=120) == {"act": [*range(500), *range(501, 1000)]}
    assert [(letter.letter_class, letter.reason) for letter in cluster.client.letters()] == [("exhausted", reason)]


def test_a_huge_item_is_redriven_many_times_and_no_record_grows(cluster):
    flow, sizes = workflow(list[str], redrive=Redrive(limit=10)), []

    @flow.fanout(over="input", retry=ONCE)
    def choke(text: str) -> None:
        sizes.append(len(text))
        raise RuntimeError(text)

    client, dlq = cluster.serve(flow), cluster.names.dlq("flow.choke")
    run = client.trigger(flow, ["x" * NEARLY_TOO_LARGE])
    for _ in range(10):
        client.redrive([until(client.letters)[0].id])
    until(lambda: len(cluster.records(dlq)) == 11)
    assert (sizes, client.get(run).status) == ([NEARLY_TOO_LARGE] * 11, "blocked")
    for topic in (dlq, cluster.names.work("flow.choke"), cluster.names.results):
        lengths = [len(one.value()) + len(repr(one.headers())) for one in cluster.records(topic)]
        assert max(lengths) - min(lengths) < 200, "only the ids' digits differ"


def test_records_just_under_kafkas_limit_get_their_letters(cluster):
    flow, late = workflow(), workflow(list[str], "late")
    flow.task(name="one")(lambda: 1)

    @late.task()
    def count(input: list[str]) -> int:
        return len(input)

    client, names = cluster.serve(flow), cluster.names
    cluster.produce(names.work("flow"), b"\xff" * NEARLY_TOO_LARGE)
    cluster.produce(names.results, b"\xff" * NEARLY_TOO_LARGE)
    texts = [""] * (NEARLY_TOO_LARGE // 4)  # quoted once more, these would no longer fit
    cluster.produce(names.triggers, json.dumps({"workflow": "late", "run_id": "r", "input": texts}).encode())
    until(lambda: [len(cluster.records(names.dlq(each))) for each in ("flow", "orchestrator")] == [1, 2])

    def submit_again():
        [letter] = until(lambda: client.letters(letter_class="invalid"))
        client.resolve([letter.id], retry=True)

    for _ in range(3):
        submit_again()
    until(lambda: len(cluster.records(names.dlq("orchestrator"))) == 5)
    cluster.worker(late)
    submit_again()
    until(lambda: cluster.sql("SELECT 1 FROM ns.runs WHERE status = 'succeeded'"))
    assert client.output("r") == {"count": len(texts)}


# The orchestrator


def test_a_rerun_that_is_delivered_twice_starts_one_generation(cluster):
    flow, calls = workflow(), []
    flow.task(name="note")(lambda: calls.append(1))
    client = cluster.serve(flow)
    client.run(flow, [], run_id="r", timeout=60)
    record = client.backend.record(new_command(Rerun(run_id="r"), "tests", ""))
    for _ in range(2):
        cluster.producer.deliver([record], timeout=30)
        until(lambda: has_read(cluster, "orchestrator", cluster.names.inbox))
        assert client.wait("r", timeout=60).status == "succeeded"
    assert (client.get("r").generation, calls) == (2, [1, 1])


def results_left_waiting(cluster, runs):
    """Runs whose 10 results each are on their topic, with no orchestrator. Gives the handlers' calls."""
    flow, calls = workflow(), Counter()

    @flow.fanout(over="input")
    def each(number: int, ctx: Context) -> int:
        calls[ctx.run_id, "each"] += 1
        return number

    @flow.task()
    def total(each: Outputs[int], ctx: Context) -> int:
        calls[ctx.run_id, "total"] += 1
        return sum(each)

    orchestrator, work = cluster.orchestrator(), cluster.names.work("flow.each")
    cluster.worker(flow).stop()
    for run in runs:
        cluster.client.trigger(flow, list(range(10)), run_id=run)
    until(lambda: len(cluster.records(work)) == 10 * len(runs))
    orchestrator.stop()
    cluster.worker(flow)
    until(lambda: len(cluster.records(cluster.names.results)) == 10 * len(runs))
    return calls


def test_two_orchestrators_given_the_same_results_in_opposite_orders_advance_once(cluster):
    runs, topic = ["a", "b", "c"], cluster.names.results
    calls = results_left_waiting(cluster, runs)
    results = [(one.key(), one.value(), one.headers()) for one in cluster.records(topic)]
    group, places = cluster.names.group("orchestrator"), cluster.admin.places([topic])
    cluster.admin.move(group, cluster.admin.end_offsets(places))
    cluster.producer.deliver(
        [Record(topic, *one, side) for side in (0, 1) for one in (results[::-1] if side else results) * 100], timeout=30
    )
    cluster.orchestrator(), cluster.orchestrator()
    assert [cluster.client.wait(run, timeout=60).status for run in runs] == ["succeeded"] * 3
    until(lambda: has_read(cluster, "orchestrator", [topic]))
    assert calls == {(run, node): count for run in runs for node, count in (("each", 10), ("total", 1))}
    assert ([cluster.client.output(run) for run in runs], cluster.client.letters()) == ([{"total": 45}] * 3, [])


def test_steps_whose_results_were_deleted_are_dispatched_again(cluster):
    calls = results_left_waiting(cluster, ["r"])
    ends = cluster.admin.end_offsets(cluster.admin.places([cluster.names.results]))
    for deletion in cluster.admin.client.delete_records(
        [TopicPartition(*at, end) for at, end in ends.items()]
    ).values():
        deletion.result()
    cluster.orchestrator()
    assert cluster.client.wait("r", timeout=60).status == "succeeded"
    assert (cluster.client.output("r"), calls["r", "each"]) == ({"total": 45}, 20)


@pytest.mark.slow
def test_nothing_times_out_while_it_is_queued(cluster):
    flow = workflow()

    @flow.fanout(over="input", consumer=Consumer("narrow", slots=1), timeout=1, retry=ONCE)
    def brief(number: int) -> int:
        time.sleep(0.05)
        return number

    cluster.worker(flow).stop()
    cluster.orchestrator()
    run = cluster.client.trigger(flow, list(range(60)))
    until(lambda: cluster.sql("SELECT 1 FROM ns.running_steps WHERE queued_at < ns.now() - 1.5"))
    cluster.worker(flow)
    assert cluster.client.wait(run, timeout=60).status == "succeeded"
    assert (cluster.client.output(run, "brief"), failed_attempts(cluster)) == (list(range(60)), [])


# Effects and running again


@pytest.mark.slow
def test_discarding_one_letter_undoes_none_of_10000_effects(cluster):
    flow, writes = workflow(), []
    write = undoable(writes)

    @flow.fanout(over="input", effects=[write])
    async def save(number: int) -> None:
        if not number:
            raise Reject("zero")
        await write(number)

    client = cluster.serve(flow)
    run = client.trigger(flow, list(range(10_001)))
    assert client.wait(run, timeout=180).status == "blocked"
    client.discard(run_id=run)
    assert client.wait(run, timeout=60).status == "succeeded"
    assert sorted(writes) == list(range(1, 10_001))
    assert cluster.sql("SELECT state, count(*) FROM ns.effects GROUP BY 1") == [{"state": "made", "count": 10_000}]


def test_resetting_every_offset_across_retries_rejects_a_cancel_and_a_compensation_changes_nothing(cluster):
    server, flow, writes, replayed = cluster.enter_context(ModelServer()), workflow(), [], []
    write, llm = undoable(writes), AsyncOpenAI(base_url=server.url, api_key="any", http_client=http_client())

    @flow.fanout(over="input", effects=[write], tolerate=2, retry=Retry(attempts=2, backoff="10ms"))
    async def save(number: int, ctx: Context) -> None:
        if ctx.replay:
            replayed.append(number)
        await llm.chat.completions.create(model="m", messages=[{"role": "user", "content": str(number)}])
        await write(number)
        if number % 10 == 2:
            raise Reject("never")
        if number % 10 == 3 or (number % 10 == 4 and ctx.attempt == 1):
            raise ConnectionError("not now")

    flow.wait("review", after=save, edges={"good": END, "bad": "fail_it"})

    @flow.task(on_error="fail")
    def fail_it() -> None:
        raise Reject("as asked")

    orchestrator, worker, client = cluster.orchestrator(), cluster.worker(flow), cluster.client
    runs = {"good": "succeeded", "bad": "failed", "kept": "cancelled", "undone": "cancelled"}
    for tens, run in enumerate(runs):
        client.wait(client.trigger(flow, [10 * tens + n for n in range(1, 5)], run_id=run), until="waiting", timeout=60)
    client.signal("good", "review", "good"), client.signal("bad", "review", "bad")
    client.cancel("kept", undo=False), client.cancel("undone", undo=True)
    assert {run: client.wait(run, timeout=60).status for run in runs} == runs
    assert sorted(-value for value in writes if value < 0) == [11, 12, 13, 14, 31, 32, 33, 34]

    def state():
        tables = {"letters": "id, closed_at", "effects": "id, state, round", "runs": "id, status, generation"}
        rows = [cluster.sql(f"SELECT {columns} FROM ns.{table} ORDER BY id") for table, columns in tables.items()]
        return rows, list(writes), len(server.requests)

    before, names = state(), cluster.names
    worker.stop(), orchestrator.stop()
    groups = {"flow": [names.work("flow")], "flow.save": [names.work("flow.save")], "orchestrator": names.inbox}
    for consumer, topics in groups.items():
        cluster.admin.move(names.group(consumer), cluster.admin.first_offsets(cluster.admin.places(topics)))
    cluster.orchestrator()
    worker = cluster.worker(flow)
    until(lambda: {1, 4} <= set(replayed) and all(has_read(cluster, *each) for each in groups.items()))
    worker.stop()
    until(lambda: has_read(cluster, "orchestrator", names.inbox))
    assert state() == before


def family(writes, failing):
    child, parent, write = workflow(dict, "child"), workflow(dict, "parent"), undoable(writes)

    @child.task(effects=[write])
    async def save(input: dict) -> int:
        if input["id"] < 0:
            raise Reject("negative")
        await write(input["id"])
        return input["id"]

    @child.task()
    def wrap(save: int) -> int:
        return save

    @parent.task()
    def split(input: dict) -> list[dict]:
        return [{"id": number} for number in input["ids"]]

    parent.fanout("each", over=split, key="id", run=child)

    @parent.task(on_error="fail")
    def close(each: Outputs[dict]) -> dict:
        if failing:
            raise Reject("as asked")
        return {"outputs": list(each), "lost": [item.key for item in each.failed]}

    return parent


def test_a_child_of_a_compensated_run_is_run_again_through_its_parent(cluster):
    writes, failing = [], [True]
    client = cluster.serve(family(writes, failing))
    assert client.wait(client.trigger("parent", {"ids": [1]}, run_id="r"), timeout=60).status == "failed"
    with pytest.raises(Refused, match=r"client\.rerun\('r'\)$"):
        client.rerun("r/each/1")
    failing.clear()
    assert client.wait("r", generation=client.rerun("r"), timeout=60).status == "succeeded"
    assert client.wait("r/each/1", generation=client.rerun("r/each/1"), timeout=60).status == "succeeded"
    assert writes == [1, -1, 1]


def test_a_bulk_rerun_leaves_a_running_run_alone_and_its_dry_run_says_so(cluster):
    flow, begun, may_end = workflow(bool), threading.Event(), threading.Event()

    @flow.task()
    def hold(input: bool) -> None:
        if input:
            begun.set()
            may_end.wait(120)

    client = cluster.serve(flow)
    cluster.callback(may_end.set)
    client.run(flow, False, run_id="ended", timeout=60)
    client.trigger(flow, True, run_id="busy")
    assert begun.wait(60)
    with pytest.raises(Refused, match="Pause or cancel it first"):
        client.plan_rerun("busy")
    report = client.rerun_many(["busy", "ended"])
    assert (report.started, list(report.refused)) == ({"ended": 2}, ["busy"])
    may_end.set()
    assert (client.wait("busy", timeout=60).status, client.get("busy").generation) == ("succeeded", 1)


TAGGER = """
import os, time
from fanfold import Workflow

flow = Workflow("{workflow}", input=list[int])

@flow.fanout(over="input")
def tag(number: int) -> str:
    while not os.path.exists("go"):
        time.sleep(0.05)
    return "{tag}"
"""


@pytest.mark.slow
def test_commands_run_side_by_side_unless_they_give_one_workflow_different_code(cluster, tmp_path):
    for tag, name in {"a": "one", "b": "two", "c": "one"}.items():
        (tmp_path / f"{tag}.py").write_text(TAGGER.format(workflow=name, tag=tag))
    commands = [cluster.spawn("run", f"{tag}.py", "--input", "[1, 2]", stdout=subprocess.PIPE) for tag in "aba"]
    until(lambda: len(cluster.sql("SELECT id FROM ns.runs")) == 3, timeout=120)
    refused = cluster.cli("run", "c.py", "--input", "[1]")
    assert (refused.returncode, "with different code" in " ".join(refused.stderr.split())) == (1, True)
    (tmp_path / "go").touch()
    assert [json.loads(each.communicate(timeout=60)[0]) for each in commands] == [{"tag": [tag] * 2} for tag in "aba"]
    assert json.loads(cluster.cli("run", "c.py", "--input", "[1]").stdout) == {"tag": ["c"]}


def test_a_child_left_with_no_output_by_a_discard_is_a_discarded_item(cluster):
    client = cluster.serve(family([], failing=[]))
    assert client.wait(client.trigger("parent", {"ids": [1, -2]}, run_id="r"), timeout=60).status == "blocked"
    client.discard(run_id="r")
    assert client.wait("r", until="succeeded", timeout=60)
    assert client.output("r", "close") == {"outputs": [{"wrap": 1}], "lost": ["-2"]}


def test_a_childs_effects_that_were_undone_two_generations_back_are_made_again(cluster):
    writes, failing = [], [True]
    client = cluster.serve(family(writes, failing))
    assert client.wait(client.trigger("parent", {"ids": [1, 2]}, run_id="r"), timeout=60).status == "failed"
    failing.clear()
    for ids in ([1], [1, 2]):
        generation = client.rerun("r", start="each.wrap", set={"ids": ids})
        assert client.wait("r", generation=generation, timeout=60).status == "succeeded"
    assert (sorted(writes[:4]), writes[4:]) == ([-2, -1, 1, 2], [1, 2])
