"""`Client` and `AsyncClient`: two faces on the same operations and queries."""

from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from fanfold.client import completion, control, deletion, replays, rerun_plans, reruns, triage, triggers
from fanfold.client.backend import CONNECTIONS, Backend
from fanfold.client.completion import RunFailed, WaitTimeout
from fanfold.client.operation import Operation, run_async, run_sync
from fanfold.presentation.calls import as_async_call, as_call
from fanfold.presentation.messages import errors_worded
from fanfold.queries import diffs
from fanfold.queries import effects as effect_queries
from fanfold.queries import items as item_queries
from fanfold.queries import letters as letter_queries
from fanfold.queries import runs as run_queries
from fanfold.queries import stats as stat_queries
from fanfold.queries import waits as wait_queries
from fanfold_foundation.postgres import Session
from fanfold_foundation.settings import Settings
from fanfold_schemas.durations import Duration, seconds

__all__ = ["AsyncClient", "Client", "RunFailed", "WaitTimeout"]

P = ParamSpec("P")
T = TypeVar("T")


def _query(query: Callable[Concatenate[Session, P], T]) -> Callable[Concatenate[Backend, P], Operation[T]]:
    @wraps(query)
    def operation(backend: Backend, /, *args: P.args, **kwargs: P.kwargs) -> Operation[T]:
        return backend.read(lambda session: query(session, *args, **kwargs))

    return operation


def _sync(operation: Callable[Concatenate[Backend, P], Operation[T]]) -> Callable[Concatenate["Client", P], T]:
    @wraps(operation)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with errors_worded(as_call):
            return run_sync(operation(self.backend, *args, **kwargs))

    return method


def _async(
    operation: Callable[Concatenate[Backend, P], Operation[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @wraps(operation)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with errors_worded(as_async_call):
            return await run_async(operation(self.backend, *args, **kwargs), self._threads)

    return method


class Client:
    """Starts, drives and inspects runs. It is thread-safe, and connects when it is first used.

    Without `settings` it reads the environment, and starts the local servers if that names none. `patience` is how
    long a call waits for Postgres, Kafka or the orchestrator before it raises `Unavailable`.
    """

    def __init__(self, settings: Settings | None = None, *, patience: Duration = 60) -> None:
        self.backend = Backend(settings, seconds(patience))

    def close(self) -> None:
        self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    trigger = _sync(triggers.trigger)
    trigger_many = _sync(triggers.trigger_many)
    wait = _sync(completion.wait)
    run = _sync(completion.run)
    signal = _sync(control.signal)
    pause = _sync(control.pause)
    resume = _sync(control.resume)
    cancel = _sync(control.cancel)
    tune = _sync(control.tune)
    pause_consumer = _sync(control.pause_consumer)
    resume_consumer = _sync(control.resume_consumer)
    redrive = _sync(triage.redrive)
    resolve = _sync(triage.resolve)
    discard = _sync(triage.discard)
    resolve_effect = _sync(triage.resolve_effect)
    rerun = _sync(reruns.rerun)
    rerun_many = _sync(reruns.rerun_many)
    replay = _sync(replays.replay)
    delete = _sync(deletion.delete)

    get = _sync(_query(run_queries.get))
    runs = _sync(_query(run_queries.runs))
    run_counts = _sync(_query(run_queries.run_counts))
    run_ids = _sync(_query(run_queries.run_ids))
    run_input = _sync(_query(run_queries.run_input))
    output = _sync(_query(run_queries.output))
    items = _sync(_query(item_queries.items))
    item = _sync(_query(item_queries.item))
    waits = _sync(_query(wait_queries.waits))
    letters = _sync(_query(letter_queries.letters))
    letter = _sync(_query(letter_queries.letter))
    letter_groups = _sync(_query(letter_queries.letter_groups))
    dlq_status = _sync(_query(letter_queries.dlq_status))
    effects = _sync(_query(effect_queries.effects))
    plan_rerun = _sync(_query(rerun_plans.plan_rerun))
    diff = _sync(_query(diffs.diff))
    export_diff = _sync(_query(diffs.export_diff))
    stats = _sync(_query(stat_queries.stats))


class AsyncClient:
    """`Client`, with coroutines. A call that is waiting holds neither a thread nor a connection."""

    def __init__(self, settings: Settings | None = None, *, patience: Duration = 60) -> None:
        self.backend = Backend(settings, seconds(patience))
        self._threads = ThreadPoolExecutor(CONNECTIONS, "fanfold-client")

    async def close(self) -> None:
        import asyncio

        await asyncio.to_thread(self._threads.shutdown)
        await asyncio.to_thread(self.backend.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    trigger = _async(triggers.trigger)
    trigger_many = _async(triggers.trigger_many)
    wait = _async(completion.wait)
    run = _async(completion.run)
    signal = _async(control.signal)
    pause = _async(control.pause)
    resume = _async(control.resume)
    cancel = _async(control.cancel)
    tune = _async(control.tune)
    pause_consumer = _async(control.pause_consumer)
    resume_consumer = _async(control.resume_consumer)
    redrive = _async(triage.redrive)
    resolve = _async(triage.resolve)
    discard = _async(triage.discard)
    resolve_effect = _async(triage.resolve_effect)
    rerun = _async(reruns.rerun)
    rerun_many = _async(reruns.rerun_many)
    replay = _async(replays.replay)
    delete = _async(deletion.delete)

    get = _async(_query(run_queries.get))
    runs = _async(_query(run_queries.runs))
    run_counts = _async(_query(run_queries.run_counts))
    run_ids = _async(_query(run_queries.run_ids))
    run_input = _async(_query(run_queries.run_input))
    output = _async(_query(run_queries.output))
    items = _async(_query(item_queries.items))
    item = _async(_query(item_queries.item))
    waits = _async(_query(wait_queries.waits))
    letters = _async(_query(letter_queries.letters))
    letter = _async(_query(letter_queries.letter))
    letter_groups = _async(_query(letter_queries.letter_groups))
    dlq_status = _async(_query(letter_queries.dlq_status))
    effects = _async(_query(effect_queries.effects))
    plan_rerun = _async(_query(rerun_plans.plan_rerun))
    diff = _async(_query(diffs.diff))
    export_diff = _async(_query(diffs.export_diff))
    stats = _async(_query(stat_queries.stats))
