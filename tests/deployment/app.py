"""A workflow that uses every right which a deployment grants."""

import os

import openai
import psycopg

from fanfold import END, Consumer, Context, Event, Outputs, Reject, Workflow, effect, http_client

team = {"owner": "tests", "respond_within": "1h"}
flow = Workflow("orders", input=list[int], **team)
child = Workflow("shipping", input=str, **team)
nightly = Workflow("nightly", **team)
nightly.schedule("* * * * *")
watchers = Consumer("watchers", **team)
model = openai.AsyncOpenAI(base_url=os.environ.get("MODEL_URL"), api_key="unused", http_client=http_client())


@effect(transactional=True, keep="A test reads it")
def save(text: str, connection: psycopg.Connection) -> None:
    connection.execute("INSERT INTO public.answers VALUES (%s)", [text])


@flow.fanout(over="input", tolerate=1)
async def ask(number: int) -> str:
    if number < 0:
        raise Reject("negative")
    messages = [{"role": "user", "content": str(number)}]
    return (await model.chat.completions.create(model="gpt-4o-mini", messages=messages)).choices[0].message.content


@flow.fanout(over=ask, effects=[save])
def persist(text: str) -> str:
    save(text)
    return text


@child.task()
def ship(input: str) -> str:
    return input * 5000


flow.fanout("shipments", over=persist, run=child)
flow.wait("approval", after="shipments", edges={"yes": "report", "no": END})


@flow.task()
def report(shipments: Outputs[dict]) -> str:
    return "".join(shipment["ship"] for shipment in shipments)


@nightly.task()
def tidy() -> None:
    """It only has to run."""


@watchers.subscribe(flow.events("node.waiting"))
def approve(event: Event, ctx: Context) -> None:
    if event.node == "approval":
        ctx.signal(event.run_id, "approval", "yes")
