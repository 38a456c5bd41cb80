"""Runs one Work record through its handler, and gives an outcome for each step. It needs no servers."""

import asyncio
import contextvars
import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from tempfile import SpooledTemporaryFile
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from fanfold_consumers.binding import Binder, Fetcher
from fanfold_consumers.coding import describe, encode, is_interrupt
from fanfold_consumers.execution import Execution, Services, current_execution
from fanfold_consumers.executors import EventLoop
from fanfold_consumers.handlers import Resource
from fanfold_consumers.interrupts import Invalid
from fanfold_consumers.resources import Resources
from fanfold_consumers.tracing import make_current
from fanfold_foundation.logs import current_ids
from fanfold_schemas import limits, values
from fanfold_schemas.envelopes import FACTS, Outcome, OutcomeKind, Result, RunFacts, Step, Work
from fanfold_schemas.errors import FanfoldError, Refused
from fanfold_schemas.ids import Ids

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_STEP_OVERHEAD = 64
_SPOOL_BYTES = 4 * 1024 * 1024

Produced = Sequence[bytes | BaseException]
"""For each step of a call: its output's value, or why it has none."""


class Invoker:
    """What the invocations in one process share."""

    def __init__(self, services: Services) -> None:
        self.services = services
        self.events = EventLoop()
        self.resources = Resources(self.events)
        services.shared["invoker"] = self  # effects use its resources and its loop
        fetcher = Fetcher(services.values)
        self.binders = {
            name: Binder(handler, fetcher, self.resources) for name, handler in services.app.handlers.items()
        }
        self.on_start: Callable[[Execution], None] | None = None
        """Told when a handler's clock has started."""

    def invoke(self, invocation: "Invocation") -> Result:
        """Run it here, or on the event loop, and wait. The caller enforces `timeout`."""
        if invocation.binder and invocation.binder.is_async:
            self.events.wait_for(invocation.run_async())
        else:
            invocation.run()
        return invocation.result()

    def close(self) -> None:
        self.resources.close()
        self.events.close()


