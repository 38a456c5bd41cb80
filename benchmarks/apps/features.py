"""A workflow for each feature that is timed. Effects and subscribers append to the file $EFFECTS_FILE."""

import os
from collections.abc import Iterator

from standard import OWNED, Item, Result, at_once, join, split, split_handle_join

from fanfold import END, Consumer, Context, Event, Outputs, Retry, Workflow, effect


def log(id: int, value: int) -> None:
    with open(os.environ["EFFECTS_FILE"], "ab", buffering=0) as file:
        file.write(b"%d %d\n" % (id, value))


plain = split_handle_join("plain", at_once)
replayed = split_handle_join("replayed", at_once)

member = Workflow("member", input=Item, **OWNED)


@member.task()
async def only(input: Item) -> int:
    return input.value


family = Workflow("family", input=int, **OWNED)
family.task()(split)
family.fanout("handle", over="split", key="id", run=member)


@family.task(name="join")
def add_up(handle: Outputs[dict]) -> int:
    return sum(output["only"] for output in handle)


chained = Workflow("chained", input=int, **OWNED)
chained.task()(split)
chained.fanout(name="first", over="split", key="id")(at_once)


@chained.fanout(name="handle", over="first", key="id")
async def second(result: Result) -> Result:
    return result


chained.task()(join)

echo = Workflow("echo", input=str, **OWNED)


@echo.task()
async def repeat(input: str) -> str:
    return input


heavy = Workflow("heavy", input=tuple[int, int], **OWNED)


@heavy.task()
def make(input: tuple[int, int]) -> Iterator[Item]:
    count, size = input
    return (Item(id=i, value=i, text=os.urandom(size // 2).hex()) for i in range(count))


@heavy.fanout(over=make, key="id")
async def carry(item: Item) -> Item:
    return item


@heavy.task()
def weigh(carry: Outputs[Item]) -> int:
    return sum(len(item.text) for item in carry)


async def half_fail_at_first(item: Item, ctx: Context) -> Result:
    if item.id % 2 and ctx.attempt == 1:
        raise RuntimeError("not yet")
    return await at_once(item)


async def vary(item: Item, ctx: Context) -> Result:
    return Result(id=ctx.generation, value=item.value)


flaky = split_handle_join("flaky", half_fail_at_first, retry=Retry(attempts=1))
varying = split_handle_join("varying", vary)


@effect
async def book(id: int) -> None:
    """Only its undo is timed."""


@book.undo
async def unbook(id: int) -> None:
    log(id, id)


async def book_each(item: Item) -> Result:
    await book(item.id)
    return await at_once(item)


booking = split_handle_join("booking", book_each, effects=[book])
booking.wait("confirm", after="join", edges={"confirm": END})

announced = split_handle_join("announced", at_once)
audience = Consumer("audience", **OWNED)


@audience.subscribe(announced.events("item.succeeded", node="handle"))
async def listen(event: Event[Result]) -> None:
    log(event.payload.id, event.payload.value)
