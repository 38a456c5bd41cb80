"""A run's progress, from both clients and as server-sent events."""

import asyncio
import json
import threading

import httpx2
import pytest

from fanfold import AsyncClient, WaitTimeout, Workflow
from fanfold.console.server import serving
from fanfold.http_api.access import Access


@pytest.mark.slow
def test_each_interface_sees_progress_and_then_the_end(cluster):
    flow, turns = Workflow("watched", input=list[int], owner="ml", respond_within="1h"), threading.Semaphore(0)

    @flow.fanout(over="input", concurrency=1)
    def each(number: int) -> int:
        assert turns.acquire(timeout=60)
        return number

    client, seen = cluster.serve(flow), []

    def note(status, nodes):
        """An item ends only when the one before it has been seen to."""
        if nodes and (now := (status, nodes[0])) not in seen:
            seen.append(now)
            turns.release(1) if status == "running" and nodes[0] < 2 else None

    def check():
        assert [each for each in seen if each != ("running", 2)] == [("running", 0), ("running", 1), ("succeeded", 2)]
        seen.clear()

    client.trigger(flow, [1, 2], run_id="sync")
    with pytest.raises(WaitTimeout):
        list(client.watch("sync", timeout=0.3))
    for view in client.watch("sync"):
        note(view.status, [node.succeeded for node in view.nodes])
    check()
    assert list(client.watch("sync")) == [view]

    async def watch():
        async with AsyncClient(cluster.settings) as other:
            async for view in other.watch(await other.trigger(flow, [1, 2])):
                note(view.status, [node.succeeded for node in view.nodes])

    asyncio.run(watch())
    check()

    with serving(cluster.settings, Access(), "127.0.0.1", 0) as url:
        assert httpx2.get(f"{url}/api/run/watch", params={"run_id": "sync", "generation": 9}).status_code == 404
        assert httpx2.get(f"{url}/api/run/watch", params={"run_id": "sync", "until": "soon"}).status_code == 422
        asked = {"run_id": client.trigger(flow, [1, 2])}
        with httpx2.stream("GET", f"{url}/api/run/watch", params=asked, timeout=60) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            for field, _, value in (line.partition(": ") for line in response.iter_lines()):
                if field == "event":
                    event = value
                elif field == "data" and event == "run":
                    run = json.loads(value)
                    note(run["status"], [node["succeeded"] for node in run["nodes"]])
        check()
        assert event == "end"
