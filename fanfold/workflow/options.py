"""What can be said about a node or a consumer, and which values are allowed."""

import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Any, Literal, TypedDict, Unpack

from fanfold.workflow.refusals import about, check_name, suggest
from fanfold.workflow.scope import F, Scope
from fanfold.workflow.sources import Events, check_source
from fanfold_schemas import limits
from fanfold_schemas.durations import Duration, seconds
from fanfold_schemas.errors import WorkflowError
from fanfold_schemas.graph import RetrySpec

NodeRef = str | Callable[..., Any]
"""A node's name, or its function."""


def whole(value: object, least: int = 1, most: int = 2**31 - 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise WorkflowError(f"{value!r} is not allowed. Give a whole number from {least} to {most:,}.")
    return value


def pause(value: object) -> float:
    return seconds(value if isinstance(value, Duration) and not isinstance(value, bool) else repr(value))


def period(value: object) -> float:
    if not (total := pause(value)) or total > timedelta(days=36500).total_seconds():
        raise WorkflowError(f"{value!r} is not allowed. Give more than zero and at most 100 years, or leave it out.")
    return total


def instance_of(kind: Any, remedy: str) -> Callable[[Any], Any]:
    def check(value: object) -> object:
        if not isinstance(value, kind) or value == "":
            raise WorkflowError(f"{value!r} is not allowed. Give {remedy}.")
        return value

    return check


def one_of(*choices: str) -> Callable[[Any], Any]:
    def check(value: object) -> object:
        if value not in choices:
            raise WorkflowError(f"{value!r} is not allowed. {suggest(value, choices)}")
        return value

    return check


def checked(option: str, value: object, check: Callable[[Any], Any]) -> Any:
    with about(f"{option}="):
        return None if value is None else check(value)


text = instance_of(str, "a string")
flag = instance_of(bool, "True or False")


@dataclass(frozen=True)
class Retry:
    """`attempts` counts the first one. Pauses start at `backoff`, grow by `factor`, and are jittered."""

    attempts: int = 3
    backoff: Duration = "1s"
    factor: float = 2
    max_backoff: Duration = "1m"

    def spec(self) -> RetrySpec:
        if not isinstance(self.factor, int | float) or not 1 <= self.factor < math.inf:
            raise WorkflowError(f"factor={self.factor!r} is not allowed. Give a number of at least 1.")
        return RetrySpec(whole(self.attempts), pause(self.backoff), float(self.factor), pause(self.max_backoff))


@dataclass(frozen=True)
class Redrive:
    """An `exhausted` dead letter may be redriven `limit` times. With `after`, that happens by itself."""

    limit: int = 3
    after: Duration | None = None

    def __post_init__(self) -> None:
        with about("Redrive"):
            whole(self.limit, least=0)
            checked("after", self.after, pause)


def check_stewardship(owner: object, respond_within: object, redrive: object) -> None:
    checked("owner", owner, text)
    checked("respond_within", respond_within, period)
    checked("redrive", redrive, instance_of(Redrive, "a fanfold.Redrive"))


class _Calling(TypedDict, total=False):
    name: str | None
    retry: Retry | None
    timeout: Duration | None
    deadline: Duration | None
    effects: Sequence[Any] | None
    cache: bool
    isolate: Literal["process"] | None


class SubscriberOptions(_Calling, total=False):
    start: Literal["earliest", "latest"]
    retain: Duration | None


@dataclass(frozen=True)
class Subscriber:
    source: Events | str
    options: dict[str, Any]
    function: Callable[..., Any]
    scope: Scope


@dataclass(frozen=True)
class Consumer:
    """A group with its own work topic and DLQ. What it leaves out, it inherits from the workflow."""

    name: str
    _: KW_ONLY
    owner: str | None = None
    respond_within: Duration | None = None
    partitions: int | None = None
    slots: int | None = None
    """Calls at a time in one worker."""
    external: bool = False
    """A program that is not a Fanfold worker serves it."""
    redrive: Redrive | None = None
    subscribers: dict[str, Subscriber] = field(default_factory=dict, init=False, repr=False, hash=False)
    module: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "module", sys._getframe(2).f_globals.get("__name__", "__main__"))
        check_name(self.name, "consumer")
        with about(f"Consumer {self.name!r}"):
            check_stewardship(self.owner, self.respond_within, self.redrive)
            checked("partitions", self.partitions, whole)
            checked("slots", self.slots, whole)
            checked("external", self.external, flag)

    def subscribe(self, source: Events | str, /, **options: Unpack[SubscriberOptions]) -> Callable[[F], F]:
        """Call a function for each of a workflow's events, or for each JSON record on the topic of that name."""
        with about(f"Consumer {self.name!r}"):
            check_source(source)

        def declare(function: F) -> F:
            name = str(options.get("name") or getattr(function, "__name__", repr(function)))
            with about(f"Consumer {self.name!r}, subscriber {name!r}"):
                if self.external:
                    raise WorkflowError("No worker serves an external consumer. Have its program read the topic.")
                if not callable(function):
                    raise WorkflowError("Only a function can be a handler. To name the subscriber, use name=.")
                if name in self.subscribers:
                    raise WorkflowError("It is declared twice. Rename one, or give one a name=.")
                self.subscribers[name] = Subscriber(
                    source, normalised("subscriber", options), function, Scope(function)
                )
            return function

        return declare


