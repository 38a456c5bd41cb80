"""Child runs, chains, fairness and concurrency."""

import asyncio
import threading
from collections import Counter
from collections.abc import Iterator

from harness import until

from fanfold import END, Consumer, Context, Outputs, Reject, Workflow


def new_flow(name, input):
    return Workflow(name, input=input, owner="team", respond_within="1h")


def family(calls, rejected=(), **options):
    child = new_flow("document", dict)

    @child.task()
    def read(input: dict) -> int:
        calls[input["id"]] += 1
        if input["id"] in rejected:
            raise Reject("unreadable")
        return input["id"]

    @child.decision(edges={"sure": "keep", "doubtful": "review"})
    def check(input: dict, read: int) -> str:
        return "doubtful" if input.get("doubtful") else "sure"

    child.wait("review", show=read, edges={"approve": "keep", "reject": END})

    @child.task()
    def keep(read: int, ctx: Context) -> list[int]:
        return [read, ctx.generation]

    parent = new_flow("batch", list[dict])
    parent.fanout("each", over="input", run=child, key="id", **options)

    @parent.task()
    def collect(each: Outputs[dict]) -> list:
        return [output["keep"] for output in each]

    return parent


def counters(cluster, run, node):
    sql = "SELECT * FROM ns.visits WHERE run_id = %s AND node = %s ORDER BY generation DESC"
    return Counter(next(iter(cluster.sql(sql, run, node)), {}))


def test_waiting_children_free_their_slots_and_one_is_rerun_alone(cluster):
    calls = Counter()
    client = cluster.serve(family(calls, concurrency=3))
    run = client.trigger("batch", [{"id": n, "doubtful": n < 5} for n in range(30)], run_id="b")
    until(lambda: counters(cluster, run, "each")["succeeded"] == 25)
    assert client.wait(run, until=("waiting",), timeout=30).reason == "5 child runs of 'each' are waiting."

    client.rerun(run, start="each.read", items=["20"])
    until(lambda: cluster.sql("SELECT id FROM ns.runs WHERE generation = 2 AND status = 'succeeded'"))
    for wait in client.waits():
        client.signal(wait.run_id, "review", "approve")
    assert client.wait(run, timeout=30).status == "succeeded"
    assert client.output(run) == {"collect": [[n, 2 if n == 20 else 1] for n in range(30)]}
    assert calls == {n: 2 if n == 20 else 1 for n in range(30)}

    client.rerun(run, start="each.keep")
    assert client.wait(run, timeout=30).status == "succeeded"
    assert client.output(run) == {"collect": [[n, 3 if n == 20 else 2] for n in range(30)]}
    assert sum(calls.values()) == 31


def test_a_blocked_or_cancelled_child_blocks_its_parent_and_its_letters_roll_up(cluster):
    rejected = {1}
    client = cluster.serve(family(Counter(), rejected))
    run = client.trigger("batch", [{"id": 0}, {"id": 1}, {"id": 2, "doubtful": True}], run_id="b")
    until(client.waits)
    client.cancel("b/each/2")
    until(lambda: counters(cluster, run, "each")["failed"] == 2)
    assert client.wait(run, timeout=30).status == "blocked"
    letters = {letter.run_id: letter.id for letter in client.letters(run_id=run)}
    assert letters.keys() == {"b", "b/each/1"}

    rejected.clear()
    client.resolve([letters["b/each/1"]], retry=True)
    client.discard([letters["b"]])
    assert client.wait(run, until=("succeeded",), timeout=30)
    assert client.output(run) == {"collect": [[0, 1], [1, 1]]}


def test_cancelling_a_parent_cancels_its_children(cluster):
    client = cluster.serve(family(Counter(), {0}))
    run = client.trigger("batch", [{"id": n, "doubtful": True} for n in range(5)])
    assert client.wait(run, timeout=30).status == "blocked"
    client.cancel(run)
    assert client.wait(run, until=("cancelled",), timeout=30)
    assert cluster.sql("SELECT status, count(*) FROM ns.runs GROUP BY 1") == [{"status": "cancelled", "count": 6}]
    assert client.letters() == []


