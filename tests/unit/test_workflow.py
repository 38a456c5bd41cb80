"""Declarations compile to the graph and the handlers that they describe."""

from __future__ import annotations

import enum
import math
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Literal

import jsonschema_rs
import pytest
from pydantic import BaseModel, computed_field

import fanfold
from fanfold import END, Consumer, Context, History, Outputs, Redrive, Retry, Workflow, effect
from fanfold.workflow.loader import app_of
from fanfold_consumers.errors import Invalid
from fanfold_consumers.step.codec import write
from fanfold_schemas.graph import UNDO, Parameter, RetrySpec, parse_graph


class Doc(BaseModel):
    id: str
    text: str


class Verdict(BaseModel):
    next: Literal["approve", "reject"]


def nodes_of(flow):
    return app_of(flow).graphs[flow.name].by_name


def test_the_intake_workflow():
    flow = Workflow("intake", input=list[Doc], owner="support-ml", respond_within="4h", redrive=Redrive(5, "1m"))
    extractors = Consumer("extractors", owner="ml-oncall", respond_within="1h")

    @flow.task()
    def split(input: list[Doc]) -> Iterator[Doc]:
        yield from input

    @flow.fanout(
        over=split, consumer=extractors, key="id", concurrency=200, retry=Retry(4), timeout="90s", tolerate="1%"
    )
    async def extract(doc: Doc, ctx: Context) -> Doc: ...

    @flow.decision(edges={"pass": "persist", "fail": "review"})
    def validate(extract: Outputs[Doc]) -> str: ...

    edges = {"approve": "persist", "reject": END}
    flow.wait("review", payload=Verdict, show=validate, edges=edges, timeout="2d", on_timeout="reject")

    @effect(idempotent=True)
    async def write_case(case: Doc) -> int: ...

    @write_case.undo
    async def delete_case(case: Doc, result: int) -> None: ...

    @flow.fanout(over=extract, effects=[write_case])
    async def persist(case: Doc, review: Verdict | None) -> int: ...

    app = app_of(flow)
    graph = app.graphs["intake"]
    nodes = graph.by_name
    assert list(split([1, 2])) == [1, 2]
    assert [node.name for node in graph.nodes] == ["split", "extract", "validate", "review", "persist"]
    assert parse_graph(graph.json) == graph
    assert graph.has_effects
    assert graph.last_nodes == {"persist"}
    assert (nodes["extract"].retry, nodes["extract"].tolerate_share) == (RetrySpec(attempts=4), 0.01)
    assert (nodes["review"].timeout, nodes["review"].on_timeout) == (172800, END)
    assert nodes["persist"].gates == nodes["persist"].waits_for == ("validate", "review")
    assert nodes["persist"].parameters == (Parameter("review", optional=True),)
    assert [binding.kind for binding in app.handlers["intake", "extract"].bindings] == ["item", "context"]
    assert app.handlers["intake", "extract"].timeout == 90
    assert ("intake", UNDO) in app.handlers
    assert {name: (c.owner, c.respond_within, c.redrive_limit) for name, c in app.consumers.items()} == {
        "intake": ("support-ml", 14400, 5),
        "extractors": ("ml-oncall", 3600, 5),
        "intake.persist": ("support-ml", 14400, 5),
    }


def test_a_loop_with_branches():
    flow = Workflow("extraction")

    @flow.decision(edges={"ok": "validate", "empty": "human_review", "schema_error": "retry_extract"}, max_visits=3)
    def extract(input, retry_extract: str | None, validate_hint=1) -> str: ...

    @flow.task(then=extract)
    def retry_extract(extract: str) -> str: ...

    @flow.decision(edges={"pass": "persist", "fail": "human_review"})
    def validate(extract: str) -> str: ...

    flow.wait("human_review", show=extract)

    @flow.task
    def persist(extract: str, retry_extract: History[str]): ...

    nodes = nodes_of(flow)
    assert (nodes["extract"].loop, nodes["extract"].waits_for) == (("extract", "retry_extract"), ())
    assert nodes["extract"].parameters == (Parameter("input"), Parameter("retry_extract", optional=True, carried=True))
    assert nodes["retry_extract"].back_to == ("extract",)
    assert nodes["validate"].waits_for == ("extract", "retry_extract")
    assert nodes["human_review"].gates == ("extract", "validate")
    assert not nodes["persist"].parameters[1].carried


def test_an_inner_loop_gives_up_into_the_outer_one():
    flow = Workflow("nested")
    flow.task(name="plan", max_visits=2)(lambda: 1)
    flow.task(name="draft", max_visits=3, on_max_visits="replan")(lambda plan: 1)
    flow.decision(name="judge", edges={"again": "draft", "good": "publish"})(lambda draft: 1)
    flow.task(name="replan", then="plan")(lambda judge: 1)
    flow.task(name="publish")(lambda draft: 1)
    nodes = nodes_of(flow)
    assert nodes["draft"].loop == ("draft", "judge")
    assert nodes["plan"].loop == nodes["publish"].waits_for == ("plan", "draft", "judge", "replan")
    assert (nodes["replan"].gates, nodes["replan"].back_to, nodes["plan"].gates) == (("judge",), ("plan",), ())


