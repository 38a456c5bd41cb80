"""`Client` and `AsyncClient`: two faces on the same operations and queries."""

from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from fanfold.operations import control, deleting, planning, replaying, rerunning, triage, triggering, waiting
from fanfold.operations.backend import CONNECTIONS, Backend
from fanfold.operations.steps import Steps, finish, finish_async
from fanfold.operations.waiting import RunFailed, WaitTimeout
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


def _query(query: Callable[Concatenate[Session, P], T]) -> Callable[Concatenate[Backend, P], Steps[T]]:
    @wraps(query)
    def operation(backend: Backend, /, *args: P.args, **kwargs: P.kwargs) -> Steps[T]:
        return backend.read(lambda session: query(session, *args, **kwargs))

    return operation


def _sync(operation: Callable[Concatenate[Backend, P], Steps[T]]) -> Callable[Concatenate["Client", P], T]:
    @wraps(operation)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(operation(self.backend, *args, **kwargs))

    return method


def _async(
    operation: Callable[Concatenate[Backend, P], Steps[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @wraps(operation)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await finish_async(operation(self.backend, *args, **kwargs), self._threads)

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

    trigger = _sync(triggering.trigger)
    trigger_many = _sync(triggering.trigger_many)
    wait = _sync(waiting.wait)
    run = _sync(waiting.run)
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
    rerun = _sync(rerunning.rerun)
    rerun_many = _sync(rerunning.rerun_many)
    replay = _sync(replaying.replay)
    delete = _sync(deleting.delete)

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
    plan_rerun = _sync(_query(planning.plan_rerun))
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

    trigger = _async(triggering.trigger)
    trigger_many = _async(triggering.trigger_many)
    wait = _async(waiting.wait)
    run = _async(waiting.run)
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
    rerun = _async(rerunning.rerun)
    rerun_many = _async(rerunning.rerun_many)
    replay = _async(replaying.replay)
    delete = _async(deleting.delete)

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
    plan_rerun = _async(_query(planning.plan_rerun))
    diff = _async(_query(diffs.diff))
    export_diff = _async(_query(diffs.export_diff))
    stats = _async(_query(stat_queries.stats))
