"""The client's operations and queries, end to end."""

import asyncio
import dataclasses
import io
import json
import threading

import pytest
from harness import until
from pydantic import BaseModel
from pydantic_core import to_json

from fanfold import (
    END,
    AsyncClient,
    Client,
    Context,
    NotFound,
    Outputs,
    Refused,
    Reject,
    Retry,
    RunFailed,
    Unavailable,
    Workflow,
)
from fanfold.client.completion import WaitTimeout

OWNED = {"owner": "ml", "respond_within": "1h"}


class Doc(BaseModel):
    id: str
    score: float = 0


class Job(BaseModel):
    docs: list[Doc]
    prompt: str = "v1"


class Verdict(BaseModel):
    next: str


def job(count, **fields):
    return {"docs": [{"id": f"d{number}", "score": number} for number in range(count)], **fields}


def grading(broken=(), calls=None):
    flow = Workflow("grading", input=Job, **OWNED)

    @flow.task()
    def split(input: Job) -> list[Doc]:
        return input.docs

    @flow.fanout(over=split, key="id", retry=Retry(attempts=1))
    def grade(doc: Doc, input: Job) -> dict:
        if calls is not None:
            calls.append(doc.id)
        if doc.id in broken:
            raise ValueError(f"cannot grade {doc.score}")
        if doc.score < 0:
            raise Reject("negative")
        return {"score": doc.score, "prompt": input.prompt if doc.score < 2 else "any"}

    @flow.task()
    def total(grade: Outputs[dict]) -> float:
        return sum(each["score"] for each in grade)

    return flow


def test_a_trigger_is_checked_before_it_is_sent(cluster):
    flow = grading()
    client = cluster.serve(flow)

    @dataclasses.dataclass
    class Plain:
        docs: list

    assert client.run(flow, Job(docs=[Doc(id="a", score=2)]), run_id="one") == {"total": 2}
    assert client.run("grading", Plain([{"id": "a", "score": 3}])) == {"total": 3}
    assert client.trigger("grading", {"prompt": "v1", "docs": [{"score": 2.0, "id": "a"}]}, run_id="one") == "one"
    with pytest.raises(NotFound, match="Did you mean 'grading'"):
        client.trigger("gradin", job(1))
    with pytest.raises(Refused, match=r"docs\.0\.id"):
        client.trigger_many("grading", [job(1), {"docs": [{"id": 1}]}])
    with pytest.raises(Refused, match="as a list"):
        client.trigger_many("grading", [job(1), job(2)], run_ids="xy")
    with pytest.raises(Refused, match="different input"):
        client.trigger("grading", job(2), run_id="one")
    for nan in (Job(docs=[Doc(id="a", score=float("nan"))]), {"docs": [{"id": "a", "score": float("inf")}]}):
        with pytest.raises(Refused, match="NaN"):
            client.trigger("grading", nan)
    cluster.sql("INSERT INTO ns.tombstones (run_id) VALUES ('gone')")
    with pytest.raises(Refused, match="deleted"):
        client.trigger("grading", job(1), run_id="gone")
    assert client.run_counts() == {"succeeded": 2}
    assert client.letters(closed=None) == []


def test_without_services_the_client_says_what_is_missing(cluster):
    with Client(cluster.settings, patience=1) as first, Client(cluster.settings) as second:
        first.trigger(grading(), job(1), run_id="contested")
        second.trigger("grading", job(2), run_id="contested")
        with pytest.raises(Unavailable, match="trigger is still queued"):
            first.wait("contested", timeout=0.1)
        with pytest.raises(Unavailable, match="control_consumer is still queued"):
            first.pause_consumer("grading.grade")
        with pytest.raises(NotFound, match="no run 'other'"):
            first.wait("other")

        cluster.orchestrator()
        with pytest.raises(Refused, match="input"):
            second.wait("contested")
        with pytest.raises(WaitTimeout, match="no live worker"):
            first.wait("contested", timeout=0.1)
        cluster.worker(grading())
        until(lambda: "fanfold resume --consumer=grading.grade" in first.get("contested").next_commands)
        second.resume_consumer("grading.grade")
        assert first.wait("contested", timeout=60).status == "succeeded"


