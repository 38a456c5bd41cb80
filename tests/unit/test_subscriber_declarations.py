"""Subscribers that cannot work are refused when they are declared."""

import pytest
from pydantic import BaseModel

from fanfold import END, Consumer, Context, Event, Workflow, WorkflowError
from fanfold.workflow.loader import app_of


class Order(BaseModel):
    number: int


def doubling():
    flow = Workflow("doubling", input=int)

    @flow.task()
    def double(input: int) -> int:
        return input * 2

    return flow


def takes_order(order: Order) -> None: ...
def takes_event(event: Event) -> None: ...
def takes_nothing(ctx: Context) -> None: ...


@pytest.mark.parametrize(
    ("source", "function", "options", "words"),
    [
        (lambda flow: flow.events("run.succeded"), takes_event, {}, "Did you mean 'run.succeeded'"),
        (lambda flow: flow.events("run.failed", node="double"), takes_event, {}, "belongs to no node"),
        (lambda flow: flow.events(node="duble"), takes_event, {}, "Did you mean 'double'"),
        (lambda flow: flow.events("item.succeeded", node="double"), takes_event, {}, "not a fan-out"),
        (lambda flow: flow, takes_event, {}, "cannot be subscribed to"),
        (lambda flow: flow.events(), takes_order, {}, "Annotate it as fanfold.Event"),
        (lambda flow: "orders", takes_event, {}, "the records' type"),
        (lambda flow: "orders", takes_nothing, {}, "first parameter"),
        (lambda flow: "orders", takes_order, {"start": "newest"}, "start="),
        (lambda flow: "orders", takes_order, {"then": END}, "no option 'then'"),
    ],
)
def test_refused_at_load(source, function, options, words):
    flow, consumer = doubling(), Consumer("audit")
    with pytest.raises(WorkflowError, match=words):
        consumer.subscribe(source(flow), **options)(function)
        app_of(flow, consumer)
