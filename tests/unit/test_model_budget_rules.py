"""The rule that admits calls to a budget, played against calls that end in any order."""

import random

import pytest

from fanfold_consumers.models.budget_rules import Account
from fanfold_consumers.models.estimator import Estimator
from fanfold_consumers.ports.budgets import Amount, Forecast
from fanfold_consumers.ports.quotas import RequestSize


def play(budget, slots, next_call, chance):
    """`next_call` gives a request's size and the tokens that it will read and write. Returns what was spent."""
    estimator, spent, under_way, waiting, most_at_once = Estimator(), 0, [], next_call(), 0
    while True:
        size = waiting[0]
        likely, most = estimator.likely(size), estimator.ceiling(size)
        forecast = Forecast(Amount(0, sum(most)), Amount(0, sum(likely)), Amount(0, likely[0] + most[1]))
        held = Amount(0, sum(ceiling for _, ceiling in under_way))
        verdict = Account("run", (None, budget), Amount(0, spent), held, len(under_way)).decide(forecast, True)
        if verdict == "go" and len(under_way) < slots:
            under_way.append((waiting, forecast.ceiling.tokens))
            waiting, most_at_once = next_call(), max(most_at_once, len(under_way))
        elif under_way:
            call, _ = under_way.pop(chance.randrange(len(under_way)))
            estimator.learn(*call)
            spent += sum(call[1:])
        else:
            return spent, most_at_once


CALLS = {
    "they write all that they may": lambda chance: (RequestSize(500, 1000), 500, 1000),
    "they write far less": lambda chance: (RequestSize(500, 100_000), 500, chance.randint(1, 500)),
    "some have a token for each byte": lambda chance: (RequestSize(2000, 100), chance.choice([1500, 8000]), 100),
    "they name a file": lambda chance: (RequestSize(20, 100), chance.randint(1000, 9000), 100),
    "reasoning passes the limit": lambda chance: (RequestSize(20, 10), 20, chance.randint(10, 5000)),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", CALLS)
def test_a_budget_is_held_and_used(kind, seed):
    chance, budget = random.Random(seed), 600_000
    spent, most_at_once = play(budget, 2000, lambda: CALLS[kind](chance), chance)
    assert 0.9 * budget <= spent <= 1.02 * budget
    assert most_at_once > 3


def test_a_first_call_that_may_cost_more_than_the_whole_budget_is_not_made():
    forecast = Forecast(Amount(9, 0), Amount(5, 0), Amount(5, 0))
    refusal = Account("run", (1.0, None), Amount(), Amount(), 0).decide(forecast, True)
    assert str(refusal).endswith("It has spent $0, and the next call may cost $5.")
    assert [remedy.options["budget"] for remedy in refusal.remedies()] == ["10.00usd"]


def test_each_limit_holds_by_itself():
    forecast = Forecast(Amount(0.1, 100), Amount(0.1, 100), None)

    def verdict(spent, calls):
        return Account("run", (1.0, 1000), spent, Amount(), calls).decide(forecast, True)

    assert [verdict(Amount(0.5, 910), calls) for calls in (0, 1)] == ["go", "wait"]
    assert verdict(Amount(0.5, 950), 0).needed == 100, "with no limit on output, it is judged by what is likely"
    assert [verdict(spent, 1).code for spent in (Amount(1, 0), Amount(0, 1000))] == [
        "dollar_budget_reached", "token_budget_reached",
    ]  # fmt: skip
