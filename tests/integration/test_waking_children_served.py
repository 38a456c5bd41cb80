"""Children that wake together, on real servers. The rules are tested in the unit tier."""

import asyncio
import itertools

import pytest
from harness import until

from fanfold import Retry, Workflow

OWNED = {"owner": "team", "respond_within": "1h"}
COUNT = 10


@pytest.mark.parametrize("limit", [{"concurrency": 2}, {"per_key": ("tenant", 2)}], ids=["concurrency", "per_key"])
def test_they_keep_to_the_limit_after_a_timer_and_after_a_redrive(cluster, limit):
    child, changes, fixed = Workflow("child", input=dict[str, int], **OWNED), [], []
    child.wait("nap", timeout="200ms")

    @child.task(after="nap", retry=Retry(attempts=1))
    async def call() -> None:
        changes.append(1)
        await asyncio.sleep(0.03)
        changes.append(-1)
        assert fixed

    flow = Workflow("parent", input=list[dict[str, int]], **OWNED)
    # The parent ends before the redrive, and only a fan-out that is open takes concurrency keys.
    flow.fanout("children", over="input", run=child, tolerate="100%" if "concurrency" in limit else 0, **limit)
    client = cluster.serve(flow)
    run_id = client.trigger(flow, [{"n": n, "tenant": 0} for n in range(COUNT)])
    until(lambda: len(client.letters()) == COUNT)
    assert client.wait(run_id, timeout=60).status == ("succeeded" if "concurrency" in limit else "blocked")
    fixed.append(True)
    client.redrive([letter.id for letter in client.letters()])
    until(lambda: not cluster.sql("SELECT id FROM ns.runs WHERE status <> 'succeeded'"))
    until(lambda: not cluster.sql("SELECT id FROM ns.visits WHERE calls <> 0 OR woken <> 0 OR queue IS NOT NULL"))
    assert len(changes) == 4 * COUNT
    assert max(itertools.accumulate(changes)) <= 2
