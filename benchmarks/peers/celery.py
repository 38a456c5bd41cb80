"""Celery baseline. Usage: python -m benchmarks.peers.celery WORKLOAD [N]

REDIS_URL  broker and result backend (required)
MODE       task:   one task per item (default)
           chunks: 100 items per task, handled one after another (only sensible for fanout)
POOL       prefork, threads or solo (default: threads for fanout_io, else solo)
WORKERS    worker processes, which this script starts and stops (default 2)
PREFETCH   prefetch multiplier (default 4)
"""

import asyncio
import os
import subprocess
import sys
import time
import uuid

from celery import Celery, chain, chord

from benchmarks.peers import model
from benchmarks.peers.common import LIMIT, arguments, expect, make_item
from benchmarks.peers.driver import drive

MODE = os.environ.get("MODE", "task")
WORKERS = int(os.environ.get("WORKERS", "2"))
TIMEOUT = 300

app = Celery("baseline", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
app.conf.update(
    task_default_queue=os.environ.setdefault("BASELINE_QUEUE", f"baseline-{uuid.uuid4()}"),
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    worker_prefetch_multiplier=int(os.environ.get("PREFETCH", "4")),
    worker_disable_rate_limits=True,
    # The default pools run out under 500 threads.
    redis_max_connections=2 * LIMIT,
    broker_transport_options={"max_connections": 2 * LIMIT},
)


@app.task(name="split", bind=True)
def split(self, n, delay, with_model):
    items = [make_item(i) for i in range(n)]
    if with_model:
        header = [chain(ask.s(item), append.s()) for item in items]
    elif MODE == "chunks":
        header = handle.chunks([(item, delay) for item in items], 100).group()
    else:
        header = [handle.s(item, delay) for item in items]
    return self.replace(chord(header, join.s()))


@app.task(name="handle")
def handle(item, delay):
    if delay:
        time.sleep(delay)
    return {"id": item["id"], "value": item["value"]}


# Its result travels in the next task's message, so storing it too would only cost time.
@app.task(name="ask", ignore_result=True)
def ask(item):
    return model.ask(item)


@app.task(name="append")
def append(result):
    return model.append(result)


@app.task(name="join")
def join(results):
    if MODE == "chunks":
        results = [r for chunk in results for r in chunk]
    return sum(r["value"] for r in results)


@app.task(name="bump")
def bump(item):
    return {"id": item["id"], "value": item["value"] + 1}


def submit(i):
    return chain(bump.s(make_item(i)), bump.s(), bump.s()).delay()


def check(i, run):
    expect(run.get(timeout=TIMEOUT, interval=0.001)["value"], i + 3)


async def one_run(i):
    check(i, submit(i))


async def at_once(n):
    for i, run in enumerate([submit(i) for i in range(n)]):
        check(i, run)


async def fanout(n, delay, with_model):
    return split.delay(n, delay, with_model).get(timeout=TIMEOUT)


def main(workload, n, repeats):
    pool = os.environ.get("POOL", "threads" if workload == "fanout_io" else "solo")
    concurrency = LIMIT // WORKERS if pool == "threads" else 1
    command = [
        sys.executable, "-m", "benchmarks.peers.celery", "worker", f"--pool={pool}", f"--concurrency={concurrency}",
        "--loglevel=ERROR", "--without-gossip", "--without-mingle", "--without-heartbeat",
    ]  # fmt: skip
    quiet = os.environ | {"PYTHONWARNINGS": "ignore:You're running the worker with superuser"}
    workers = [
        subprocess.Popen([*command, f"--hostname=w{i}@localhost"], stdout=subprocess.DEVNULL, env=quiet)
        for i in range(WORKERS)
    ]
    try:
        if not any(len(app.control.ping(timeout=0.3, limit=WORKERS)) == WORKERS for _ in range(60)):
            sys.exit("the workers did not start")
        asyncio.run(drive("celery", workload, n, repeats, fanout=fanout, at_once=at_once, one_run=one_run))
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait(timeout=60)


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        app.worker_main(sys.argv[1:])
    elif MODE not in ("task", "chunks"):
        sys.exit(__doc__)
    else:
        main(*arguments(__doc__))
