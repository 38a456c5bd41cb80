"""A call's share of its run's budget, which is reserved before the call and given back when its cost is on record."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from fanfold_schemas.errors import Cause


class Amount(NamedTuple):
    dollars: float = 0.0
    tokens: float = 0.0


class Forecast(NamedTuple):
    """What a call will use."""

    ceiling: Amount
    """The most, with room for what its request does not show."""
    likely: Amount
    at_limit: Amount | None
    """If it writes all that its request allows. None if that states no limit."""


class BudgetRequest(NamedTuple):
    root: str
    forecast: Callable[[], Forecast] | None
    """Called when its turn comes, since calls that end meanwhile improve it. None only asks if anything is left."""
    can_wait: bool = True
    """False if waiting would hold up the very calls that it waits for."""


class BudgetHold(Protocol):
    decided: Future[Cause | None]
    """Done when the call may be sent, or with the reason why the run must stop."""

    def release(self) -> None:
        """The call's cost is on record, or it will not be sent."""

    def stall(self) -> None:
        """The call cannot end until another gets its share, so nothing must wait for it."""
