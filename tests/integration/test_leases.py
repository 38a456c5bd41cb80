"""Leased items, and steps that share a record, behave as those that have a row and a record of their own."""

import asyncio
import threading

from harness import until

from fanfold import Context, Outputs, Reject, Retry, Workflow, effect
from fanfold_schemas.envelopes import WORK

OWNED = {"owner": "team", "respond_within": "1h"}


def gated(**options):
    """Its items wait at `gate`, but for the first 100, which show that they are quick."""
    flow, gate, seen = Workflow("gated", input=list[int], **OWNED), threading.Event(), []

    @effect(keep="It is only a note.")
    async def note(number: int) -> None:
        seen.append(number)

    @flow.fanout(over="input", effects=[note], **options)
    async def each(number: int) -> int:
        while number >= 100 and not gate.is_set():
            await asyncio.sleep(0.01)
        await note(number)
        return number

    return flow, gate, seen


def leased(cluster):
    return until(lambda: [row["index"] for row in cluster.sql("SELECT index FROM ns.leased_items ORDER BY 1")])


def test_packed_steps_keep_their_own_ids_timeouts_retries_and_letters(cluster):
    flow, traces = Workflow("quick", input=list[int], **OWNED), {}

    @flow.fanout(over="input", timeout="1s", retry=Retry(attempts=2, backoff="1ms"), tolerate=1)
    async def each(number: int, ctx: Context) -> str:
        traces[ctx.step_id] = ctx.traceparent
        if number == 2500:
            raise Reject("not this one")
        if ctx.attempt == 1 and number in (2501, 2502):
            await asyncio.sleep(60) if number == 2501 else 1 / 0
        return ctx.step_id

    @flow.task()
    def attempts(each: Outputs[str]) -> list[int]:
        return [int(step.rpartition(".")[2]) for step in each]

    client = cluster.serve(flow)
    assert client.run(flow, list(range(3000)), run_id="r")["attempts"] == [1] * 2500 + [2, 2] + [1] * 497
    records = [WORK.decode(record.value()) for record in cluster.records(cluster.names.work("quick.each"))]
    [shared] = [work for work in records if any(step["step_id"].endswith(".2500.1") for step in work["steps"])]
    assert len(shared["steps"]) > 1 and len(records) < 1000
    assert len(cluster.records(cluster.names.results)) < 2000
    assert len(set(traces.values())) == len(traces) == 3002
    [letter] = client.letters(run_id="r")
    assert (letter.traceparent, letter.step_id.split(".")[1]) == (traces[letter.step_id], "2500")
    assert [attempt.outcome for attempt in client.item("r", "each", 2501).attempts] == ["timeout", "succeeded"]
    assert client.item("r", "each", 2503).seconds < 1
    until(lambda: not cluster.sql("SELECT 1 FROM ns.claims UNION ALL SELECT 1 FROM ns.leases"))


def test_a_leased_item_is_shown_makes_its_effect_and_outlives_its_orchestrator(cluster):
    flow, gate, seen = gated()
    first = cluster.orchestrator()
    cluster.worker(flow)
    client = cluster.client
    client.trigger(flow, list(range(300)), run_id="r")
    until(lambda: len(seen) == 100 and client.get("r").node("each").running == 200)
    index = leased(cluster)[-1]
    assert [item.input for item in client.items("r", "each", state="running")] == list(range(100, 300))
    item = client.item("r", "each", index)
    assert (item.state, item.attempt, client.item("r", "each", item.key).input) == ("running", 1, index)
    first.stop()
    gate.set()
    cluster.orchestrator()
    assert client.wait("r").status == "succeeded"
    assert client.output("r", "each") == sorted(seen) == list(range(300))
    assert cluster.sql("SELECT max(attempt), (SELECT count(*) FROM ns.leases) FROM ns.items") == [
        {"max": 1, "count": 0}
    ]


def test_cancelling_gives_each_leased_item_its_row_and_stops_its_call(cluster):
    flow, _, seen = gated()
    client = cluster.serve(flow)
    client.trigger(flow, list(range(100, 300)), run_id="r")
    leased(cluster)
    client.cancel("r")
    made = client.wait("r").node("each").made
    assert [item.state for item in client.items("r", "each")] == ["cancelled"] * made
    until(lambda: not cluster.sql("SELECT 1 FROM ns.claims UNION ALL SELECT 1 FROM ns.leases"))
    assert seen == []


def test_a_leased_item_meets_its_deadline(cluster):
    flow, gate, _ = gated(deadline="1s", retry=Retry(attempts=1))
    client = cluster.serve(flow)
    client.trigger(flow, list(range(100, 140)), run_id="r")
    leased(cluster)
    assert client.wait("r").node("each").failed == 40
    assert {letter.reason for letter in client.letters(run_id="r")} == {"deadline"}
    gate.set()