class Invocation:
    """One Work record. It takes one call of the handler, or several if a batch has to be split."""

    __slots__ = (
        "_began", "_outcomes", "_pending", "_spare_calls", "binder", "execution", "facts", "fenced", "ids", "invoker",
        "replay", "span", "started_at", "work",
    )  # fmt: skip

    def __init__(self, invoker: Invoker, ids: Ids, work: Work, replay: bool = False) -> None:
        self.invoker = invoker
        self.ids = ids
        self.work = work
        self.replay = replay
        self.binder = binder = invoker.binders.get((work["workflow"], work["node"]))
        self.facts: RunFacts = values.parse(work["arguments"][FACTS]) if FACTS in work["arguments"] else {}
        self.execution: Execution | None = None
        """The call that is under way."""
        self.fenced = False
        self.span: Span | None = None
        self.started_at = 0.0
        self._began = 0.0
        self._outcomes: dict[str, Outcome] = {}
        steps = work["steps"]
        self._pending = [steps]
        self._spare_calls = 0
        if binder is None:
            self._pending = []
            self.fail(steps, "returned", f"This worker has no node {work['node']!r} in {work['workflow']!r}.")
        elif len(steps) > 1:
            size = binder.handler.batch or 1  # the deployed code may take smaller batches than the run's graph
            self._pending = [steps[start : start + size] for start in range(0, len(steps), size)][::-1]
            self._spare_calls = 4 * len(steps).bit_length()

    def fence(self) -> None:
        self.fenced = True
        if execution := self.execution:
            execution.fenced = True

    def next_call(self) -> Execution | None:
        if not self._pending or self.binder is None:
            return None
        steps, ids, work = self._pending.pop(), self.ids, self.work
        if len(steps) != len(work["steps"]):
            ids, work = ids._replace(step_id=steps[0]["step_id"]), {**work, "steps": steps}
        self.execution = Execution(self.invoker.services, self.binder.handler, ids, work, self.facts, self.replay)
        return None if self.fenced else self.execution

    def result(self, unfinished: tuple[OutcomeKind, str] = ("returned", "The worker is stopping.")) -> Result:
        """`unfinished` is the outcome of the call that is under way. Steps behind that call are handed back."""
        steps = self.work["steps"]
        if len(self._outcomes) == len(steps) == 1:
            outcomes = list(self._outcomes.values())
        else:
            under_way = {step["step_id"] for step in (self.execution.work["steps"] if self.execution else steps)}
            untried: tuple[OutcomeKind, str] = ("returned", "Another part of its batch did not finish.")
            outcomes = [
                self._outcomes.get(step["step_id"])
                or self._failure(step, *(unfinished if step["step_id"] in under_way else untried))
                for step in steps
            ]
        now = time.time()
        return {
            "worker": self.invoker.services.worker_id,
            "started_at": self.started_at or now,
            "seconds": time.monotonic() - self._began if self._began else 0.0,
            "replay": self.replay,
            "outcomes": outcomes,
        }

    def record(self, outcomes: Iterable[Outcome]) -> None:
        if not self.fenced:
            self._outcomes.update((outcome["step_id"], outcome) for outcome in outcomes)

    def fail(self, steps: Iterable[Step], kind: OutcomeKind, error: str) -> None:
        self.record(self._failure(step, kind, error) for step in steps)

    def _failure(self, step: Step, kind: OutcomeKind, error: str) -> Outcome:
        room = self._room()
        if len(error.encode(errors="replace")) > room:
            error = error.encode(errors="replace")[:room].decode(errors="ignore")
        return {"step_id": step["step_id"], "kind": kind, "output": b"", "error": error}

    def _room(self) -> int:
        """The bytes that each outcome may take, so that the result fits one record."""
        count = len(self.work["steps"])
        return limits.INLINE_BYTES if count <= 2 else limits.RECORD_BYTES // count - _STEP_OVERHEAD

    def split(self, steps: list[Step]) -> bool:
        """Try a failed batch again in halves, unless so many calls have failed that the items are not the cause."""
        if len(steps) == 1 or self._spare_calls < 2:
            return False
        self._spare_calls -= 2
        self._pending += [steps[len(steps) // 2 :], steps[: len(steps) // 2]]
        return True

    def start_clock(self, execution: Execution) -> None:
        now = time.monotonic()
        if not self._began:
            self._began, self.started_at = now, time.time()
        if execution.handler.timeout is not None:
            execution.deadline = now + execution.handler.timeout
        if self.invoker.on_start:
            self.invoker.on_start(execution)

    def run(self) -> None:
        """For a `def` handler."""
        while execution := self.next_call():
            contextvars.Context().run(self._call, execution)

    def _call(self, execution: Execution) -> None:
        binder, called = self._enter(execution), False
        try:
            for resource in binder.resources:
                if resource not in self.invoker.resources.made:
                    _check_made(resource, self.invoker.resources.make(resource).result())
            arguments = self._bind(binder, execution)
            if arguments is None:
                return
            execution.check_fence()
            self.start_clock(execution)
            called = True
            returned = execution.handler.function(**arguments)
            if type(returned) is CoroutineType:  # an `async def` behind a plain decorator
                returned = self.invoker.events.wait_for(returned)
            produced: Produced | BaseException = self._store(execution, self._outputs(execution, returned))
        except BaseException as error:
            produced = error
        execution.deadline = None
        if execution.finishers:
            produced = _finish(execution, produced)
        self._settle(execution, produced, called)

    async def run_async(self) -> None:
        """For an `async def` handler. The task's context must be its own."""
        while execution := self.next_call():
            if execution.work is self.work:
                await self._call_async(execution)
            else:
                await asyncio.create_task(self._call_async(execution), context=contextvars.Context())

    async def _call_async(self, execution: Execution) -> None:
        binder, called = self._enter(execution), False
        try:
            for resource in binder.resources:
                if resource not in self.invoker.resources.made:
                    _check_made(resource, await asyncio.wrap_future(self.invoker.resources.make(resource)))
            if binder.must_fetch(execution.work):
                arguments = await asyncio.to_thread(self._bind, binder, execution)
            else:
                arguments = self._bind(binder, execution)
            if arguments is None:
                return
            execution.check_fence()
            self.start_clock(execution)
            called = True
            returned = execution.handler.function(**arguments)
            if inspect.isasyncgen(returned):
                produced: Produced | BaseException = await self._store_stream(execution, returned)
            else:
                outputs = self._outputs(execution, await returned)
                if execution.handler.many or self._any_large(outputs):
                    produced = await asyncio.to_thread(self._store, execution, outputs)
                else:
                    produced = outputs
        except BaseException as error:
            produced = error
        execution.deadline = None
        if execution.finishers:
            blocks = execution.finishers_block or _first_error(produced) is not None
            produced = await asyncio.to_thread(_finish, execution, produced) if blocks else _finish(execution, produced)
        self._settle(execution, produced, called)

    def _enter(self, execution: Execution) -> Binder:
        current_execution.set(execution)
        ids = execution.ids
        current_ids.set(ids._replace(run_id=execution.visible_run_id) if self.facts else ids)
        make_current(self.span, ids)
        assert self.binder
        return self.binder

    def _bind(self, binder: Binder, execution: Execution) -> dict[str, Any] | None:
        """None if items of a batch do not fit. They fail, and the others are called without them."""
        arguments, steps = binder.arguments(execution), execution.work["steps"]
        if binder.item is None:
            return arguments
        if binder.handler.batch is None:
            arguments[binder.item.name] = binder.item_of(steps[0])
            return arguments
        items, fitting = [], []
        for step in steps:
            try:
                items.append(binder.item_of(step))
                fitting.append(step)
            except Invalid as error:
                self.fail([step], *describe(error))
        if len(fitting) == len(steps):
            return {**arguments, binder.item.name: items}
        if fitting:
            self._pending.append(fitting)
        return None

    def _outputs(self, execution: Execution, returned: Any) -> list[Any]:
        """For each step: an exception, its JSON, or for a list its elements, which are not yet read."""
        handler = execution.handler
        if handler.batch is None:
            if handler.many:
                return [returned]
            execution.deadline = None
            return [encode(handler.output, returned)]
        count = len(execution.work["steps"])
        outputs = list(returned) if _is_listing(returned) else None
        execution.deadline = None
        if outputs is None or len(outputs) != count:
            given = f"a {type(returned).__name__}" if outputs is None else f"{len(outputs)} outputs"
            raise FanfoldError(
                f"A batch of {count} items gave {given}. Return a list with an output or an exception for each."
            )
        for position, output in enumerate(outputs):
            if not handler.many and not isinstance(output, BaseException):
                try:
                    outputs[position] = encode(handler.output, output)
                except Invalid as error:
                    outputs[position] = error
        return outputs

    def _any_large(self, outputs: list[Any]) -> bool:
        if len(outputs) == 1:
            return isinstance(outputs[0], bytes) and len(outputs[0]) > self._room()
        return max(len(output) if isinstance(output, bytes) else 0 for output in outputs) > self._room()

    def _store(self, execution: Execution, outputs: list[Any]) -> Produced:
        handler = execution.handler
        if not handler.many and not self._any_large(outputs):
            return outputs
        produced: list[bytes | BaseException] = []
        for output in outputs:
            try:
                if isinstance(output, BaseException):
                    produced.append(output)
                elif not handler.many:
                    produced.append(self._stow(output))
                elif _is_listing(output):
                    produced.append(self._stow_list(encode(handler.output, element) for element in output))
                else:
                    raise Invalid(f"The output must be a list, and is a {type(output).__name__}.")
            except Invalid as error:
                produced.append(error)
        return produced

    def _stow(self, data: bytes) -> bytes:
        try:
            return values.stow(self.invoker.services.values, self.ids.run_id, data, self._room())
        except Refused as error:
            raise Invalid(str(error)) from None

    def _stow_list(self, elements: Iterable[bytes]) -> bytes:
        handlers_own: list[Refused] = []

        def watched() -> Iterator[bytes]:
            try:
                yield from elements
            except Refused as error:
                handlers_own.append(error)
                raise

        store, unique = self.invoker.services.values, self.facts.get("unique", ())
        try:
            return values.stow_list(store, self.ids.run_id, watched(), unique, self._room())
        except Refused as error:
            if handlers_own:
                raise
            raise Invalid(str(error)) from None

    async def _store_stream(self, execution: Execution, stream: AsyncIterator[Any]) -> Produced:
        """The generator stays in its task, and what it yields waits in a spool for a thread to store it."""
        if execution.handler.batch is not None:
            outputs = self._outputs(execution, [output async for output in stream])
            return await asyncio.to_thread(self._store, execution, outputs)
        with SpooledTemporaryFile(_SPOOL_BYTES) as spool:
            count = 0
            async for element in stream:
                spool.write(encode(execution.handler.output, element) + b"\n")
                count += 1
                if count > limits.ITEMS:
                    break  # storing it gives the refusal
                if count % 1000 == 0:
                    await asyncio.sleep(0)
            execution.deadline = None
            spool.seek(0)
            return [await asyncio.to_thread(self._stow_list, (line[:-1] for line in spool))]

    def _settle(self, execution: Execution, produced: Produced | BaseException, called: bool) -> None:
        if self.fenced:
            return
        steps = execution.work["steps"]
        if isinstance(produced, BaseException):
            if not called or is_interrupt(produced) or not self.split(steps):
                self.fail(steps, *describe(produced))
            return
        if self._spare_calls:
            self._spare_calls += 2 * len(steps).bit_length()  # the handler works, so the search is worth its calls
        for step, output in zip(steps, produced, strict=True):
            if isinstance(output, bytes):
                step_id = step["step_id"]
                self._outcomes[step_id] = {"step_id": step_id, "kind": "succeeded", "output": output, "error": ""}
            else:
                self.fail([step], *describe(output))


def _is_listing(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | BaseModel)


def _check_made(resource: Resource, error: BaseException | None) -> None:
    if error is not None:
        summary = describe(error)[1].partition("\n")[0]
        raise FanfoldError(f"The resource {resource.name!r} could not be made: {summary}") from error


def _first_error(produced: Produced | BaseException) -> BaseException | None:
    failures = [produced] if isinstance(produced, BaseException) else produced
    return next((failure for failure in failures if isinstance(failure, BaseException)), None)


def _finish(execution: Execution, produced: Produced | BaseException) -> Produced | BaseException:
    """Run the finishers. The first that raises fails a call which had succeeded."""
    error = _first_error(produced)
    if isinstance(error, Invalid):
        error = error.__cause__ or error  # so that an answer which failed validation is asked afresh
    execution.protections += 1
    try:
        for finisher in execution.finishers:
            try:
                finisher(error)
            except BaseException as raised:
                if not isinstance(produced, BaseException):
                    produced = error = raised
    finally:
        execution.protections -= 1
    return produced
