"""`@effect`, and what a call of one does inside and outside a step."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast, overload

from fanfold_consumers.effects import simulated
from fanfold_consumers.effects.calling import EffectMethods, call_directly
from fanfold_consumers.effects.definition import Definition
from fanfold_consumers.effects.functions import Function
from fanfold_consumers.effects.intents import Intent
from fanfold_consumers.effects.making import make, make_async
from fanfold_consumers.step.execution import current_execution
from fanfold_schemas.errors import WorkflowError

R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class Effect(Definition, Generic[R]):
    """Call it as you would its function, with `key=` if one step makes it more than once."""

    def undo(self, function: F) -> F:
        """Declare how to take it back. This may take any of the effect's parameters, `result` and `ctx`."""
        self.undoer = self._companion("undo", self.undoer, function)
        return function

    def update(self, function: F) -> F:
        """Declare what a rerun does when the arguments have changed. This takes the new ones, and may take `previous`.

        It may also take `result`, and return another.
        """
        self.updater = self._companion("update", self.updater, function)
        return function

    def _companion(self, role: str, declared: Function | None, function: Callable[..., Any]) -> Function:
        if declared is not None:
            raise WorkflowError(f"The effect {self.name!r} already has the {role} {declared.name!r}. Remove one.")
        if role == "update" and function is self:  # as with an upsert
            return self.function
        if isinstance(function, Effect):
            raise WorkflowError(
                f"The {role} of {self.name!r} is the effect {function.name!r}, and an {role} cannot make an effect. "
                "Give it a plain function."
            )
        return Function(function)

    def __call__(self, *args: Any, key: object = None, **kwargs: Any) -> R:
        function = self.function
        if function.supplied and (
            len(args) > len(function.adapters) or any(isinstance(each, EffectMethods) for each in args)
        ):  # the caller has passed what Fanfold would, as a unit test does
            args, kwargs = (), inspect.signature(function.call).bind_partial(*args, **kwargs).arguments
        given = {name: kwargs.pop(name) for name in function.supplied if name in kwargs}
        if key is not None and "key" in function.parameters:
            kwargs["key"] = key
        try:
            bound = function.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None
        bound.apply_defaults()

        execution = current_execution.get()
        if execution is None:
            return cast(R, call_directly(function, bound.arguments | given))
        intent = Intent(execution, self, bound.arguments, bound.arguments.get("key", key))
        if execution.services.database is None:
            return cast(R, simulated.make(intent, given))
        return cast(R, make_async(intent) if function.is_async else make(intent))


class _Decorator:
    def __init__(self, **options: Any) -> None:
        self._options = options

    def __call__(self, function: Callable[..., R]) -> Effect[R]:
        declared: Effect[R] = Effect(Function(function), **self._options)
        functools.update_wrapper(declared, function, updated=())
        return declared


@overload
def effect(function: Callable[..., R], /) -> Effect[R]: ...


@overload
def effect(
    *, idempotent: bool = False, manual: str | None = None, keep: str | None = None, transactional: bool = False
) -> _Decorator: ...


def effect(
    function: Callable[..., R] | None = None,
    /,
    *,
    idempotent: bool = False,
    manual: str | None = None,
    keep: str | None = None,
    transactional: bool = False,
) -> Effect[R] | _Decorator:
    """Declare a function that changes the world, so that it happens once however often its step runs.

    Give it an `undo`, or `manual="what a person must do"` to undo it, or `keep="why it stays"`. An `idempotent` effect
    is safe to call again with the same `ctx.idempotency_key`. A `transactional` one takes a psycopg connection, and
    commits together with its record.
    """
    decorator = _Decorator(idempotent=idempotent, manual=manual, keep=keep, transactional=transactional)
    return decorator if function is None else decorator(function)
