"""The app whose runs are in 0.1.0's fixture. It follows 0.1.0's manual, and later releases must serve it as it is.

Its handlers pass a gate in the outside world, which logs that they ran. While the fixture is made, gates also hold
handlers up and make them fail.
"""

import asyncio
import contextlib
import http.client
import json
import os
from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model

import fanfold
from fanfold import END, Consumer, Context, Event, History, Outputs, Reject, Retry, Workflow, effect

OWNED = {"owner": "shop", "respond_within": "4h"}
QUICK = Retry(attempts=2, backoff="10ms")
CENTURY = "36500d"
PROVIDER = "http://models.invalid/v1"
FAILURES = {403: ConnectionRefusedError, 422: Reject, 503: ConnectionError, 504: TimeoutError}

office = Consumer("office", slots=64, **OWNED)
readers = Consumer("readers", **OWNED)


def outside(kind, ctx, what, **fields):
    with contextlib.closing(http.client.HTTPConnection(os.environ["UPGRADE_OUTSIDE"])) as connection:
        connection.request("POST", "/", json.dumps({"kind": kind, "run": ctx.run_id, "what": what, **fields}))
        response = connection.getresponse()
        if response.status in FAILURES:
            raise FAILURES[response.status](f"The outside world failed at {what}")
        return response.read().decode()


def gate(ctx, name):
    outside("gate", ctx, name)


def http_client():
    prices = {"priced-model": fanfold.Price(input=100, output=400)}
    return fanfold.http_client(prices=prices, proxy=f"http://{os.environ['UPGRADE_OUTSIDE']}")


@fanfold.resource
def llm():
    from openai import OpenAI

    return OpenAI(base_url=PROVIDER, api_key="unused", http_client=http_client())


@fanfold.resource
def async_llm():
    from openai import AsyncOpenAI

    return AsyncOpenAI(base_url=PROVIDER, api_key="unused", http_client=http_client())


@fanfold.resource
def web():
    return http_client()


def question(ctx, prompt, model="priced-model"):
    return {"model": model, "user": ctx.run_id, "messages": [{"role": "user", "content": prompt}]}


def ask(llm, ctx, prompt, model="priced-model"):
    return llm.chat.completions.create(**question(ctx, prompt, model)).choices[0].message.content


@effect(keep="It cannot be unsent")
def send(text: str, ctx: Context, link: str | None = None) -> str:
    return outside("effect", ctx, text, note=link)


# Model calls of each kind, in a fan-out, a chained fan-out and a batch.


class Job(BaseModel):
    pages: int = 3
    style: str = "plain"
    tool_input: dict[str, str] = {}


class Page(BaseModel):
    id: int
    text: str


@effect(idempotent=True, keep="The newest one stays")
def store(title: str, ctx: Context) -> str:
    return outside("effect", ctx, f"store {title}", key=ctx.idempotency_key)


@store.update
def replace(title: str, previous: dict[str, Any], ctx: Context) -> str:
    return outside("effect", ctx, f"replace {previous['title']} with {title}", key=ctx.idempotency_key)


digest = Workflow("digest", input=Job, **OWNED)


@digest.task(consumer=office)
def split(input: Job) -> Iterator[Page]:
    return (Page(id=number, text=f"page {number}") for number in range(input.pages))


@digest.fanout(over=split, key="id", concurrency=2, retry=QUICK, consumer=readers)
async def read(page: Page, input: Job, async_llm, ctx: Context) -> str:
    await asyncio.to_thread(gate, ctx, f"open {page.id}")
    completion = await async_llm.chat.completions.create(**question(ctx, f"{input.style} {page.text}"))
    if not (answer := completion.choices[0].message.content).isupper():
        raise ValueError("The answer is garbled")
    await asyncio.to_thread(gate, ctx, f"read {page.id}")
    return answer


@digest.fanout(over=read, consumer=office)
def tag(text: str, llm, ctx: Context) -> str:
    options = {"stream": True, "stream_options": {"include_usage": True}}
    stream = llm.chat.completions.create(**question(ctx, f"tag {text}"), **options)
    answer = "".join(chunk.choices[0].delta.content for chunk in stream if chunk.choices)
    gate(ctx, f"tagged {text[-1]}")
    return answer


@digest.fanout(over=split, key="id", batch=2, consumer=office)
def score(pages: list[Page], llm, ctx: Context) -> list[str]:
    answers = [ask(llm, ctx, f"score {page.text}") for page in pages]
    for page in pages:
        gate(ctx, f"score {page.id}")
    return answers


@digest.task(consumer=office)
def report(input: Job, tag: Outputs[str], score: Outputs[str], web, ctx: Context) -> list[str]:
    def vote():
        body = question(ctx, "vote") | input.tool_input
        response = web.post(f"{PROVIDER}/messages?api-version=1", json=body, headers={"anthropic-version": "1"})
        return response.json()["choices"][0]["message"]["content"]

    def gist():
        ctx.usage(model="local-model", input_tokens=5, output_tokens=2, cost=0.25)
        return outside("answer", ctx, "gist")

    return [*tag, *score, vote(), vote(), ctx.cached({"model": "local-model", "task": "gist"}, gist)]


