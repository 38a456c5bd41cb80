import asyncio
from collections.abc import Iterator

from fanfold import Outputs, Workflow

flow = Workflow("squares", input=int, owner="team", respond_within="1h")
at_once = {"now": 0, "most": 0}


@flow.task()
def split(input: int) -> Iterator[int]:
    return iter(range(input))


@flow.fanout(over=split, concurrency=100)
async def square(number: int) -> int:
    at_once["now"] += 1
    at_once["most"] = max(at_once.values())
    await asyncio.sleep(0.01)
    at_once["now"] -= 1
    return number * number


@flow.task()
def most_at_once(square: Outputs[int]) -> int:
    return at_once["most"]
