"""Values across whole runs: each kind of edge carries them as they were sent, and keeps their keys."""

from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import AfterValidator, BaseModel, Field

from fanfold import END, Context, History, Outputs, Workflow
from fanfold.testing import simulate
from fanfold_schemas.keys import ContentKeys

Cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


class Approve(BaseModel):
    id: int
    tenant: str = "a"


class Refuse(BaseModel):
    id: int
    tenant: str = "a"


class Escalate(Refuse):
    to: str


class Priced(BaseModel):
    id: int
    cents: Cents
    scan: bytes = Field(b"", exclude=True)
    tenant: str = "a"


class Doubled(BaseModel):
    id: int
    cents: Cents
    tenant: str = "a"


Verdict = Approve | Refuse
CASES = pytest.mark.parametrize(
    ("kind", "sent"),
    [
        (Verdict, [Refuse(id=1), Approve(id=2), Escalate(id=3, to="ann")]),
        (Priced, [Priced(id=1, cents=5, scan=b"\xff"), Priced(id=2, cents=7)]),
        (Doubled, [Doubled(id=1, cents=5)]),
    ],
    ids=["union", "hidden", "validator"],
)


@CASES
def test_every_kind_of_edge(kind, sent):
    child, flow, seen = Workflow("child", input=kind), Workflow("edges"), {}

    class Echoed(BaseModel):
        echo: kind

    @child.task()
    def echo(input: kind) -> kind:
        return input

    @flow.task()
    def listed() -> Iterator[kind]:
        yield from sent

    @flow.task()
    def whole() -> tuple[kind, ...]:
        return tuple(sent)

    @flow.fanout(over=listed, key="id", per_key=("tenant", 2))
    async def items(item: kind) -> kind:
        return item

    @flow.fanout(over=whole, key="id", batch=2)
    def batches(items: list[kind]) -> list[kind]:
        return items

    @flow.fanout(over=items, key="id")
    def chained(item: kind) -> Iterator[kind]:
        yield item

    flow.fanout("children", over=chained, run=child)
    flow.fanout("others", over=whole, run=child)

    @flow.task()
    def gather(
        listed: list[kind],
        whole: Iterator[kind],
        batches: Outputs[kind],
        children: Outputs[Echoed],
        others: list[dict[str, kind]],
    ) -> None:
        seen.update(listed=listed, whole=list(whole), batches=list(batches), keys=[key for key, _ in batches.items()])
        seen.update(children=[output.echo for output in children], others=[output["echo"] for output in others])

    assert simulate(flow).output == {"gather": None}
    assert seen.pop("keys") == [str(each.id) for each in sent]
    assert seen == dict.fromkeys(("listed", "whole", "batches", "children", "others"), sent)


def test_a_mark_changes_no_key_and_no_view():
    flow, keys = Workflow("keys"), []

    @flow.task()
    def verdicts() -> list[Verdict]:
        return [Refuse(id=1), Approve(id=1)]

    @flow.fanout(over=verdicts)
    def each(verdict: Verdict, ctx: Context) -> Verdict:
        keys.append(ctx.key)
        return verdict

    assert simulate(flow).output == {"each": [{"id": 1, "tenant": "a"}] * 2}
    assert keys == ContentKeys().of([b'{"id":1,"tenant":"a"}'] * 2)


def test_a_marked_decision_chooses_its_edge_and_its_history_keeps_each_class():
    class Draft(BaseModel):
        next: Literal["again", "done"]

    class Final(Draft):
        pass

    flow = Workflow("laps")

    @flow.decision(edges={"again": "judge", "done": "report"}, max_visits=3, on_max_visits=END)
    def judge(ctx: Context) -> Draft:
        return Draft(next="again") if ctx.visit == 1 else Final(next="done")

    @flow.task()
    def report(judge: History[Draft]) -> list[str]:
        return [type(each).__name__ for each in judge]

    assert simulate(flow).output == {"report": ["Draft", "Final"]}


def test_unannotated_handlers_pass_a_value_as_it_is_and_get_json_from_an_annotated_one():
    flow, seen = Workflow("loose"), []
    sent = {1: (b"\xff", Doubled(id=1, cents=5))}

    @flow.task()
    def loose():
        return sent

    @flow.task()
    def typed() -> Verdict:
        return Refuse(id=1)

    @flow.task()
    def read(loose, typed):
        seen.extend([loose, typed])

    assert simulate(flow).status == "succeeded"
    assert seen == [sent, {"id": 1, "tenant": "a"}]


def test_a_cached_answer_arrives_as_it_was_given():
    flow, seen = Workflow("cached"), []
    answer = {"verdict": Refuse(id=1), "scan": b"\xff", "odds": float("-inf"), 1: (2,)}

    @flow.task()
    def ask(ctx: Context) -> None:
        seen.append(ctx.cached({"vector": np.float32([0.5])}, lambda: answer))

    assert (simulate(flow).status, seen) == ("succeeded", [answer])
