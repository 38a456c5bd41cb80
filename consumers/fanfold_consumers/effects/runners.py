"""Takes a claim through its call to its completion. Written once, for the event loop and for threads."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from fanfold_consumers.effects.calling import in_thread, invoker_of, lacks_resources, supplies, under_key
from fanfold_consumers.effects.definition import Definition
from fanfold_consumers.effects.errors import leaves_doubt, summary
from fanfold_consumers.effects.functions import Function
from fanfold_consumers.effects.ledger import Entry, Request, ledger_of, step_fields
from fanfold_consumers.effects.transactions import transactions_of
from fanfold_consumers.step.execution import Execution
from fanfold_consumers.step.tracing import effect_span
from fanfold_schemas import values
from fanfold_schemas.ids import digest, new_id

T = TypeVar("T")

_protection_lock = threading.Lock()


class Claim(NamedTuple):
    entry: Entry
    holder: str


class Runner:
    """Works on the event loop."""

    def __init__(self, execution: Execution) -> None:
        self.execution = execution
        self._ledger = ledger_of(execution.services)
        self._step = step_fields(execution)

    async def _send(self, request: Request) -> Entry:
        with self.execution.clock_stopped():
            return await self._ledger.acall(request)

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _await(self, call: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return await call()

    async def block(self, call: Callable[[], T]) -> T:
        return await asyncio.wrap_future(in_thread(call))

    async def pause(self, seconds: float) -> None:
        with self.execution.clock_stopped():
            await self._sleep(seconds)

    async def ask(self, intent: str, **fields: Any) -> Claim:
        """Send a request to `ns.claim_effect`."""
        self.execution.check_fence()
        holder = new_id()
        return Claim(await self._send({**self._step, **fields, "intent": intent, "holder": holder}), holder)

    async def recorded_result(self, entry: Entry) -> bytes:
        """A result that a person gave may be a reference."""
        result = entry.result or values.NULL
        if values.is_reference(result):
            return await self.block(lambda: values.resolve(self.execution.services.values, result))
        return result

    async def perform(
        self,
        claim: Claim,
        action: str,
        effect: Definition,
        function: Function | None,
        arguments: dict[str, Any],
        doubted: bool = False,
    ) -> bytes | None:
        """Call `function`, record how that ended, and give the result's JSON.

        `doubted` says that an earlier call may have taken effect, so that this one's failure settles nothing.
        """
        execution, entry = self.execution, claim.entry
        shares = bool(function and function.connection)
        report = {"effect": entry.id, "holder": claim.holder, "round": entry.round, "action": action}
        encoded: bytes | None = None

        def completion(result: Any) -> Request:
            nonlocal encoded
            if action == "make" or (action == "update" and result is not None):
                encoded = effect.function.encode_result(result)
            return {**report, "intent": "done", "transactional": shares, "result": encoded}

        called = False
        try:
            result = None
            if function is not None:
                if lacks_resources(execution, function):
                    await self.block(lambda: supplies(execution, function))
                arguments = arguments | supplies(execution, function)
                execution.check_fence()
                called = True
                with under_key(digest(entry.seed, entry.round, action)), effect_span(execution, effect.name, action):
                    result = await self._call(function, arguments, completion)
        except GeneratorExit:
            raise
        except BaseException as error:
            doubt = doubted or (called and not shares and leaves_doubt(error))
            await self._send({**report, "intent": "doubt" if doubt else "failed", "error": summary(error)})
            raise
        if not shares:
            await self._send(completion(result))
        return encoded

    async def _call(self, function: Function, arguments: dict[str, Any], completion: Callable[[Any], Request]) -> Any:
        execution = self.execution
        if function.connection:
            transactions = transactions_of(execution.services)
            if function.is_async:
                return await self._await(lambda: transactions.acall(execution, function, arguments, completion))
            return await self.block(lambda: transactions.call(execution, function, arguments, completion))
        if function.is_async:
            return await self._await(lambda: function.call(**arguments))
        return await self.block(lambda: function.call(**arguments))


class BlockingRunner(Runner):
    """Works in the calling thread. Nothing in it ever suspends, so `finish` needs no event loop."""

    async def _send(self, request: Request) -> Entry:
        with self.execution.clock_stopped():
            return self._ledger.call(request)

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def _await(self, call: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if asyncio._get_running_loop() is None:
            return asyncio.run_coroutine_threadsafe(call(), invoker_of(self.execution).events.loop).result()
        return in_thread(lambda: asyncio.run(call())).result()  # this thread's loop is blocked by this very call

    async def block(self, call: Callable[[], T]) -> T:
        return call()

    @staticmethod
    def finish(work: Coroutine[Any, Any, T]) -> T:
        try:
            work.send(None)
        except StopIteration as end:
            result: T = end.value
            return result
        raise AssertionError("A blocking runner was suspended.")


@contextmanager
def protected(execution: Execution) -> Iterator[None]:
    """Keeps the worker from stopping the handler, so that a call is not parted from its completion."""
    with _protection_lock:
        execution.protections += 1
    try:
        yield
    finally:
        with _protection_lock:
            execution.protections -= 1
