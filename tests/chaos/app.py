"""The mixed load. Every output ends with the edition and the execution that gave it, and is reported outside."""

import asyncio
import functools
import json
import os
import socket
import uuid
from collections.abc import Iterator

from pydantic import BaseModel, create_model

import fanfold
from chaos.jobs import SLOTS, Job, is_among, is_rejected, measure_of
from chaos.lasting_app import bystander, frail  # noqa: F401
from chaos.sabotage import weaken_worker
from fanfold import Consumer, Context, Outputs, Reject, Retry, Workflow, effect

HOST, PORT = os.environ["CHAOS_OUTSIDE"].split(":")
RELEASE = int(os.environ["CHAOS_RELEASE"])
EDITION = int(os.environ["CHAOS_EDITION"])
OWNED = {"owner": "chaos", "respond_within": "1h"}
PATIENT = Retry(attempts=100, backoff="200ms", max_backoff="1s")

weaken_worker()

flow = Workflow("intake", input=Job, **OWNED)
delivery = Workflow("delivery", input=str, **OWNED)
probe = Workflow("probe", input=dict[str, int], **OWNED)
bulk, outward = (Consumer(name, slots=slots, **OWNED) for name, slots in SLOTS.items())


class Subject(BaseModel):
    id: str


# Each edition renames this optional field, so the handlers of any other would silently read its default.
TITLE = f"title_{EDITION}"
Document = create_model("Document", id=str, **{TITLE: (str, "")})


def _line(*request):
    return json.dumps(request).encode() + b"\n"


@functools.cache
def _connection():
    return socket.create_connection((HOST, int(PORT)))


def begin(ctx):
    _connection().sendall(_line("begin", ctx.run_id, ctx.step_id, os.environ["CHAOS_PROCESS"]))


async def ask(*request):
    reader, writer = await asyncio.open_connection(HOST, int(PORT))
    try:
        writer.write(_line(*request))
        return json.loads(await reader.readuntil())
    finally:
        writer.close()


def marked(value):
    return f"{value}|{EDITION}|{uuid.uuid4().hex[:16]}"


def stumble(percent, subject, ctx):
    if ctx.attempt == 1 and is_among(percent, ctx.node, subject):
        raise RuntimeError("The first attempt fails.")


@fanfold.resource
def model():
    return fanfold.http_client(fanfold.Quota("chaos", requests_per_minute=60_000), trust_env=False)


@effect(idempotent=True)
async def charge(order: str, ctx: Context) -> str:
    return await ask("effect", "charge", order, ctx.idempotency_key, None)


@charge.undo
async def refund(order: str, ctx: Context) -> None:
    await ask("effect", "refund", order, ctx.idempotency_key, None)


@effect(keep="It cannot be unsent")
async def mail(order: str) -> str:
    return await ask("effect", "mail", order, None, None)


@effect(idempotent=True, keep="It is the evidence")
async def report(run_id: str, outputs: dict[str, dict[str, str]], ctx: Context) -> str:
    return await ask("effect", "report", run_id, ctx.idempotency_key, outputs)


@delivery.task(deadline="3s", retry=Retry(attempts=100, backoff=0))
async def straggle(input: str, ctx: Context) -> str:
    """Its first attempt answers just after the second has begun, which only fencing can tell from the right answer."""
    begin(ctx)
    while ctx.attempt == 1 and not ctx.replay and not await ask("overtaken", ctx.step_id):
        await asyncio.sleep(0.05)
    await asyncio.sleep(0.7 * (ctx.attempt > 1))
    return marked(input)


delivery.wait("approve", payload=str, after=straggle)
delivery.wait("rest", timeout="500ms", after="approve")


@delivery.task(after="rest", effects=[report])
async def ship(input: str, straggle: str, approve: str, ctx: Context) -> str:
    await report(ctx.run_id, {"straggle": {"": straggle}, "approve": {"": approve}})
    return input


@flow.task()
def documents(input: Job) -> Iterator[Document]:
    return (Document(id=name, **{TITLE: name}) for name in input.documents)


@flow.task()
def orders(input: Job) -> list[Subject]:
    return [Subject(id=name) for name in input.orders]


@flow.task()
def parcels(input: Job) -> list[str]:
    return input.parcels


# Each release has a graph of its own.
@flow.fanout(over=documents, key="id", consumer=bulk, concurrency=60 + RELEASE, tolerate="50%")
async def measure(document: Document, ctx: Context) -> str:
    begin(ctx)
    if is_rejected(document.id):
        raise Reject("Unreadable.")
    stumble(3, document.id, ctx)
    if is_among(5, "slow", document.id) and not ctx.replay:
        await asyncio.sleep(2)
    return marked(measure_of(getattr(document, TITLE)))


@flow.fanout(over=documents, key="id", consumer=bulk, batch=16)
def embed(batch: list[Document]) -> list[str]:
    return [marked(measure_of(getattr(document, TITLE))) for document in batch]


@flow.fanout(over=orders, key="id", consumer=outward, retry=PATIENT)
async def classify(order: Subject, model, ctx: Context) -> str:
    begin(ctx)
    body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": order.id}]}
    url = f"{os.environ['CHAOS_MODEL']}/v1/chat/completions"
    response = await model.post(url, json=body, headers={"x-replay": str(ctx.replay)})
    answer = response.raise_for_status().json()["choices"][0]["message"]["content"]
    stumble(10, order.id, ctx)
    return marked(answer)


@flow.fanout(over=orders, key="id", consumer=outward, retry=PATIENT, effects=[charge], per_key=("input.fails", 60))
async def bill(order: Subject, ctx: Context) -> str:
    begin(ctx)
    receipt = await charge(order.id)
    stumble(10, order.id, ctx)
    return marked(receipt)


@flow.fanout(over=bill, consumer=outward, effects=[mail])
async def notify(bill: str, ctx: Context) -> str:
    begin(ctx)
    order = bill.partition("|")[0].rpartition(" ")[2]
    receipt = await mail(order)
    stumble(10, order, ctx)
    return marked(receipt)


flow.fanout("deliver", over=parcels, run=delivery, concurrency=2)
flow.wait("review", payload=str, after=measure)


@flow.task(effects=[report], on_error="fail")
async def conclude(
    input: Job,
    measure: Outputs[str],
    embed: Outputs[str],
    classify: Outputs[str],
    bill: Outputs[str],
    notify: Outputs[str],
    deliver: Outputs[dict[str, str]],
    review: str,
    ctx: Context,
) -> str:
    def gather():
        wide = {"measure": measure, "embed": embed, "classify": classify, "bill": bill, "notify": notify}
        shipped = {key: output["ship"] for key, output in deliver.items()}
        return {node: dict(outputs.items()) for node, outputs in wide.items()} | {"deliver": shipped}

    await report(input.name, await asyncio.to_thread(gather) | {"review": {"": review}})
    if input.fails:
        raise Reject("This run fails at its end.")
    return input.name


def _fill(consumer):
    """Nodes that take as many of the slots of `consumer` as the input says, all at once."""

    @probe.task(name=f"{consumer.name}_seats")
    def seats(input: dict[str, int]) -> list[int]:
        return list(range(input[consumer.name]))

    @probe.fanout(name=consumer.name, over=f"{consumer.name}_seats", consumer=consumer)
    async def sit(seat: int) -> int:
        await ask("enter", consumer.name)
        while not await ask("may_leave"):
            await asyncio.sleep(0.5)
        return seat


_fill(bulk)
_fill(outward)
