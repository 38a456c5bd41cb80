"""Which step a model call belongs to. A new thread starts with no context, so it would not know."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from fanfold_consumers.step.execution import Execution, current_execution, running_executions
from fanfold_consumers.step.resources import is_making_resource
from fanfold_schemas.errors import WorkflowError

_submitter: ContextVar[Execution | None] = ContextVar("fanfold_submitter", default=None)
_forked_from_step = False


def calling_step() -> Execution | None:
    return None if _forked_from_step else current_execution.get() or _submitter.get()


def may_have_lost_its_step() -> bool:
    """Whether a caller that is in no step may be working for one."""
    if _forked_from_step:
        return True
    is_main = threading.current_thread() is threading.main_thread()
    return bool(running_executions) and not is_main and not is_making_resource()


def stepless(address: str) -> WorkflowError:
    if _forked_from_step:
        where, fix = "a process that a handler forked", 'Call the model from the handler, or use isolate="process".'
    else:
        where = "a thread or a task that belongs to no step"
        fix = "Use a ThreadPoolExecutor, or start the thread with target=contextvars.copy_context().run."
    return WorkflowError(
        f"A POST to {address} came from {where}, so it could not be counted or held to a budget. {fix} "
        "If that URL runs no model, list it in http_client(other_endpoints=...)."
    )


@functools.cache
def follow_thread_pools() -> None:
    """Have what a step submits to any `ThreadPoolExecutor` make its model calls under that step."""
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def submit_for_step(pool: ThreadPoolExecutor, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        execution = calling_step()
        return submit(pool, functools.partial(_work_for, execution, job) if execution else job, *args, **kwargs)

    ThreadPoolExecutor.submit = submit_for_step  # type: ignore[method-assign,assignment]


def _work_for(execution: Execution, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _submitter.set(execution)
    try:
        return job(*args, **kwargs)
    finally:
        _submitter.reset(token)


def _note_fork() -> None:
    """The threads that record calls, and their connections, stay with the parent."""
    global _forked_from_step
    _forked_from_step = _forked_from_step or bool(running_executions)


os.register_at_fork(after_in_child=_note_fork)
