"""LangGraph baseline. Usage: python -m benchmarks.peers.langgraph WORKLOAD [N]

POSTGRES_URL  checkpoint database (required)
CONNECTIONS   pool size (default 10)
"""

import asyncio
import operator
import os
import uuid
from typing import Annotated, TypedDict

import uvloop
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Send
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from benchmarks.peers import model
from benchmarks.peers.common import LIMIT, arguments, expect, make_item
from benchmarks.peers.driver import drive

os.environ["LANGSMITH_TRACING"] = os.environ["LANGSMITH_TRACING_V2"] = "false"
CONNECTIONS = int(os.environ.get("CONNECTIONS", "10"))
slots = asyncio.Semaphore(LIMIT)


class Fanout(TypedDict):
    n: int
    delay: float
    items: list
    results: Annotated[list, operator.add]
    total: int


class Asking(Fanout):
    answers: Annotated[list, operator.add]


class Task(TypedDict):
    item: dict
    delay: float


class Run(TypedDict):
    item: dict


async def split(state: Fanout):
    return {"items": [make_item(i) for i in range(state["n"])]}


async def scatter(state: Fanout):
    return [Send("handle", {"item": item, "delay": state["delay"]}) for item in state["items"]]


async def handle(task: Task):
    # Not max_concurrency: that makes checkpoint writes wait behind every item not yet started.
    async with slots:
        if task["delay"]:
            await asyncio.sleep(task["delay"])
    return {"results": [{"id": task["item"]["id"], "value": task["item"]["value"]}]}


async def scatter_questions(state: Asking):
    return [Send("ask", {"item": item}) for item in state["items"]]


async def ask(task: Run):
    return {"answers": [await model.ask_async(task["item"])]}


async def answered(state: Asking):
    """Two supersteps need one checkpoint between them, where a subgraph for each item would need thousands."""
    return {}


async def scatter_answers(state: Asking):
    return [Send("append", {"item": answer}) for answer in state["answers"]]


async def append(task: Run):
    return {"results": [model.append(task["item"])]}


async def join(state: Fanout):
    return {"total": sum(r["value"] for r in state["results"])}


async def bump(state: Run):
    return {"item": {"id": state["item"]["id"], "value": state["item"]["value"] + 1}}


def build(saver):
    fanout = StateGraph(Fanout).add_node(split).add_node(handle).add_node(join)
    fanout.add_edge(START, "split").add_conditional_edges("split", scatter, ["handle"]).add_edge("handle", "join")
    steps = StateGraph(Run).add_sequence([(name, bump) for name in "abc"]).add_edge(START, "a")
    asking = StateGraph(Asking).add_node(split).add_node(ask).add_node(answered).add_node(append).add_node(join)
    asking.add_edge(START, "split").add_conditional_edges("split", scatter_questions, ["ask"]).add_edge(
        "ask", "answered"
    )
    asking.add_conditional_edges("answered", scatter_answers, ["append"]).add_edge("append", "join")
    return [graph.compile(checkpointer=saver) for graph in (fanout, asking, steps)]


def invoke(graph, state):
    config = {"configurable": {"thread_id": str(uuid.uuid4())}}
    return graph.ainvoke(state, config, durability="sync")


async def one_run(graph, i):
    state = await invoke(graph, {"item": make_item(i)})
    expect(state["item"]["value"], i + 3)


async def main(workload, n, repeats):
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(
        os.environ["POSTGRES_URL"], min_size=CONNECTIONS, timeout=300, kwargs=options, open=False
    ) as pool:
        await pool.wait()
        saver = AsyncPostgresSaver(pool)
        await saver.setup()
        plain, asking, steps = build(saver)

        async def fanout(n, delay, with_model):
            return (await invoke(asking if with_model else plain, {"n": n, "delay": delay}))["total"]

        await drive(
            "langgraph",
            workload,
            n,
            repeats,
            fanout=fanout,
            at_once=lambda n: asyncio.gather(*(one_run(steps, i) for i in range(n))),
            one_run=lambda i: one_run(steps, i),
        )
        await model.close()


if __name__ == "__main__":
    uvloop.run(main(*arguments(__doc__)))
