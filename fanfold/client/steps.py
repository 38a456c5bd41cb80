"""Operations are generators that yield where they would sleep, so that one body serves sync and async callers."""

import time
from collections.abc import Generator, Iterator
from concurrent.futures import Executor
from contextlib import closing
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[float, None, T]
"""Yields seconds to sleep, and returns the result."""


def pauses() -> Iterator[float]:
    """From 1 ms to 100 ms. Each is a tenth of the time so far, which bounds the delay that polling adds."""
    start = time.monotonic()
    while True:
        yield min(max((time.monotonic() - start) / 10, 0.001), 0.1)


def finish(steps: Steps[T]) -> T:
    with closing(steps):
        while not isinstance(step := _advance(steps), tuple):
            time.sleep(step)
        return step[0]


async def finish_async(steps: Steps[T], threads: Executor) -> T:
    """Holds a thread only between sleeps."""
    import asyncio

    while True:
        advancing = threads.submit(copy_context().run, _advance, steps)
        try:
            step = await asyncio.wrap_future(advancing)
            if isinstance(step, tuple):
                return step[0]
            await asyncio.sleep(step)
        except asyncio.CancelledError:
            advancing.add_done_callback(lambda _: threads.submit(steps.close))
            raise


def _advance(steps: Steps[T]) -> float | tuple[T]:
    try:
        return next(steps)
    except StopIteration as end:
        return (end.value,)
