"""The two ways to wait. The logic is written once, as coroutines; given `BLOCKING`, they never suspend."""

import asyncio
import concurrent.futures
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from fanfold_consumers.step.group_commit import Grouper

T = TypeVar("T")
Request = TypeVar("Request")


class Waits:
    def __init__(self, blocking: bool) -> None:
        self.blocking = blocking

    async def sleep(self, seconds: float) -> None:
        if self.blocking:
            time.sleep(seconds)
        else:
            await asyncio.sleep(seconds)

    async def ask(self, grouper: Grouper[Request, T], request: Request) -> T:
        return grouper.call(request) if self.blocking else await grouper.acall(request)

    def future(self, future: concurrent.futures.Future[T]) -> Any:
        """`future` in the form that `done_within` takes."""
        return future if self.blocking else asyncio.wrap_future(future)

    async def done_within(self, future: Any, seconds: float) -> bool:
        if self.blocking:
            return bool(concurrent.futures.wait([future], seconds).done)
        return bool((await asyncio.wait([future], timeout=seconds))[0])


BLOCKING, AWAITING = Waits(blocking=True), Waits(blocking=False)


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise RuntimeError("A blocking call tried to await.")


def in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