def test_lists_are_filtered_and_paged(cluster):
    client = cluster.serve(grading(broken={"d1"}))
    good = client.trigger_many("grading", [job(1)] * 5, labels={"team": "a"})
    bad = client.trigger("grading", job(4), labels={"team": "b"})
    for run_id in (*good, bad):
        client.wait(run_id)

    first = client.runs(limit=4)
    assert sorted(run.id for run in first + client.runs(after=first[-1].id)) == sorted([*good, bad])
    assert [run.id for run in client.runs(status="blocked", since="1h")] == [bad]
    assert client.run_counts(labels={"team": "a"}) == {"succeeded": 5}
    assert client.runs(workflow="other") == client.runs(since="2999-01-01") == []
    with pytest.raises(Refused, match="not a status"):
        client.runs(status="done")

    assert [each.key for each in client.items(bad, "grade", after=1, limit=1)] == ["d2"]
    assert [each.key for each in client.items(bad, "grade", state="failed")] == ["d1"]
    item = client.item(bad, "grade", "d1")
    assert item == client.item(bad, "grade", 1)
    assert (item.input, [each.outcome for each in item.attempts]) == ({"id": "d1", "score": 1}, ["error"])
    assert client.output(bad, "split")[3]["id"] == "d3"
    with pytest.raises(NotFound, match="it is blocked"):
        client.output(bad)
    assert json.loads(to_json(client.get(bad)))["nodes"][1]["failed"] == 1

    stats = client.stats(since="1h")
    grade = next(node for node in stats.nodes if node.node == "grade")
    assert (grade.succeeded, grade.failed, grade.success_rate) == (8, 1, 8 / 9)
    assert grade.work_p95 > 0
    assert stats.nodes == client.stats().nodes
    assert [(c.workers, c.backlog, c.dlq_open) for c in stats.consumers if c.name == "grading.grade"] == [(1, 0, 1)]


def test_triage_reports_what_was_done_and_what_was_refused(cluster):
    broken = {"d1", "d2"}
    client = cluster.serve(grading(broken))
    work = job(5)
    work["docs"][4]["score"] = -1
    calls = r"(?s)2 exhausted dead letters at grade: ValueError.*client\.redrive\(run_id='my run'\)"
    with pytest.raises(RunFailed, match=calls) as raised:
        client.run("grading", work, run_id="my run")
    blocked = raised.value.run
    assert "fanfold dlq redrive --run='my run'" in blocked.next_commands
    assert [cause.code for cause in blocked.causes] == ["items_failed", "letters_open", "letters_open"]

    assert [(group.count, group.letter_class) for group in client.letter_groups()] == [(2, "exhausted"), (1, "invalid")]
    assert [(q.open, q.owner, q.breached) for q in client.dlq_status()] == [(2, "ml", False), (1, "ml", False)]
    (invalid,) = client.letters(error="NEGATIVE")
    assert client.letter(invalid.id).input == {"id": "d4", "score": -1}
    with pytest.raises(Refused, match=r"client\.resolve\(\d+, retry=True\)"):
        client.redrive(invalid.id)
    with pytest.raises(Refused, match="Say which"):
        client.discard()
    assert client.discard([]).done == []

    broken.clear()
    preview = client.redrive(run_id="my run", dry_run=True)
    assert len(client.letters()) == 3
    report = client.redrive(run_id="my run", by="ada", why="fixed")
    assert (sorted(report.done), list(report.refused)) == (preview.done, [invalid.id])
    assert report.causes[invalid.id].code == "not_exhausted"
    assert {(letter.closed_by, letter.why) for letter in client.letters(closed=True)} == {("ada", "fixed")}
    client.resolve(invalid.id, input={"id": "d4", "score": 10})
    assert client.wait("my run").status == "succeeded"
    assert client.output("my run") == {"total": 16}


def test_a_rerun_is_planned_and_compared(cluster):
    client = cluster.serve(grading())
    client.run("grading", job(4), run_id="r")
    with pytest.raises(Refused, match="nothing to compare"):
        client.diff("r")
    with pytest.raises(Refused, match="Did you mean 'prompt'"):
        client.rerun("r", set={"promt": "v2"})

    plan = client.plan_rerun("r", start="grade", items=["d1"])
    assert ([(node.node, node.items) for node in plan.nodes], plan.reused) == ([("grade", 1), ("total", 1)], ["split"])
    shadow = client.rerun("r", start="grade", set={"prompt": "v2", "docs.0.id": "new"}, shadow=True)
    assert client.wait("r", generation=shadow).status == "succeeded"
    assert client.get("r").generation == 1

    diff = client.diff("r")
    grade = diff.nodes["grade"]
    assert (diff.a, diff.b, grade.changed, grade.same, grade.added, grade.removed) == (1, shadow, 1, 2, 1, 1)
    (changed,) = [change for change in diff.changes if (change.node, change.kind) == ("grade", "changed")]
    assert (changed.key, [(f.path, f.before, f.after) for f in changed.fields]) == ("d1", [("prompt", "v1", "v2")])
    assert [field.path for field in diff.input] == ["docs.0.id", "prompt"]
    exported = io.BytesIO()
    assert client.export_diff("r", exported, node="grade") == 3
    assert {json.loads(line)["key"] for line in exported.getvalue().splitlines()} == {"d0", "d1", "new"}

    client.wait("r", generation=client.rerun("r", start="total"))
    diff = client.diff("r")
    assert (diff.same, diff.changes) == (6, [])


