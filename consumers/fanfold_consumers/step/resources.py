"""Resources: made once per process when a step first needs them, and torn down at its end."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, contextmanager
from contextvars import Context, ContextVar
from typing import Any

from fanfold_consumers.app import Resource
from fanfold_consumers.concurrency.pools import EventLoop, start_thread
from fanfold_consumers.step.failures import failure_of
from fanfold_schemas.errors import FanfoldError

log = logging.getLogger("fanfold.worker")

_TEARDOWN_SECONDS = 10
_making: ContextVar[Future[Any] | None] = ContextVar("fanfold_making", default=None)


def is_making_resource() -> bool:
    """Whether the caller is a resource's function, and not a task that it has left running."""
    return (making := _making.get()) is not None and not making.done()


def check_made(resource: Resource, error: BaseException | None) -> None:
    """Raises unless `error`, which `Resources.make` gave, is None."""
    if error is not None:
        summary = failure_of(error).error.partition("\n")[0]
        raise FanfoldError(f"The resource {resource.name!r} could not be made: {summary}") from error


class Resources:
    def __init__(self, event_loop: EventLoop) -> None:
        self.made: dict[Resource, Any] = {}
        self._loop = event_loop.loop
        self._lock = threading.Lock()
        self._begun: dict[Resource, Future[BaseException | None]] = {}
        self._teardowns = ExitStack()

    def make(self, resource: Resource) -> Future[BaseException | None]:
        """The future gives None once `resource` is in `made`, or else the error. After an error, a call tries again.

        It has a thread of its own, so that cancelling the step that asked first does not fail the others.
        """
        with self._lock:
            if resource not in self._begun:
                future: Future[BaseException | None] = Future()
                self._begun[resource] = future
                future.set_running_or_notify_cancel()
                start_thread(f"resource {resource.name}", Context().run, self._make, resource, future)
            return self._begun[resource]

    def _make(self, resource: Resource, future: Future[BaseException | None]) -> None:
        # A decorator may hide what kind of function it is. A plain one that returns a generator gives that generator.
        inner = inspect.unwrap(resource.make)
        _making.set(future)
        try:
            value = resource.make()
            while inspect.iscoroutine(value):
                value = asyncio.run_coroutine_threadsafe(value, self._loop).result()
            made = value
            if inspect.isasyncgen(made) and any(map(inspect.isasyncgenfunction, (resource.make, inner))):
                value = self._enter_on_loop(lambda: made)
            elif inspect.isgenerator(made) and any(map(inspect.isgeneratorfunction, (resource.make, inner))):
                value = self._enter(lambda: made)
        except BaseException as error:
            with self._lock:
                del self._begun[resource]
            future.set_result(error)
        else:
            self.made[resource] = value
            future.set_result(None)

    def _enter(self, make: Callable[[], Any]) -> Any:
        manager = contextmanager(make)()
        value = manager.__enter__()
        self._on_close(lambda: manager.__exit__(None, None, None))
        return value

    def _enter_on_loop(self, make: Callable[[], Any]) -> Any:
        entered: Future[Any] = Future()
        closing: Future[None] = Future()

        async def keep() -> None:  # one task enters and leaves, as task groups and cancel scopes require
            try:
                async with asynccontextmanager(make)() as value:
                    entered.set_result(value)
                    await asyncio.wrap_future(closing)
            except BaseException as error:
                if entered.done():
                    raise
                entered.set_exception(error)

        kept = asyncio.run_coroutine_threadsafe(keep(), self._loop)
        value = entered.result()

        def leave() -> None:
            closing.set_result(None)
            kept.result()

        self._on_close(leave)
        return value

    def _on_close(self, teardown: Callable[[], object]) -> None:
        @self._teardowns.callback
        def logged() -> None:
            try:
                teardown()
            except Exception:
                log.exception("A resource's teardown failed")

    def close(self) -> None:
        if self.made:
            start_thread("teardown", self._teardowns.close).join(_TEARDOWN_SECONDS)
