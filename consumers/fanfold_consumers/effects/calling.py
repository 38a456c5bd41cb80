"""Calling the user's function under an idempotency key."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from fanfold_consumers.effects.errors import summary
from fanfold_consumers.effects.functions import CONTEXT, Function
from fanfold_consumers.step.execution import Execution
from fanfold_schemas.errors import FanfoldError, WorkflowError
from fanfold_schemas.ids import digest, new_id

if TYPE_CHECKING:
    from fanfold_consumers.handler.invocation import Invoker

T = TypeVar("T")

current_key: contextvars.ContextVar[str | None] = contextvars.ContextVar("fanfold_idempotency_key", default=None)


class EffectMethods:
    @property
    def idempotency_key(self) -> str:
        """Inside an effect, an undo or an update: 32 characters that are the same whenever that call is repeated."""
        if (key := current_key.get()) is None:
            raise WorkflowError("ctx.idempotency_key exists only inside an effect. Give the effect a ctx parameter.")
        return key


@contextmanager
def under_key(key: str) -> Iterator[None]:
    token = current_key.set(key)
    try:
        yield
    finally:
        current_key.reset(token)


def call_directly(function: Function, arguments: dict[str, Any]) -> Any:
    """With no ledger, and a key that is never used again. Gives a coroutine if the function does."""
    if CONTEXT in function.supplied:
        arguments = {CONTEXT: EffectMethods(), **arguments}

    async def call_async() -> Any:
        with under_key(digest(new_id())):
            return await function.call(**arguments)

    if function.is_async:
        return call_async()
    with under_key(digest(new_id())):
        return function.call(**arguments)


def invoker_of(execution: Execution) -> "Invoker":
    invoker: Invoker = execution.services.shared["invoker"]
    return invoker


def supplies(execution: Execution, function: Function) -> dict[str, Any]:
    """What Fanfold passes to `function`, but for a connection. This blocks while `lacks_resources`."""
    found: dict[str, Any] = {}
    if CONTEXT in function.supplied:
        from fanfold_consumers.api.context import Context  # which is built on this package

        found[CONTEXT] = Context(execution)
    for name, resource in function.resources.items():
        resources = invoker_of(execution).resources
        if resource not in resources.made:
            with execution.clock_stopped():
                error = resources.make(resource).result()
            if error:
                raise FanfoldError(f"The resource {resource.name!r} could not be made: {summary(error)}") from error
        found[name] = resources.made[resource]
    return found


def lacks_resources(execution: Execution, function: Function) -> bool:
    return any(resource not in invoker_of(execution).resources.made for resource in function.resources.values())


def in_thread(action: Callable[[], T]) -> Future[T]:
    """In a thread of its own, so that a slow call takes no place in a pool that the worker needs."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="fanfold-effect", daemon=True).start()
    return outcome


_unfinished: set[asyncio.Future[Any]] = set()


async def shielded(work: asyncio.Future[T]) -> T:
    """Cancelling the caller leaves `work` to finish."""
    _unfinished.add(work)
    work.add_done_callback(_unfinished.discard)
    return await asyncio.shield(work)
