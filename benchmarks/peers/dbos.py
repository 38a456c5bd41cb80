"""DBOS baseline. Usage: python -m benchmarks.peers.dbos WORKLOAD [N]

POSTGRES_URL  system database (required)
MODE          direct: concurrent steps in one workflow, runs started in-process (default)
              queue:  one queued workflow per item or run
POLL          queue and result polling interval in seconds (default 0.01)
THREADS       executor threads (default 8)
"""

import asyncio
import os
import sys

import uvloop
from dbos import DBOS

from benchmarks.peers import model
from benchmarks.peers.common import LIMIT, arguments, expect, make_item
from benchmarks.peers.driver import drive

MODE = os.environ.get("MODE", "direct")
THREADS = int(os.environ.get("THREADS", "8"))
POLL = float(os.environ.get("POLL", "0.01"))
slots = asyncio.Semaphore(LIMIT)


async def handle(item, delay):
    if delay:
        await asyncio.sleep(delay)
    return {"id": item["id"], "value": item["value"]}


@DBOS.step()
async def split(n):
    return [make_item(i) for i in range(n)]


async def item_step(reservation, item, delay):
    # Step ids are reserved up front, so the order of starts need not be deterministic.
    async with slots:
        return await reservation.run_async({"name": "item_step"}, handle, item, delay)


@DBOS.workflow()
async def item_workflow(item, delay):
    return await handle(item, delay)


async def append(result):
    return model.append(result)


async def model_steps(asking, appending, item):
    async with slots:
        result = await asking.run_async({"name": "ask"}, model.ask_async, item)
        return await appending.run_async({"name": "append"}, append, result)


@DBOS.workflow()
async def model_workflow(item):
    return await model_steps(DBOS.reserve_step(), DBOS.reserve_step(), item)


@DBOS.step()
async def join(results):
    return sum(r["value"] for r in results)


@DBOS.workflow()
async def fanout(n, delay, with_model):
    items = await split(n)
    if MODE == "direct" and with_model:
        results = await asyncio.gather(*(model_steps(DBOS.reserve_step(), DBOS.reserve_step(), i) for i in items))
    elif MODE == "direct":
        results = await asyncio.gather(*(item_step(DBOS.reserve_step(), i, delay) for i in items))
    else:
        each, extra = (model_workflow, ()) if with_model else (item_workflow, (delay,))
        handles = [await DBOS.enqueue_workflow_async("work", each, i, *extra) for i in items]
        results = [await h.get_result(polling_interval_sec=POLL) for h in handles]
    return await join(results)


@DBOS.step()
async def bump(item):
    return {"id": item["id"], "value": item["value"] + 1}


@DBOS.workflow()
async def three_steps(item):
    for _ in range(3):
        item = await bump(item)
    return item


async def submit(i):
    item = make_item(i)
    if MODE == "direct":
        return await DBOS.start_workflow_async(three_steps, item)
    return await DBOS.enqueue_workflow_async("work", three_steps, item)


async def check(i, run):
    expect((await run.get_result(polling_interval_sec=POLL))["value"], i + 3)


async def one_run(i):
    run = await submit(i)
    if MODE == "queue":
        DBOS.wake_queue("work")
    await check(i, run)


async def at_once(n):
    for i, run in enumerate(await asyncio.gather(*map(submit, range(n)))):
        await check(i, run)


async def main(workload, n, repeats):
    DBOS(
        config={
            "name": "baseline",
            "system_database_url": os.environ["POSTGRES_URL"],
            "log_level": "ERROR",
            "enable_otlp": False,
            "max_executor_threads": THREADS,
        }
    )
    DBOS.launch()
    try:
        if MODE == "queue":
            await DBOS.register_queue_async(
                "work", worker_concurrency=LIMIT, polling_interval_sec=POLL, on_conflict="always_update"
            )
        await drive("dbos", workload, n, repeats, fanout=fanout, at_once=at_once, one_run=one_run)
        await model.close()
    finally:
        DBOS.destroy()


if __name__ == "__main__":
    if MODE not in ("direct", "queue"):
        sys.exit(__doc__)
    uvloop.run(main(*arguments(__doc__)))