def test_a_diff_compares_content_not_spelling_or_storage(cluster):
    flow, second = Workflow("values", input=list[str], **OWNED), []

    @flow.fanout(over="input")
    def make(kind: str) -> dict:
        return {
            "order": {"b": 2, "a": 1} if second else {"a": 1, "b": 2},
            "large": {"text": "x" * 300_000},
            "larger": {"text": "x" * 300_000, "again": bool(second)},
            "nul": {"text": "\0", "again": 1 if second else True},
        }[kind]

    client = cluster.serve(flow)
    client.run(flow, ["order", "large", "larger", "nul"], run_id="r")
    second.append(True)
    client.wait("r", generation=client.rerun("r"))
    diff = client.diff("r")
    assert (diff.same, diff.changed) == (2, 2)
    assert [[field.path for field in change.fields] for change in diff.changes] == [["again"], ["again"]]
    assert [each.large for each in client.items("r", "make")] == [False, True, True, False]


def test_children_roll_up_and_a_wait_after_triage_is_never_stale(cluster):
    child, parent = Workflow("child", input=Doc, **OWNED), Workflow("parent", input=list[Doc], **OWNED)
    state = {"broken": True, "factor": 1}

    @child.task(retry=Retry(attempts=1))
    def scale(input: Doc, ctx: Context) -> float:
        if state["broken"] and input.id == "d1":
            raise ValueError("not yet")
        ctx.usage(model="nobody-prices-this", input_tokens=10, output_tokens=5)
        return input.score * state["factor"]

    parent.fanout("each", over="input", run=child, key="id")
    client = cluster.serve(parent)
    view = client.wait(client.trigger(parent, job(3)["docs"], run_id="p"))
    assert (view.status, view.open_letters) == ("blocked", 1)
    assert [run.id for run in client.runs()] == ["p"]
    assert len(client.runs(parent="p")) == 3

    state["broken"] = False
    client.redrive(run_id="p")
    view = client.wait("p")
    assert (view.status, view.usage.tokens, view.usage.cost) == ("succeeded", 45, None)
    assert client.get(client.items("p", "each")[0].child).usage.tokens == 15
    assert client.plan_rerun("p").usage.tokens == 45

    state["factor"] = 2
    client.wait("p", generation=client.rerun("p"))
    inner = client.diff("p").nodes["each.scale"]
    assert (inner.changed, inner.same, inner.usage_b.tokens) == (2, 1, 45)
    assert client.plan_rerun("p", start="each", items=["d1"]).usage.tokens == 15


def test_a_replay_reads_records_again_while_the_worker_stays_up(cluster):
    calls = []
    client = cluster.serve(grading(calls=calls))
    client.run("grading", job(6), run_id="r")
    until(lambda: client.replay("grading.grade", "earliest", dry_run=True).records == 6)
    assert client.replay("grading.grade", "2999-01-01", dry_run=True).records == 0
    assert client.replay("grading.grade", 10**6).records == 0
    assert len(calls) == 6

    assert client.replay("grading.grade", "1h").records == 6
    until(lambda: len(calls) == 12)
    assert client.run("grading", job(3)) == {"total": 3}
    assert client.letters() == []


@pytest.mark.slow
def test_a_thousand_async_waits_share_a_few_threads(cluster):
    flow = Workflow("approval", **OWNED)
    flow.wait("review", payload=Verdict, edges={"yes": END, "no": END})
    cluster.serve(flow)

    async def main():
        async with AsyncClient(cluster.settings) as client:
            run_id = await client.trigger(flow)
            view = await client.wait(run_id, until="waiting")
            assert view.next_commands == [f"fanfold signal {run_id} review yes --generation=1"]
            waits = [asyncio.create_task(client.wait(run_id)) for _ in range(1000)]
            while len(client.backend.waiting) < 1000:
                await asyncio.sleep(0.01)
            assert sum(thread.name.startswith("fanfold-client") for thread in threading.enumerate()) <= 8
            waits.pop().cancel()
            assert [wait.labels for wait in await client.waits()] == [["yes", "no"]]
            await client.signal(run_id, "review", Verdict(next="yes"))
            assert {view.status for view in await asyncio.gather(*waits)} == {"succeeded"}
            assert not client.backend.waiting

    asyncio.run(main())
