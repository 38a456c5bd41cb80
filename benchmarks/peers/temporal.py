"""Temporal baseline. Usage: python -m benchmarks.peers.temporal WORKLOAD [N]

TEMPORAL_ADDRESS  host:port of the frontend (required)
MODE              activity: one activity per item or step (default)
                  local:    local activities, run inside the workflow's own worker
PAGE              items per child workflow (default 100)
POLLERS           workflow and activity pollers (default 16 each)
"""

import asyncio
import os
import sys
import uuid
from datetime import timedelta
from functools import partial

import uvloop
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from benchmarks.peers import model
from benchmarks.peers.common import LIMIT, arguments, expect, make_item
from benchmarks.peers.driver import drive

MODE = os.environ.get("MODE", "activity")
PAGE = int(os.environ.get("PAGE", "100"))
POLLERS = int(os.environ.get("POLLERS", "16"))
TASK_TIMEOUT = timedelta(seconds=60)
QUEUE = f"baseline-{uuid.uuid4()}"


@activity.defn
async def split(start: int, stop: int) -> list:
    return [make_item(i) for i in range(start, stop)]


@activity.defn
async def handle(item: dict, delay: float) -> dict:
    if delay:
        await asyncio.sleep(delay)
    return {"id": item["id"], "value": item["value"]}


@activity.defn
async def ask(item: dict) -> dict:
    return await model.ask_async(item)


@activity.defn
async def append(result: dict) -> dict:
    return model.append(result)


@activity.defn
async def join(results: list) -> int:
    return sum(r["value"] for r in results)


@activity.defn
async def bump(item: dict) -> dict:
    return {"id": item["id"], "value": item["value"] + 1}


def call(fn, *args):
    execute = workflow.execute_local_activity if MODE == "local" else workflow.execute_activity
    return execute(fn, args=args, start_to_close_timeout=timedelta(minutes=5))


async def model_steps(item):
    return await call(append, await call(ask, item))


@workflow.defn
class Page:
    """Splits and handles one range: a workflow allows 2,000 pending activities and 2 MB a payload."""

    @workflow.run
    async def run(self, start: int, stop: int, delay: float, with_model: bool) -> list:
        items = await call(split, start, stop)
        return await asyncio.gather(*(model_steps(item) if with_model else call(handle, item, delay) for item in items))


@workflow.defn
class Fanout:
    @workflow.run
    async def run(self, n: int, delay: float, with_model: bool) -> int:
        window = asyncio.Semaphore(max(1, LIMIT // PAGE))

        async def page(start):
            async with window:
                return await workflow.execute_child_workflow(
                    Page.run, args=[start, min(start + PAGE, n), delay, with_model], task_timeout=TASK_TIMEOUT
                )

        pages = await asyncio.gather(*map(page, range(0, n, PAGE)))
        return await call(join, [r for results in pages for r in results])


@workflow.defn
class ThreeSteps:
    @workflow.run
    async def run(self, item: dict) -> dict:
        for _ in range(3):
            item = await call(bump, item)
        return item


def execute(client, fn, *args):
    return client.execute_workflow(
        fn,
        args=args,
        id=str(uuid.uuid4()),
        task_queue=QUEUE,
        request_eager_start=True,
        task_timeout=TASK_TIMEOUT,
        execution_timeout=timedelta(minutes=5),
    )


async def one_run(client, i):
    result = await execute(client, ThreeSteps.run, make_item(i))
    expect(result["value"], i + 3)


async def main(workload, n, repeats):
    runtime = Runtime(telemetry=TelemetryConfig(logging=None), worker_heartbeat_interval=None)
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"], runtime=runtime)
    async with Worker(
        client,
        task_queue=QUEUE,
        workflows=[Fanout, Page, ThreeSteps],
        activities=[split, handle, ask, append, join, bump],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_cached_workflows=2 * LIMIT,
        max_concurrent_workflow_tasks=LIMIT,
        max_concurrent_activities=LIMIT,
        max_concurrent_local_activities=LIMIT,
        max_eager_activity_reservations_per_workflow_task=PAGE,
        workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(POLLERS),
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(POLLERS),
    ):
        await drive(
            "temporalio",
            workload,
            n,
            repeats,
            fanout=partial(execute, client, Fanout.run),
            at_once=lambda n: asyncio.gather(*(one_run(client, i) for i in range(n))),
            one_run=partial(one_run, client),
        )
        await model.close()


if __name__ == "__main__":
    if MODE not in ("activity", "local"):
        sys.exit(__doc__)
    uvloop.run(main(*arguments(__doc__)))