def test_early_blocking_spans_the_tree(cluster):
    client = cluster.serve(family(Counter(), range(1000), concurrency=20))
    run = client.trigger("batch", [{"id": n} for n in range(1000)])
    assert "stopped early" in client.wait(run, timeout=60).reason
    assert counters(cluster, run, "each")["made"] <= 120


def test_a_chain_streams_and_keeps_input_order(cluster):
    flow, second_stage_ran = new_flow("chain", list[int]), threading.Event()

    @flow.fanout(over="input")
    def parts(number: int) -> Iterator[str]:
        # All but one wait, which they could not do if the second stage waited for them.
        assert number == 7 or second_stage_ran.wait(30)
        yield from (f"{number}.{part}" for part in range(number % 3))

    @flow.fanout(over=parts, batch=4)
    def shout(texts: list[str]) -> list[str]:
        second_stage_ran.set()
        return [f"{text}!" for text in texts]

    output = cluster.serve(flow).run(flow, list(range(200)))
    assert output == {"shout": [f"{number}.{part}!" for number in range(200) for part in range(number % 3)]}


class Gauge:
    def __init__(self):
        self.now, self.most = Counter(), Counter()

    async def hold(self, name, seconds=0.01):
        self.now[name] += 1
        self.most[name] = max(self.most[name], self.now[name])
        await asyncio.sleep(seconds)
        self.now[name] -= 1


def test_a_per_key_limit_holds_across_runs_and_orchestrators(cluster):
    flow, gauge = new_flow("tenants", list[dict]), Gauge()

    @flow.fanout(over="input", per_key=("tenant", 3))
    async def serve(job: dict) -> int:
        await gauge.hold(job["tenant"])
        return job["n"]

    cluster.orchestrator()
    client = cluster.serve(flow)
    runs = client.trigger_many(flow, [[{"tenant": "ab"[n % 2], "n": n} for n in range(20)]] * 4)
    assert [client.wait(run, timeout=60).status for run in runs] == ["succeeded"] * 4
    assert gauge.most == {"a": 3, "b": 3}


def test_concurrency_can_be_changed_on_a_live_run(cluster):
    flow, started, release = new_flow("tuned", list[int]), [], threading.Event()

    @flow.fanout(over="input", concurrency=2)
    def hold(number: int) -> None:
        started.append(number)
        release.wait(60)

    client = cluster.serve(flow)
    run = client.trigger(flow, list(range(20)))
    until(lambda: len(started) == 2)
    assert counters(cluster, run, "hold")["running"] == 2
    client.tune(run, concurrency={"hold": 7})
    until(lambda: len(started) == 7)
    assert counters(cluster, run, "hold")["running"] == 7
    release.set()
    assert client.wait(run, timeout=30).status == "succeeded"


def test_runs_take_turns_and_priority_goes_first(cluster):
    flow, order = new_flow("fair", list[str]), []

    @flow.fanout(over="input", consumer=Consumer("narrow", slots=2))
    async def note(name: str) -> None:
        order.append(name)
        await asyncio.sleep(0.02)

    client = cluster.serve(flow)
    client.pause_consumer("narrow")
    jobs = {"large": (120, 0), "small": (5, 0), "urgent": (20, 1)}
    runs = [client.trigger(flow, [name] * size, priority=priority) for name, (size, priority) in jobs.items()]
    until(lambda: len(cluster.sql("SELECT id FROM ns.runs")) == 3)
    client.resume_consumer("narrow")
    assert [client.wait(run, timeout=60).status for run in runs] == ["succeeded"] * 3
    last = {name: place for place, name in enumerate(order)}
    assert last["urgent"] < 64, "within the first window"
    assert last["small"] < 100 < last["large"]
