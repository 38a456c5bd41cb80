"""A handler or a resource runs the same behind any decorator."""

import asyncio
import functools
from collections.abc import AsyncIterator, Iterator

import pytest

import fanfold
from fanfold import Consumer, Context, Workflow, WorkflowError
from fanfold.testing import simulate
from fanfold.workflow.loader import app_of


def plain(function):
    @functools.wraps(function)
    def inner(*arguments, **options):
        return function(*arguments, **options)

    return inner


def awaiting(function):
    @functools.wraps(function)
    async def inner(*arguments, **options):
        await asyncio.sleep(0)
        return function(*arguments, **options)

    return inner


def partial(function):
    return functools.partial(plain(function))


DECORATORS = pytest.mark.parametrize("decorate", [plain, awaiting, partial, lambda function: plain(awaiting(function))])


def returns(number: int, ctx: Context) -> str:
    return f"{ctx.node} {number}"


async def awaits(number: int, ctx: Context) -> str:
    return f"{ctx.node} {number}"


def yields(number: int, ctx: Context) -> Iterator[str]:
    yield f"{ctx.node} {number}"


async def streams(number: int, ctx: Context) -> AsyncIterator[str]:
    yield f"{ctx.node} {number}"


def yields_unannotated(number, ctx):
    yield f"{ctx.node} {number}"


async def streams_unannotated(number, ctx):
    yield f"{ctx.node} {number}"


@DECORATORS
@pytest.mark.parametrize("handler", [returns, awaits, yields, streams, yields_unannotated, streams_unannotated])
def test_a_decorated_fan_out_runs(decorate, handler):
    flow = Workflow("decorated", input=list[int])
    flow.fanout(name="each", over="input")(decorate(handler))
    assert simulate(flow, [1, 2]).output == {"each": ["each 1", "each 2"]}


@DECORATORS
def test_a_decorated_task_that_streams_feeds_a_fan_out(decorate):
    async def numbers():
        yield 1
        yield 2

    flow = Workflow("decorated")
    flow.task(name="numbers")(decorate(numbers))
    flow.fanout(name="each", over="numbers")(returns)
    assert simulate(flow).output == {"each": ["each 1", "each 2"]}


def test_an_object_that_streams_is_a_handler():
    class Splitter:
        async def __call__(self, text):
            for word in text.split():
                yield word

    flow = Workflow("objects", input=list[str])
    flow.fanout(name="words", over="input")(Splitter())
    assert simulate(flow, ["a b", "c"]).output == {"words": ["a", "b", "c"]}


@pytest.mark.parametrize("decorate", [plain, awaiting])
def test_decorated_resources_are_made_and_torn_down(decorate):
    flow, closed = Workflow("resources"), []

    @fanfold.resource
    @decorate
    def first():
        yield 1
        closed.append(1)

    @fanfold.resource
    @decorate
    async def second():
        yield 2
        closed.append(2)

    @fanfold.resource
    @decorate
    async def third():
        return 3

    @flow.task()
    def total(first, second, third) -> int:
        return first + second + third

    assert simulate(flow).output == {"total": 6}
    assert sorted(closed) == [1, 2]


def test_a_decorated_subscriber_that_yields_is_refused():
    consumer = Consumer("reader")
    consumer.subscribe("numbers")(plain(streams))
    with pytest.raises(WorkflowError, match="cannot yield"):
        app_of(consumer)


@pytest.mark.parametrize("is_awaited", [True, False])
def test_a_decorated_async_effect_is_made_and_undone(is_awaited):
    flow, made = Workflow("effects"), []

    @fanfold.effect()
    @plain
    async def charge(amount: int) -> str:
        made.append(amount)
        return "receipt"

    @charge.undo
    @plain
    async def refund(result: str) -> None:
        made.append(result)

    async def awaiting_it() -> str:
        return await charge(5)

    flow.task(name="pay", effects=[charge])(awaiting_it if is_awaited else lambda: charge(5))
    flow.wait("hold", after="pay")
    run = simulate(flow)
    assert (run.output_of("pay"), run.cancel(undo=True).status, made) == ("receipt", "cancelled", [5, "receipt"])