@digest.task(effects=[store], consumer=office)
def publish(report: list[str]) -> dict[str, Any]:
    return {"report": report, "receipt": store(report[0])}


# Effects of each kind, and subscribers that make effects.


class Order(BaseModel):
    lines: list[str] = ["ink", "paper"]
    amount: int = 30
    billed: bool = False


@effect()
def reserve(line: str, ctx: Context) -> str:
    return outside("effect", ctx, f"reserve {line}")


@reserve.undo
def release(result: str, ctx: Context) -> None:
    outside("effect", ctx, f"undo {result}", key=ctx.idempotency_key)


@effect(idempotent=True)
async def charge(amount: int, ctx: Context) -> str:
    return await asyncio.to_thread(outside, "effect", ctx, f"charge {amount}", key=ctx.idempotency_key)


charge.undo(release)


@effect(manual="Call the courier")
def book_courier(ctx: Context) -> str:
    return outside("effect", ctx, "book courier")


order = Workflow("order", input=Order, **OWNED)


@order.task(consumer=office)
def lines(input: Order) -> list[str]:
    return input.lines


@order.fanout(over=lines, effects=[reserve], retry=QUICK, consumer=office)
def stock(line: str) -> str:
    return reserve(line)


@order.task(effects=[charge], after=stock, consumer=office)
async def pay(input: Order) -> str:
    return await charge(input.amount, key="card")


@order.task(effects=[book_courier, send], after=pay, consumer=office)
def ship() -> list[str]:
    return [book_courier(), send("mail customer")]


@order.task(on_error="fail", retry=QUICK, consumer=office)
def confirm(input: Order, stock: Outputs[str], pay: str, ship: list[str], ctx: Context) -> dict[str, Any]:
    gate(ctx, "confirm")
    return {"receipts": [*stock, pay, *ship], "billed": input.billed}


billing = Consumer("billing", **OWNED)
payments = Consumer("payments", **OWNED)


@billing.subscribe(order.events("run.succeeded"), effects=[send], retry=QUICK)
def invoice(event: Event, ctx: Context) -> None:
    if event.payload["confirm"]["billed"]:
        send("invoice")
        gate(ctx, "invoiced")
        send("book revenue", key=event.run_id)
        gate(ctx, "billed")


@payments.subscribe(f"{os.environ['FANFOLD_NAMESPACE']}.payments", effects=[send])
def thank(amount: int) -> None:
    send(f"thank for {amount}")


# Waits, timers and a schedule.


class Verdict(BaseModel):
    next: Literal["approve", "reject"]
    note: str


approval = Workflow("approval", input=str, retain=CENTURY, **OWNED)


@approval.task(consumer=office)
def proposal(input: str) -> str:
    return f"Buy {input}"


@approval.task(effects=[send], after=proposal, consumer=office)
def invite(ctx: Context) -> None:
    send("mail link", link=ctx.signal_token("legal"))


approval.wait(
    "legal", after=invite, show=proposal, payload=Verdict, edges={"approve": "board", "reject": END},
    timeout=CENTURY, on_timeout="reject",
)  # fmt: skip
approval.wait("board", show="input", count=2, edges={"approve": "announce", "reject": END})


@approval.task(effects=[send], consumer=office)
def announce(proposal: str, legal: Verdict, board: list[str]) -> list[str]:
    return [send(proposal), legal.note, *board]


reminder = Workflow("reminder", **OWNED)
reminder.wait("delay", timeout="1h")


@reminder.task(effects=[send], after="delay")
def remind() -> str:
    return send("remind")


# Each run waits, and so holds the schedule up: it has missed every second since the fixture was made.
patrol = Workflow("patrol", input=str, **OWNED)
patrol.schedule("* * * * * *", input="north", name="often", labels={"site": "mill"})
patrol.wait("sighting", payload=str)


@patrol.task(consumer=office)
def record(input: str, sighting: str) -> str:
    return f"{sighting} in the {input}"


# Concurrency keys, a long backoff and tolerated failures.


class Recipient(BaseModel):
    tenant: str
    name: str


campaign = Workflow("campaign", input=list[Recipient], **OWNED)


@campaign.fanout(
    over="input", key="name", per_key=("tenant", 1), tolerate=1, effects=[send], consumer=office,
    retry=Retry(attempts=2, backoff="1h", max_backoff="1h"),
)  # fmt: skip
def greet(recipient: Recipient, ctx: Context) -> str:
    gate(ctx, f"meet {recipient.name}")
    return send(f"greet {recipient.name}")


# A loop, a model with no price, and an error's route.

essay = Workflow("essay", **OWNED)


@essay.task(max_visits=5, effects=[send], consumer=office)
def draft(llm, ctx: Context) -> str:
    text = ask(llm, ctx, "draft", "unpriced-model")
    send(f"save {text}")
    gate(ctx, f"lap {ctx.visit}")
    return text


@essay.decision(edges={"again": draft, "good": "illustrate"}, consumer=office)
def critique(draft: History[str]) -> str:
    return "again" if len(draft) < 3 else "good"


