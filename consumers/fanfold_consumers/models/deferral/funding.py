"""How many deferred calls a budget has room for. A batch holds their share from its submission to its end."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from fanfold_consumers.models.budget_rules import Account
from fanfold_consumers.models.estimator import Estimator
from fanfold_consumers.models.prices import Price, TokenUsage
from fanfold_consumers.models.summary import RequestSummary
from fanfold_consumers.ports.budgets import Amount, Forecast
from fanfold_consumers.ports.quotas import RequestSize
from fanfold_schemas.errors import Cause


class Funding(NamedTuple):
    calls: int = 0
    """How many, from the first, may be submitted."""
    ceiling: Amount = Amount()
    refusal: Cause | None = None


@lru_cache(maxsize=1024)
def estimator_of(_queue: str) -> Estimator:
    return Estimator()


def forecast(
    estimator: Estimator, kind: RequestSummary, prices: Mapping[str, Price], size: RequestSize, is_open_ended: bool
) -> Forecast:
    """Only an open-ended call has the margin for surprises, which keeps the first batch of such calls small."""

    def amount(input_tokens: float, output_tokens: float) -> Amount:
        usage = TokenUsage(round(input_tokens), round(output_tokens))
        return Amount(kind.estimated_cost(usage, prices) or 0.0, usage.tokens)

    most, likely = estimator.ceiling(size) if is_open_ended else estimator.seen_ceiling(size), estimator.likely(size)
    ceiling, at_limit = amount(*most), None if size.max_output_tokens is None else amount(likely[0], most[1])
    return Forecast(ceiling._replace(dollars=ceiling.dollars + estimator.excess_dollars), amount(*likely), at_limit)


def fund(account: Account, forecasts: Sequence[Forecast], has_batches: bool) -> Funding:
    """A batch that is under way gives back what it does not use, so a part of the calls does not go beside it."""
    likely = Amount(*map(sum, zip(*(each.likely for each in forecasts), strict=True)))
    # Each further round may take a day, and would be smaller than the last.
    if not account.calls and (refusal := account.refusal_near_the_end(likely)):
        return Funding(refusal=refusal)
    held_before, count = account.held, 0
    for each in forecasts:
        verdict = account.decide(each, can_wait=True)
        if verdict != "go":
            if isinstance(verdict, Cause) and not count:
                return Funding(refusal=verdict)
            if has_batches:
                return Funding()
            break
        account.hold(each.ceiling)
        count += 1
    return Funding(count, Amount(account.held.dollars - held_before.dollars, account.held.tokens - held_before.tokens))
