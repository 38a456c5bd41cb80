"""Why a model call was not made. `run_id` is the top of the run's tree, which holds the budget."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fanfold_schemas.errors import Cause, Remedy


@dataclass(frozen=True)
class DollarBudgetReached(Cause, code="dollar_budget_reached"):
    run_id: str
    budget: float
    spent: float
    needed: float = 0
    """What the next call may cost, if that is why the rest of the budget cannot be used."""

    def __str__(self) -> str:
        rest = f" It has spent ${self.spent:.4g}, and the next call may cost ${self.needed:.4g}." if self.needed else ""
        return f"The run has reached its budget of ${self.budget:g}.{rest}"

    def remedies(self) -> Iterator[Remedy]:
        doubled = math.ceil(200 * (self.spent + self.needed)) / 100 or 1
        yield Remedy("Raise it", "resume", self.run_id, budget=f"{doubled:.2f}usd")


@dataclass(frozen=True)
class TokenBudgetReached(Cause, code="token_budget_reached"):
    run_id: str
    budget: int
    spent: int
    needed: int = 0
    """What the next call may use, if that is why the rest of the budget cannot be used."""

    def __str__(self) -> str:
        rest = f" It has used {self.spent:,}, and the next call may use {self.needed:,}." if self.needed else ""
        return f"The run has reached its budget of {self.budget:,} tokens.{rest}"

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Raise it", "resume", self.run_id, budget=f"{2 * (self.spent + self.needed) or 100_000}tokens")


@dataclass(frozen=True)
class PriceUnknown(Cause, code="price_unknown"):
    """A budget in dollars cannot be held against a model that has no price."""

    run_id: str
    model: str
    over_http: bool
    """False if the handler reported the model's work through `ctx.usage`."""
    unknown_endpoint: str = ""
    """Where the request went, if that is not known to be a model's endpoint."""

    def __str__(self) -> str:
        if self.over_http:
            prices = f"{{{self.model!r}: fanfold.Price(input=..., output=...)}}"
            fix = f"Give it in dollars per million tokens, as fanfold.http_client(prices={prices})."
            if self.unknown_endpoint:
                fix += f" If {self.unknown_endpoint} runs no model, list it in other_endpoints= there instead."
        else:
            fix = "Pass cost= to ctx.usage (0 if it is free)."
        return f"The run has a budget in dollars, and the price of {self.model!r} is unknown. {fix}"

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Deploy that change, then go on", "resume", self.run_id)


@dataclass(frozen=True)
class NoCallRecorded(Cause, code="no_model_call_recorded"):
    """A run with a budget has ended, and nothing was counted against it."""

    def __str__(self) -> str:
        return (
            "The run had a budget, but no model call was recorded. If it called a model, that library is not using "
            "fanfold.http_client(), so the budget did not hold."
        )


@dataclass(frozen=True)
class OutOfCredit(Cause, code="out_of_credit"):
    run_id: str
    host: str
    message: str
    """The provider's own words."""

    def __str__(self) -> str:
        return f"The account at {self.host} is out of credit or quota ({self.message})."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Top it up, then go on", "resume", self.run_id)


@dataclass(frozen=True)
class ProviderKeepsRefusing(Cause, code="provider_keeps_refusing"):
    """A provider has asked for a longer wait than a worker gives it."""

    run_id: str
    host: str
    status: int
    refused_seconds: float
    pause_seconds: float
    message: str

    def __str__(self) -> str:
        return (
            f"{self.host} has answered nothing but {self.status} for {self.refused_seconds:.0f} s, "
            f"and wants a pause of {self.pause_seconds:.0f} s ({self.message})."
        )

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Go on when it can take calls again", "resume", self.run_id)


@dataclass(frozen=True)
class ReplayNeedsCall(Cause, code="replay_needs_model_call"):
    run_id: str

    def __str__(self) -> str:
        return "The replay would need a new model call."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Pay for one", "rerun", self.run_id)