@essay.task(on_error="text_only", consumer=office)
def illustrate() -> str:
    raise Reject("There are no pictures")


@essay.task(consumer=office)
def text_only(draft: History[str]) -> list[str]:
    return list(draft)


# Child runs.


class Book(BaseModel):
    title: str


book = Workflow("book", input=Book, **OWNED)


@book.task(effects=[reserve], retry=QUICK, consumer=office)
def blurb(input: Book, llm, ctx: Context) -> str:
    text = ask(llm, ctx, f"blurb {input.title}")
    reserve(input.title)
    gate(ctx, "blurb")
    return text


shelf = Workflow("shelf", input=list[Book], **OWNED)
shelf.fanout("books", over="input", run=book, key="title", concurrency=2)


@shelf.task(consumer=office)
def catalogue(books: Outputs[dict[str, str]]) -> list[str]:
    return [output["blurb"] for output in books]


# Values that travel by reference: a large input, a large output and a list in two chunks. It triggers a run too.

archive = Workflow("archive", input=str, **OWNED)


@archive.task(consumer=office)
def shout(input: str) -> str:
    return input.upper()


@archive.task(consumer=office)
def numbers() -> Iterator[int]:
    return iter(range(1050))


@archive.fanout(over=numbers, batch=300, concurrency=1, consumer=office)
def double(batch: list[int], ctx: Context) -> list[int]:
    if 400 in batch:
        gate(ctx, "double 400")
    return [2 * number for number in batch]


@archive.task(consumer=office)
def total(shout: str, double: Outputs[int], ctx: Context) -> dict[str, Any]:
    ctx.trigger("book", Book(title="index"))
    return {"text": shout, "sum": sum(double)}


# Items with no key, so that their bytes name their answers and effects. 0.1.0 carried each of these correctly.


class Card(BaseModel):
    kind: Literal["card"] = "card"
    expires: date


class Transfer(BaseModel):
    kind: Literal["transfer"] = "transfer"
    amount: Decimal


class Payment(BaseModel):
    method: Annotated[Card | Transfer, Field(discriminator="kind")]
    reference: int | str


class Note(BaseModel):
    body: bytes


class Scan(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    image: bytes


class Approve(BaseModel):
    reason: str


class Refuse(BaseModel):
    reason: str


Parcel = Payment | Note | Scan | Approve | Refuse
PARCELS = [
    Payment(method=Card(expires=date(2031, 3, 1)), reference=7),
    Payment(method=Transfer(amount=Decimal("12.50")), reference="7"),
    Note(body="Zoë\n".encode()),
    Scan(image=b"\x89PNG\xff\x00"),
    Approve(reason="fine"),  # the first of two members with one shape, which is how 0.1.0 read both
]
BLOBS = [b"plain", "naïve\0".encode(), b"aGVsbG8=", b"plain"]


@effect(keep="It stays on file")
def file_parcel(parcel: Parcel, ctx: Context) -> Parcel:
    outside("effect", ctx, f"file {parcel!r}")
    return parcel


@effect(keep="It stays on file")
def file_blob(blob: bytes, ctx: Context) -> bytes:
    outside("effect", ctx, f"file {blob!r}")
    return blob


mailroom = Workflow("mailroom", **OWNED)


@mailroom.task(consumer=office)
def parcels() -> list[Parcel]:
    return PARCELS


@mailroom.task(consumer=office)
def blobs() -> list[bytes]:
    return BLOBS


@mailroom.fanout(over=parcels, effects=[file_parcel], consumer=office)
def sort_parcel(parcel: Parcel, llm, ctx: Context) -> Parcel:
    ask(llm, ctx, f"sort {parcel!r}")
    filed = file_parcel(parcel)
    gate(ctx, f"filed {type(parcel).__name__}")
    return filed


@mailroom.fanout(over=blobs, effects=[file_blob], consumer=office)
def sort_blob(blob: bytes, llm, ctx: Context) -> bytes:
    ask(llm, ctx, f"sort {blob!r}")
    filed = file_blob(blob)
    gate(ctx, f"filed {blob!r}")
    return filed


@mailroom.task(consumer=office)
def inventory(sort_parcel: Outputs[Parcel], sort_blob: Outputs[bytes]) -> list[str]:
    return [repr(value) for value in (*sort_parcel, *sort_blob)]


# A workflow that was deployed three times: a field was renamed, and then an optional one was added.

EDITIONS = {
    "first": {"total": (int, 0)},
    "second": {"amount": (int, 0)},
    "third": {"amount": (int, 0), "currency": (str, "EUR")},
}
Estimate = create_model("Estimate", **EDITIONS[os.environ.get("UPGRADE_EDITION", "third")])
quote = Workflow("quote", **OWNED)


@quote.task()
def estimate() -> Estimate:
    return Estimate(total=40, amount=40)


quote.wait("accept", show=estimate, edges={"yes": "bill", "no": END})


@quote.task()
def bill(estimate: Estimate) -> int:
    return estimate.amount