def test_a_node_where_branches_meet_is_always_set():
    flow = Workflow("diamonds")
    for n in range(60):
        after = f"meet{n - 1}" if n else None
        flow.decision(name=f"fork{n}", edges={"l": f"left{n}", "r": f"right{n}"}, after=after)(lambda: "l")
        flow.task(name=f"left{n}", then=f"meet{n}")(lambda: 1)
        flow.task(name=f"right{n}", then=f"meet{n}")(lambda: 1)
        flow.task(name=f"meet{n}")(lambda: 1)
    flow.task(name="start", then="last")(lambda: 1)
    flow.task(name="last")(lambda meet0, meet59: 1)
    assert nodes_of(flow)["last"].waits_for == ("meet0", "meet59", "start")


def test_an_error_route_is_given_the_outputs_so_far():
    flow = Workflow("salvaging")
    flow.fanout(name="work", over="input", on_error="salvage")(lambda item: 1)

    @flow.task()
    def salvage(work: Outputs[int]): ...

    assert nodes_of(flow)["salvage"].gates == ("work",)


def test_what_counts_as_many():
    flow = Workflow("shapes")

    @flow.task()
    def listing() -> list[int]: ...

    @flow.fanout(over=listing)
    def vector(n: int) -> list[float]: ...

    @flow.fanout(over=listing)
    async def pieces(n: int) -> AsyncIterator[str]:
        yield "a"

    @flow.fanout(over=pieces, batch=8)
    def embed(texts: list[str]) -> list[list[float] | Exception]: ...

    numbers = {"items": {"type": "number"}, "type": "array"}
    assert [(node.many, node.output_schema) for node in app_of(flow).graphs["shapes"].nodes] == [
        (True, {"type": "integer"}),
        (False, numbers),
        (True, {"type": "string"}),
        (False, numbers),
    ]
    assert nodes_of(flow)["embed"].waits_for == ()
    assert app_of(flow).handlers["shapes", "embed"].bindings[0].codec.decode(b'"a"') == "a"


def test_local_classes_resolve_and_outputs_are_described_as_serialised():
    class Box(BaseModel):
        side: int

        @computed_field
        def area(self) -> int:
            return self.side**2

    flow = Workflow("local", input=Box)

    @flow.task()
    def copy(input: Box, later: Later | None) -> Box: ...

    @dataclass
    class Later:
        n: int

    flow.task(name="later")(lambda: None)
    graph = app_of(flow).graphs["local"]
    assert graph.input_schema["required"] == ["side"]
    assert graph.by_name["copy"].output_schema["required"] == ["side", "area"]


class Way(enum.Enum):
    approve = "approve"


class Routed(BaseModel):
    next: Way


@pytest.mark.parametrize(
    ("returns", "unknown", "wrong"),
    [(Literal["approve"], "x", 1), (Way, "x", 1), (Verdict, {"next": "x"}, {}), (Routed | Verdict, {"next": "x"}, {})],
)
def test_an_unknown_label_passes_the_schema_so_that_the_whitelist_reports_it(returns, unknown, wrong):
    def decide(): ...

    decide.__annotations__["return"] = returns
    flow = Workflow("labels")
    flow.decision(edges={"approve": END})(decide)
    schema = nodes_of(flow)["decide"].output_schema
    assert jsonschema_rs.is_valid(schema, unknown)
    assert not jsonschema_rs.is_valid(schema, wrong)


class Score(BaseModel):
    value: float | None


@dataclass
class Plain:
    value: float | None


@pytest.mark.parametrize(
    ("returns", "value"),
    [(float | None, math.nan), (dict, {"a": math.nan}), (Score, Score(value=math.nan)), (Plain, Plain(math.nan))],
)
def test_nan_does_not_become_null(returns, value):
    def score(): ...

    score.__annotations__["return"] = returns
    flow = Workflow("scores")
    flow.task(score)
    with pytest.raises(Invalid, match="NaN"):
        write(app_of(flow).handlers["scores", "score"].output.encode, value)


def test_resources_of_one_name_do_not_collide():
    def declare(name):
        flow = Workflow(name)

        @fanfold.resource
        def model():
            return name

        flow.task(name="use")(lambda model, verbose=False: model)
        return flow

    handlers = app_of(declare("one"), declare("two")).handlers
    assert [[b.resource.make() for b in handlers[name, "use"].bindings] for name in ("one", "two")] == [
        ["one"],
        ["two"],
    ]


def test_waits():
    flow = Workflow("waits")
    flow.wait("cool", timeout="1h")
    flow.wait("vote", edges={"yes": "call", "no": END}, count=2, after="cool")
    flow.wait("call", payload=Doc, timeout=5, on_timeout=END)
    nodes = nodes_of(flow)
    assert nodes["cool"].output_schema is None
    assert (nodes["vote"].output_schema, nodes["vote"].count) == ({"type": "string"}, 2)
    assert (nodes["call"].on_timeout, nodes["call"].consumer) == (END, "waits")


def test_children_come_with_their_parent_and_inherit_its_owner():
    child, parent = Workflow("child", input=Doc), Workflow("parent", input=list[Doc], owner="ml", retain="7d")
    child.task(name="work", effects=[effect(keep="it is harmless")(nodes_of)])(lambda input: 1)
    parent.fanout("each", over="input", run=child, key="id", per_key=("text", 5))
    app = app_of(parent)
    (each,) = app.graphs["parent"].nodes
    assert (each.kind, each.child, each.consumer) == ("children", app.graphs["child"].hash, "parent")
    assert app.graphs["parent"].has_effects
    assert app.consumers["child"].owner == "ml"
    assert app.retention == {"parent": 7 * 86400}


def test_every_export_resolves_and_none_is_imported_early():
    assert all(getattr(fanfold, name) is not None for name in fanfold.__all__)
    code = "import sys, fanfold; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
