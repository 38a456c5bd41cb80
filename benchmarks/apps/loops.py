"""Runs that grow long: loops of three kinds, and one that is rerun again and again."""

import os

from pydantic import BaseModel

from fanfold import END, Context, History, Workflow

OWNED = {"owner": "benchmarks", "respond_within": "1h"}
LAPS = 1_000_000


class Turn(BaseModel):
    next: str
    text: str


agent = Workflow("agent", input=int, **OWNED)


@agent.decision(edges={"again": "turn", "stop": END}, max_visits=LAPS)
def turn(input: int, turn: History[Turn]) -> Turn:
    return Turn(next="again" if sum(1 for _ in turn) + 1 < input else "stop", text=os.urandom(500).hex())


def count(ctx: Context) -> int:
    return ctx.visit


def check(count: int, input: int) -> str:
    return "again" if count < input else "stop"


plain, waiting = (Workflow(name, input=int, **OWNED) for name in ("plain", "waiting"))
for _flow in (plain, waiting):
    _flow.task(max_visits=LAPS)(count)
plain.decision(edges={"again": "count", "stop": END})(check)
waiting.wait("rest", after="count", timeout="1ms")
waiting.decision(after="rest", edges={"again": "count", "stop": END})(check)

again = Workflow("again", input=int, **OWNED)
again.task(count)