class _Placing(TypedDict, total=False):
    after: NodeRef | Sequence[NodeRef] | None
    max_visits: int | None
    on_max_visits: NodeRef | None


class _Failing(_Placing, total=False):
    on_error: NodeRef | None


class _Continuing(TypedDict, total=False):
    then: NodeRef | None


class _Labelled(TypedDict, total=False):
    label: str | None


class _Handling(_Failing, _Calling, total=False):
    consumer: Consumer | str | None


class TaskOptions(_Handling, _Continuing, total=False):
    pass


class DecisionOptions(_Handling, _Labelled, total=False):
    pass


class ChildOptions(_Failing, _Continuing, total=False):
    key: str | None
    concurrency: int | None
    per_key: tuple[str, int] | None
    tolerate: int | str | None


class FanoutOptions(_Handling, ChildOptions, total=False):
    batch: int | None


class WaitOptions(_Placing, _Continuing, _Labelled, total=False):
    payload: Any
    show: NodeRef | None
    edges: Mapping[str, NodeRef] | None
    count: int | None
    timeout: Duration | None
    on_timeout: NodeRef | None


_node = instance_of((str, Callable), "a node's function or its name")


def _several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _edges(value: object) -> dict[str, NodeRef]:
    if not isinstance(value, Mapping) or not value or not all(isinstance(label, str) for label in value):
        raise WorkflowError(f"{value!r} is not allowed. Map string labels to nodes, as in {{'ok': 'save', 'no': END}}.")
    return {label: _node(target) for label, target in value.items()}


def _consumer(value: object) -> object:
    if not isinstance(value, Consumer):
        check_name(value, "consumer")
    return value


def _isolate(value: object) -> bool:
    if value != "process":
        raise WorkflowError(f"{value!r} is not allowed. Give 'process', or leave it out.")
    return True


def _per_key(value: object) -> tuple[str, int]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise WorkflowError(f"{value!r} is not allowed. Give a field and a limit, as in ('tenant', 5).")
    return text(value[0]), whole(value[1])


def _tolerate(value: object) -> tuple[int, float]:
    if isinstance(value, int):
        return whole(value, least=0), 0.0
    share = re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", str(value))
    if not share or float(share[1]) > 100:
        raise WorkflowError(f"{value!r} is not allowed. Give a number of items such as 5, or a share such as '1%'.")
    return 0, float(share[1]) / 100


_CHECKS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("over", "show", "then", "on_error", "on_timeout", "on_max_visits"), _node),
    **dict.fromkeys(("max_visits", "concurrency", "count"), whole),
    **dict.fromkeys(("timeout", "deadline", "retain"), period),
    **dict.fromkeys(("name", "label", "key"), text),
    "after": lambda value: tuple(map(_node, _several(value))),
    "batch": lambda value: whole(value, most=limits.BATCH),
    "cache": flag,
    "consumer": _consumer,
    "edges": _edges,
    "effects": _several,
    "isolate": _isolate,
    "payload": lambda value: value,
    "per_key": _per_key,
    "retry": lambda value: instance_of(Retry, "a fanfold.Retry, as in Retry(attempts=4)")(value).spec(),
    "start": one_of("earliest", "latest"),
    "tolerate": _tolerate,
}

_ALLOWED = {
    "task": [*TaskOptions.__annotations__],
    "decision": [*DecisionOptions.__annotations__, "edges"],
    "fanout": [*FanoutOptions.__annotations__, "over"],
    "children": [*ChildOptions.__annotations__, "over"],
    "subscriber": [*SubscriberOptions.__annotations__],
    "wait": [*WaitOptions.__annotations__],
}


def normalised(kind: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, checked, with durations in seconds."""
    for option in options:
        if option not in _ALLOWED[kind]:
            raise WorkflowError(f"It has no option {option!r}. {suggest(option, _ALLOWED[kind])}")
    given = {option: checked(option, value, _CHECKS[option]) for option, value in options.items() if value is not None}
    for option in ("edges", "over"):
        if kind != "wait" and option in _ALLOWED[kind] and option not in given:
            raise WorkflowError(f"It needs {option}=.")
    for option, needed in (("on_timeout", "timeout"), ("on_max_visits", "max_visits"), ("label", "edges")):
        if option in given and needed not in given:
            raise WorkflowError(f"{option}= does nothing without {needed}=. Add that, or leave it out.")
    if "edges" in given and "then" in given:
        raise WorkflowError("It has both edges= and then=. Keep one.")
    return given
