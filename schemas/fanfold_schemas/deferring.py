"""The value of `defer`, on a node or on a run. It is kept as seconds: how long a call may wait for its batch."""

from typing import Annotated

from pydantic import BeforeValidator

from fanfold_schemas.durations import Duration, seconds
from fanfold_schemas.errors import FanfoldError, Refused

DeferLike = bool | Duration
"""True, False, or how long a call may wait for its batch before it is made at the ordinary price."""

UNHURRIED = 36500 * 86400.0
"""What True stands for. False is 0."""


def patience_of(given: object) -> float:
    if isinstance(given, bool):
        return UNHURRIED if given else 0.0
    try:
        return min(seconds(given if isinstance(given, Duration) else repr(given)), UNHURRIED)
    except FanfoldError:
        raise Refused(f"{given!r} cannot say how to defer. Give True, False, or a duration such as '6h'.") from None


def combined_patience(of_node: float | None, of_run: float | None) -> float:
    """A node that says False is never deferred. Otherwise either can ask for it, and the shorter wait holds."""
    return 0.0 if of_node == 0 else min(filter(None, (of_node, of_run)), default=0.0)


def _validated(given: object) -> float:
    try:
        return patience_of(given)
    except Refused as error:
        raise ValueError(error.message) from None


Patience = Annotated[float, BeforeValidator(_validated)]
