"""Every row of the result table and every class of dead letter, with the test playing a consumer by hand."""

import json
import time

import pytest
from harness import until

from fanfold import END, Consumer, Outputs, Retry, Workflow
from fanfold_schemas.envelopes import LETTER, RESULT, WORK
from fanfold_schemas.ids import read_ids

outside = Consumer("outside", external=True)
flow = Workflow("by_hand", input=list[int], owner="team", respond_within="1h")


@flow.fanout(over="input", consumer=outside, retry=Retry(attempts=2, backoff=0), tolerate=1)
def double(number: int) -> int: ...


@flow.decision(edges={"done": END}, consumer=outside)
def judge(double: Outputs[int]) -> str: ...


hurried = Workflow("hurried", input=int, owner="team", respond_within="1h")


@hurried.task(consumer=outside, deadline="1s", retry=Retry(attempts=100, backoff=0))
def slow(input: int) -> int: ...


class ScriptedConsumer:
    """Reads the external consumer's work, and answers as it is told."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.client = cluster.serve(flow, hurried)

    def work(self, node, count):
        def found():
            records = self.cluster.records(self.cluster.names.work("outside"))
            mine = [record for record in records if WORK.decode(record.value())["node"] == node]
            return len(mine) >= count and sorted(mine, key=lambda one: read_ids(one.headers()).step_id)

        return until(found)

    def answer(self, work, output=None, kind="succeeded", headers=None, step_id=None):
        ids = read_ids(work.headers())
        outcome = {"step_id": step_id or ids.step_id, "kind": kind, "output": json.dumps(output).encode(), "error": "E"}
        result = {"worker": "hand", "started_at": time.time(), "seconds": 0, "replay": False, "outcomes": [outcome]}
        headers = ids.headers() if headers is None else headers
        self.cluster.produce(self.cluster.names.results, RESULT.encode(result), headers, ids.run_id)

    def letters(self, consumer, count):
        """The class and reason of a consumer's letters, on which its topic and Postgres must agree."""
        topic = self.cluster.names.dlq(consumer)
        until(lambda: len(self.cluster.records(topic)) >= count)
        records = self.cluster.records(topic)
        assert all(all(read_ids(record.headers())) for record in records)
        published = sorted((one["class"], one["reason"]) for one in (LETTER.decode(r.value()) for r in records))
        rows = self.cluster.sql("SELECT class, reason FROM ns.letters WHERE consumer = %s", consumer)
        assert published == sorted((row["class"], row["reason"]) for row in rows)
        return published

    def repeats(self):
        return self.cluster.sql("SELECT sum(repeats) AS n FROM ns.node_stats WHERE minute = 0")[0]["n"]


@pytest.fixture
def scripted(cluster):
    return ScriptedConsumer(cluster)


def test_an_output_of_the_wrong_type_and_an_unknown_edge_are_invalid_in_their_consumers_dlq(scripted):
    run = scripted.client.trigger(flow, [1, 2, 3])
    for work, output in zip(scripted.work("double", 3), [2, "four", 6], strict=True):
        scripted.answer(work, output)
    scripted.answer(scripted.work("judge", 1)[0], "elsewhere")

    view = scripted.client.wait(run, timeout=30)
    assert view.status == "blocked"
    assert "Unknown edge 'elsewhere'" in view.reason
    assert scripted.letters("outside", 2) == [("invalid", "schema"), ("invalid", "unknown_edge")]
    assert scripted.client.output(run, "double") == [2, 6]
    assert len(scripted.work("judge", 1)) == 1, "no retry, and no guess"


