"""A payment that needs an approval, and ways to answer it that a `Simulation` does not offer."""

import json
from types import SimpleNamespace

from pydantic import BaseModel

from fanfold import END, Context, Reject, Workflow, effect
from fanfold.testing import simulate
from fanfold.workflow.loader import app_of
from fanfold_schemas.commands import build

EDGES = {"approve": "pay", "reject": END}


class Payment(BaseModel):
    amount: int
    memo: str = ""


def new_flow(name="payments", input=Payment):
    return Workflow(name, input=input, owner="team", respond_within="1h")


def new_world():
    """What the handlers read besides their parameters, and what they did."""
    return SimpleNamespace(wording="Pay", broken=set(), paid=[], tokens=[])


def payments(world, **options):
    """draft -> notify -> review -> pay"""
    flow = new_flow()

    @flow.task()
    def draft(input: Payment, ctx: Context) -> str:
        world.tokens.append(ctx.signal_token("review"))
        if "draft" in world.broken:
            raise Reject("no draft")
        return f"{world.wording} {input.amount}"

    @flow.task(after=draft)
    def notify() -> None:
        if "notify" in world.broken:
            raise Reject("no notice")

    flow.wait("review", **{"after": notify, "edges": EDGES, **options})

    @flow.task()
    def pay(input: Payment) -> int:
        world.paid.append(input.amount)
        return input.amount

    return flow


def mailing(world, updates=False, people=("ann",), wait="review"):
    """quote -> ask -> review -> pay. The mail holds only its link, and `world.tokens` are those that were sent."""
    flow = new_flow()

    @effect(keep="It has been read.")
    def mail(link: str) -> None:
        world.tokens.append(link.rpartition("/")[2])

    if updates:
        mail.update(mail)

    @flow.task()
    def quote(input: Payment) -> int:
        return input.amount

    @flow.task(after=quote, effects=[mail])
    def ask(ctx: Context) -> None:
        for person in people:
            mail(f"/signals/{ctx.signal_token(wait, by=person)}", key=person)
        if "ask" in world.broken:
            raise Reject("no note of the mail")

    flow.wait(wait, show=quote, after=ask, edges=EDGES, count=len(people))

    @flow.task()
    def pay(quote: int) -> int:
        world.paid.append(quote)
        return quote

    return flow


def start(broken=(), **options):
    world = new_world()
    world.broken.update(broken)
    return simulate(payments(world, **options), {"amount": 10}), world


def deploy(run, flow):
    """Make another graph of the same handlers the one that a rerun uses."""
    run._driver.app.graphs.update(app_of(flow).graphs)


def plain(run, payload, by="ann", node="review", **fields):
    """A signal as `fanfold signal RUN NODE` sends it, which names no generation."""
    body = build("signal", run_id=run.run_id, node=node, payload=json.dumps(payload), person=by, **fields)
    run._driver.command(body, run.run_id)
    return run


def all_letters(run):
    return [(letter.reason, letter.action) for letter in run._driver.store.all_letters.values()]
