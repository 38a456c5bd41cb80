"""Whether a budget has room for a call."""

from dataclasses import dataclass
from typing import Literal

from fanfold_consumers.ports.budgets import Amount, Forecast
from fanfold_schemas.causes.models import DollarBudgetReached, TokenBudgetReached
from fanfold_schemas.errors import Cause

_MOST_SPENT = 1.02
_LEAST_SPENT = 0.9


@dataclass
class Account:
    """A budget, and what stands against it in all workers."""

    root: str
    budget: tuple[float | None, int | None]
    """Dollars and tokens."""
    spent: Amount
    held: Amount
    calls: int
    """How many calls are under way that will give back what they do not use."""

    def decide(self, forecast: Forecast | None, can_wait: bool) -> Cause | Literal["go", "wait"]:
        """Calls go together while their ceilings fit. After that they go one at a time, so that the budget is used."""
        fits = True
        for unit, limit in enumerate(self.budget):
            if limit is not None:
                if self.spent[unit] >= limit:
                    return self._reached(unit, self.spent[unit], 0)
                most = self.spent[unit] + self.held[unit] + (forecast.ceiling[unit] if forecast else 0)
                fits = fits and most <= limit
        if fits or forecast is None:
            return "go"
        if self.calls and can_wait:
            return "wait"
        for unit, limit in enumerate(self.budget):
            taken = self.spent[unit] + self.held[unit]
            if limit is not None and not _fits_alone(forecast, unit, taken, limit):
                return self._reached(unit, taken, (forecast.at_limit or forecast.likely)[unit])
        return "go"

    def refusal_near_the_end(self, likely: Amount) -> Cause | None:
        """For calls that will not all fit, once enough of the budget has been used."""
        for unit, limit in enumerate(self.budget):
            if limit is not None and limit * _LEAST_SPENT <= self.spent[unit] > limit - likely[unit]:
                return self._reached(unit, self.spent[unit], 0)
        return None

    def hold(self, amount: Amount, calls: int = 1) -> None:
        self.held = Amount(self.held.dollars + amount.dollars, self.held.tokens + amount.tokens)
        self.calls += calls

    def _reached(self, unit: int, spent: float, needed: float) -> Cause:
        dollars, tokens = self.budget
        if unit == 0:
            return DollarBudgetReached(self.root, dollars or 0, spent, needed)
        return TokenBudgetReached(self.root, tokens or 0, round(spent), round(needed))


def _fits_alone(forecast: Forecast, unit: int, taken: float, limit: float) -> bool:
    if taken < limit and taken + (forecast.at_limit or forecast.likely)[unit] <= limit * _MOST_SPENT:
        return True
    # Neither a generous limit on output nor a guess may leave much of the budget unused.
    return taken < limit * _LEAST_SPENT and (forecast.at_limit is None or taken + forecast.likely[unit] <= limit)