def test_garbage_missing_ids_and_orphans_go_to_the_orchestrators_dlq_and_the_run_finishes(scripted, cluster):
    run = scripted.client.trigger(flow, [1])
    [work] = scripted.work("double", 1)
    for topic in cluster.names.inbox:
        cluster.produce(topic, b"\xff garbage \0")
    scripted.answer(work, 99, headers=[("run_id", run)])
    scripted.answer(work, 99, step_id="1.2.3")
    scripted.answer(work, 99, headers=[("run_id", "nobody"), ("step_id", read_ids(work.headers()).step_id)])
    scripted.answer(work, 2)
    scripted.answer(scripted.work("judge", 1)[0], "done")

    assert scripted.client.wait(run, timeout=30).status == "succeeded"
    assert scripted.client.output(run, "double") == [2]
    assert scripted.letters("orchestrator", 7) == [
        ("invalid", "missing_ids"),
        *[("invalid", "orphan")] * 2,
        *[("poison", "undecodable")] * 4,
    ]


def test_a_repeat_is_counted_and_an_old_attempts_failure_changes_nothing(scripted, cluster):
    run = scripted.client.trigger(flow, [1])
    [first] = scripted.work("double", 1)
    scripted.answer(first, kind="error")
    second = scripted.work("double", 2)[1]
    scripted.answer(second, 2)
    scripted.work("judge", 1)
    before = cluster.sql("SELECT * FROM ns.items ORDER BY visit")

    scripted.answer(first, kind="error")
    scripted.answer(second, 2)
    scripted.answer(second, 3)
    until(lambda: scripted.repeats() == 3)
    assert cluster.sql("SELECT * FROM ns.items ORDER BY visit") == before
    assert cluster.sql("SELECT output FROM ns.repeats") == [{"output": b"3"}]
    assert scripted.client.letters(run_id=run) == []


def test_an_item_that_always_fails_is_exhausted(scripted):
    scripted.client.trigger(flow, [1])
    scripted.answer(scripted.work("double", 1)[0], kind="error")
    scripted.answer(scripted.work("double", 2)[1], kind="error")
    assert scripted.letters("outside", 1) == [("exhausted", "error")]


def test_a_result_after_its_deadline_is_stale_and_takes_no_effect(scripted, cluster):
    run = scripted.client.trigger(hurried, 1)
    late = scripted.work("slow", 2)[0]
    scripted.answer(late, 99)
    assert scripted.letters("orchestrator", 1) == [("invalid", "stale")]
    assert scripted.client.get(run).status == "running"

    scripted.answer(late, 99)
    until(scripted.repeats)
    assert [letter.reason for letter in scripted.client.letters(run_id=run)] == ["stale"]


def test_a_result_after_a_cancel_is_born_closed(scripted):
    run = scripted.client.trigger(flow, [1])
    [work] = scripted.work("double", 1)
    scripted.client.cancel(run)
    scripted.answer(work, 2)
    assert scripted.letters("orchestrator", 1) == [("invalid", "stale")]
    assert scripted.client.letters(run_id=run) == []
    assert scripted.client.get(run).status == "cancelled"


def test_a_plain_trigger_starts_one_run_and_a_refused_one_can_be_sent_again(scripted, cluster):
    def trigger(**fields):
        cluster.produce(cluster.names.triggers, json.dumps(fields).encode(), key="k")

    trigger(workflow="by_hand", run_id="one", input=[1])
    trigger(input=[1], run_id="one", workflow="by_hand")
    trigger(workflow="by_hand", run_id="one", input=[2])
    trigger(workflow="by_hand", input="not a list")
    trigger(workflow="later", run_id="two")
    assert scripted.letters("orchestrator", 3) == [("invalid", "refused")] * 3
    assert cluster.sql("SELECT id FROM ns.runs") == [{"id": "one"}]
    assert len(scripted.work("double", 1)) == 1

    later = Workflow("later", owner="team", respond_within="1h")
    later.task(name="greet")(lambda: "hello")
    cluster.worker(later)
    scripted.client.resolve([letter.id for letter in scripted.client.letters(run_id="two")], retry=True)
    until(lambda: cluster.sql("SELECT id FROM ns.runs WHERE id = 'two' AND status = 'succeeded'"))
