"""Stand-ins for nodes, effects and resources."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fanfold.queries.common import not_found
from fanfold_consumers.app import RESOURCE_MARK, App, Binding, Handler, Resource
from fanfold_consumers.effects import Effect
from fanfold_consumers.errors import Interrupt
from fanfold_consumers.handler.invocation import Invoker
from fanfold_consumers.step.execution import Execution, current_execution
from fanfold_schemas.errors import FanfoldError


class TimedOut(Interrupt):
    """Give it as a stub, or raise it from one, and the step ends as if its `timeout` had run out."""

    kind = "timeout"


@dataclass(frozen=True)
class InTurn:
    answers: tuple[Any, ...]


def in_turn(first: Any, *later: Any) -> InTurn:
    """Values or exceptions for successive calls, counted for each item. The last one stands from then on."""
    return InTurn((first, *later))


def _is_exception(value: Any) -> bool:
    return isinstance(value, BaseException) or (isinstance(value, type) and issubclass(value, BaseException))


def is_function(stub: Any) -> bool:
    return callable(stub) and not _is_exception(stub)


class Answers:
    """What a stub that is no function gives, call by call."""

    def __init__(self, stub: Any) -> None:
        self._answers = stub.answers if isinstance(stub, InTurn) else (stub,)
        self._given: Counter[tuple[str, str]] = Counter()

    def next(self, run_id: str, key: str) -> Any:
        answer = self._answers[min(self._given[run_id, key], len(self._answers) - 1)]
        self._given[run_id, key] += 1
        if not _is_exception(answer):
            return answer
        return answer() if isinstance(answer, type) else answer.with_traceback(None)

    def for_step(self) -> Any:
        execution = _execution()
        answer = self.next(execution.ids.run_id, execution.key)
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def for_batch(self) -> list[Any]:
        execution = _execution()
        return [self.next(execution.ids.run_id, step["key"]) for step in execution.work["steps"]]


def _execution() -> Execution:
    execution = current_execution.get()
    assert execution is not None
    return execution


class Stubs:
    """`app` is a copy in which the stubbed nodes have their stand-ins."""

    def __init__(self, app: App, stubs: Mapping[Any, Any]) -> None:
        self.app = replace(app, handlers=dict(app.handlers))
        self._effects: dict[object, Callable[[dict[str, Any]], Any]] = {}
        self._resources: dict[Resource, Any] = {}
        named = _by_name(app)
        for given, stub in stubs.items():
            for target in _targets(named, given):
                if isinstance(target, Handler):
                    self.app.handlers[target.workflow, target.node] = _stubbed_handler(target, stub)
                elif isinstance(target, Resource):
                    self._resources[target] = stub
                else:
                    self._effects[target.function] = _stubbed_effect(target, stub)
                    if target.undoer:  # what was never made must not be undone for real
                        self._effects[target.undoer] = lambda arguments: None

    def install(self, invoker: Invoker) -> None:
        invoker.services.shared["effects.stubs"] = self._effects
        invoker.resources.made.update(self._resources)
        for binder in invoker.binders.values():
            real = [effect for effect in binder.handler.effects if effect.function not in self._effects]
            binder.resources = _resources_of(replace(binder.handler, effects=tuple(real)))


def _resources_of(handler: Handler) -> list[Resource]:
    own = [binding.resource for binding in handler.bindings if binding.resource]
    return [*own, *(resource for effect in handler.effects for resource in effect.resources)]


def _by_name(app: App) -> dict[str, set[Any]]:
    named: defaultdict[str, set[Any]] = defaultdict(set)
    for (workflow, node), handler in app.handlers.items():
        if not node.startswith("@"):
            named[node].add(handler)
            named[f"{workflow}.{node}"].add(handler)
            for part in (*handler.effects, *_resources_of(handler)):
                named[part.name].add(part)
    return dict(named)


def _targets(named: dict[str, set[Any]], given: Any) -> set[Any]:
    if isinstance(given, str):
        found = named.get(given, set())
        if len(found) > 1:
            raise FanfoldError(f"{given!r} names several things. Stub the function itself, or 'WORKFLOW.NODE'.")
    else:
        wanted = getattr(given, RESOURCE_MARK, given)
        everything = set().union(*named.values())
        found = {one for one in everything if wanted is (one.function if isinstance(one, Handler) else one)}
    if not found:
        remedy = "Answer a wait with signals=, and stub a child run through its own nodes."
        name = str(getattr(given, "__name__", given))
        raise not_found("handler, effect or resource", name, [one for one in named if one != name], remedy)
    return found


def _taken(stub: Callable[..., Any], offered: list[str], owner: str, renamed: int = 0) -> list[str]:
    """Which of `offered` the stub takes. Its first `renamed` parameters are not looked at."""
    parameters = list(inspect.signature(stub).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return offered
    for parameter in parameters[renamed:]:
        if parameter.name not in offered and parameter.default is parameter.empty:
            raise FanfoldError(
                f"The stub of {owner!r} takes {parameter.name!r}. It may take: {', '.join(offered) or 'nothing'}."
            )
    return [parameter.name for parameter in parameters[renamed:] if parameter.name in offered]


def _stubbed_handler(handler: Handler, stub: Any) -> Handler:
    if not is_function(stub):
        answers = Answers(stub)
        return replace(
            handler, function=answers.for_batch if handler.batch else answers.for_step, bindings=(), effects=()
        )
    offered = {binding.name: binding for binding in handler.bindings if binding.kind != "item"}
    bindings = [binding for binding in handler.bindings if binding.kind == "item"]
    first = next(iter(inspect.signature(stub).parameters.values()), None)
    if first is None or first.kind not in (first.VAR_POSITIONAL, first.VAR_KEYWORD):
        offered.setdefault("ctx", Binding("ctx", "context"))
        bindings = [replace(item, name=first.name) for item in bindings if first and first.name not in offered]
    bindings += (offered[name] for name in _taken(stub, list(offered), handler.node, len(bindings)))
    return replace(handler, function=stub, bindings=tuple(bindings), effects=())


def _stubbed_effect(effect: Effect[Any], stub: Any) -> Callable[[dict[str, Any]], Any]:
    function = stub if is_function(stub) else Answers(stub).for_step
    if inspect.iscoroutinefunction(function) and not effect.function.is_async:
        raise FanfoldError(f"The effect {effect.name!r} is a plain def, so its stub must be one too.")
    names = _taken(function, list(effect.function.signature.parameters), effect.name)

    def call(arguments: dict[str, Any]) -> Any:
        return function(**{name: arguments[name] for name in names})

    async def call_async(arguments: dict[str, Any]) -> Any:
        result = call(arguments)
        return await result if inspect.isawaitable(result) else result

    return call_async if effect.function.is_async else call
