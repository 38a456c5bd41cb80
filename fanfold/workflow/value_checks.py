"""Checks of one option's value. Each returns the value in its usual form, or raises `WorkflowError`."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from fanfold.workflow.refusals import errors_about, suggest
from fanfold_schemas.durations import Duration, seconds
from fanfold_schemas.errors import WorkflowError


def whole_number(value: object, least: int = 1, most: int = 2**31 - 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise WorkflowError(f"{value!r} is not allowed. Give a whole number from {least} to {most:,}.")
    return value


def duration(value: object) -> float:
    return seconds(value if isinstance(value, Duration) and not isinstance(value, bool) else repr(value))


def positive_duration(value: object) -> float:
    if not (total := duration(value)) or total > timedelta(days=36500).total_seconds():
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
    with errors_about(f"{option}="):
        return None if value is None else check(value)


text = instance_of(str, "a string")
flag = instance_of(bool, "True or False")


def one_or_several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)
