"""Workflows whose input scripts their effects, which write to the receiver at $EFFECTS_RECEIVER."""

import asyncio
import json
import os
import urllib.request

import psycopg
from pydantic import BaseModel

from fanfold import END, Context, Outputs, Reject, Retry, Workflow, effect, resource

QUICK = Retry(attempts=3, backoff=0.05)
OWNED = {"owner": "shop", "respond_within": "1h"}


def post(request: str, key: str | None = None, writes: bool = True, timeout: float | None = None) -> int:
    body = json.dumps([request, key, writes]).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(os.environ["EFFECTS_RECEIVER"], body, timeout) as answer:
        return json.load(answer)


@resource
def courier():
    return post


@effect
def book(value: str, courier) -> int:
    return courier(f"book {value}")


@book.undo
def unbook(value: str, result: int, ctx: Context, courier) -> None:
    if result < 1 or value == "final":
        raise Reject("it cannot be unbooked")
    courier(f"unbook {value}", ctx.idempotency_key)


@effect(idempotent=True)
async def charge(value: str, ctx: Context) -> int:
    return await asyncio.to_thread(post, f"charge {value}", ctx.idempotency_key)


@charge.undo
async def refund(value: str, ctx: Context) -> None:
    await asyncio.to_thread(post, f"refund {value}", ctx.idempotency_key)


@effect(keep="It has been paid")
async def pay(value: str) -> int:
    return await asyncio.to_thread(post, f"pay {value}", timeout=0.1 if value == "hastily" else None)


@effect(manual="Call the courier")
def ship(value: str) -> int:
    return post(f"ship {value}")


@effect(keep="It cannot be unsent")
def mail(value: str) -> int:
    return post(f"mail {value}")


@effect
def file(value: str) -> int:
    return post(f"file {value}")


@file.undo
async def unfile(value: str) -> None:
    await asyncio.to_thread(post, f"unfile {value}")


@file.update
async def refile(value: str, previous: dict, ctx: Context) -> None:
    await asyncio.to_thread(post, f"refile {previous['value']} as {value}", ctx.idempotency_key)


def _table() -> str:
    return f"{os.environ['EFFECTS_SCHEMA']}.shop_rows"


@effect(transactional=True)
def insert(connection: psycopg.Connection, value: str) -> int:
    connection.execute(f"INSERT INTO {_table()} VALUES (%s)", [value])
    return post(f"inserting {value}", writes=False)


@insert.undo
async def delete(connection: psycopg.AsyncConnection, value: str) -> None:
    await connection.execute(f"DELETE FROM {_table()} WHERE value = %s", [value])


@effect(transactional=True, keep="It is a log")
async def append(value: str, connection: psycopg.AsyncConnection) -> int:
    await connection.execute(f"INSERT INTO {_table()} VALUES (%s)", [value])
    return await asyncio.to_thread(post, f"inserting {value}", writes=False)


@effect(keep="It is a mishap")
def crash(value: str) -> None:
    post(f"crash {value}")
    os._exit(1)


@effect(keep="No node lists it")
def stray(value: str) -> int:
    return post(f"stray {value}")


LISTED = [book, charge, pay, ship, mail, file, insert, append, crash]
EFFECTS = {each.name: each for each in [*LISTED, stray]}


class Order(BaseModel):
    """Each line of `do` is `EFFECT VALUE [KEY]`, or `pass NAME` to call in at the receiver, or `reject`."""

    id: str
    do: list[str]


class Job(BaseModel):
    orders: list[Order]
    fail: bool = False


def follow(line: str, ctx: Context):
    match line.split():
        case ["reject"]:
            raise Reject("as ordered")
        case ["pass", _]:
            return post(line, writes=False)
        case [name, value, *key]:
            token = ctx.signal_token("approve") if "TOKEN" in value else ""
            value = value.replace("ATTEMPT", str(ctx.attempt)).replace("TOKEN", token)
            return EFFECTS[name](value, key=key[0] if key else None)


def fulfil(order: Order, ctx: Context) -> tuple[int, ...]:
    results = (follow(line, ctx) for line in order.do)
    return tuple(asyncio.run(result) if asyncio.iscoroutine(result) else result for result in results)


async def fulfil_async(order: Order, ctx: Context) -> tuple[int, ...]:
    return tuple([await follow(line, ctx) for line in order.do])


def fulfil_batch(orders: list[Order], ctx: Context) -> list[tuple[int, ...]]:
    return [fulfil(order, ctx) for order in orders]


def orders(input: Job) -> list[Order]:
    return input.orders


def close(input: Job, act: Outputs) -> int:
    post("closing", writes=False)
    if input.fail:
        raise Reject("the job fails")
    return sum(1 for _ in act)


def shop_named(name, handler=None, **options):
    flow = Workflow(name, input=Job, **OWNED)
    flow.task()(orders)
    options = {"over": "orders", "key": "id", **options}
    if handler:
        flow.fanout(name="act", **{"effects": LISTED, "retry": QUICK, "consumer": name, **options})(handler)
    else:
        flow.fanout("act", **options)
    flow.task(on_error="fail")(close)
    return flow


shop = shop_named("shop", fulfil)
strict = shop_named("strict", fulfil, on_error="fail")
hasty = shop_named("hasty", fulfil_async, timeout=0.5, retry=Retry(attempts=2, backoff=0.05))
batched = shop_named("batched", fulfil_batch, batch=4, concurrency=1)
apart = shop_named("apart", fulfil, isolate="process")
lenient = shop_named("lenient", fulfil, tolerate=5)

piped = Workflow("piped", input=Job, **OWNED)
piped.task()(orders)


@piped.fanout(over="orders", key="id", tolerate=5, consumer="piped")
def vet(order: Order) -> Order:
    if "reject" in order.do:
        raise Reject("as ordered")
    return order


piped.fanout(over=vet, effects=LISTED, consumer="piped")(fulfil)

branch = Workflow("branch", input=Order, **OWNED)


@branch.task(effects=LISTED, retry=QUICK)
def serve(input: Order, ctx: Context) -> tuple[int, ...]:
    return fulfil(input, ctx)


@branch.task()
def wrap(serve: tuple[int, ...]) -> int:
    return len(serve)


chain = shop_named("chain", run=branch)

asking = Workflow("asking", input=Order, **OWNED)


@asking.decision(edges={"ask": "ask", "skip": END})
def choose(input: Order) -> str:
    return "ask" if input.do else "skip"


@asking.task(effects=LISTED)
def ask(input: Order, ctx: Context) -> tuple[int, ...]:
    return fulfil(input, ctx)


asking.wait("approve", after=ask, timeout=0.01)

looping = Workflow("looping", input=Order, **OWNED)


@looping.task(effects=LISTED, max_visits=2)
def lap(input: Order, ctx: Context) -> tuple[int, ...]:
    return fulfil(input, ctx)


@looping.decision(edges={"again": "lap", "done": END}, after=lap)
def check(ctx: Context) -> str:
    return "again" if ctx.visit == 1 else "done"
