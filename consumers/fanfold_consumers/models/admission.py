"""A call's wait for its turn: until a slowdown is over, its budget has room, and its quota allows."""

import random
import time
from functools import lru_cache

from fanfold_consumers.concurrency.bridge import Bridge, in_event_loop
from fanfold_consumers.errors import Halted, Interrupt
from fanfold_consumers.models import hand_backs
from fanfold_consumers.models.estimator import Estimator
from fanfold_consumers.models.policy import CallPolicy
from fanfold_consumers.models.prices import Price, TokenUsage
from fanfold_consumers.models.step_calls import StepCalls
from fanfold_consumers.models.summary import RequestSummary
from fanfold_consumers.ports.budgets import Amount, BudgetHold, BudgetRequest, Forecast
from fanfold_consumers.ports.model_log import RunLimits, Slowdown
from fanfold_consumers.ports.quotas import RequestSize, Reservation
from fanfold_schemas.causes.models import PriceUnknown

_FENCE_SECONDS = 0.5
_UNSIZED = RequestSize(0, None)
_GUESSED_PRICE = Price(10, 10)
"""Only for the ceiling of a call of which nothing is known yet."""


class TooLarge(Interrupt):
    """A request that no amount of waiting lets through."""

    kind = "rejected"


@lru_cache(maxsize=4096)
def _estimator(*_kind: str) -> Estimator:
    return Estimator()


def target_name(request: RequestSummary) -> str:
    """What a slowdown applies to. Providers limit each model apart, and a handler may fall back to another."""
    return f"{request.url[:500]} {request.model}" if request.is_known else "/".join(request.url.split("/")[:3])


class CallAdmission:
    """What it is granted stays reserved until `settle` or `withdraw`."""

    def __init__(self, step: StepCalls, bridge: Bridge, request: RequestSummary, policy: CallPolicy) -> None:
        self._step, self._bridge, self._request, self._policy = step, bridge, request, policy
        self._execution = execution = step.execution
        self._log = execution.services.model_log
        self._size = request.size or _UNSIZED
        work = execution.work
        self._estimator = _estimator(
            execution.services.worker_id, work["workflow"], work["node"], request.model, request.url
        )
        self._hold: BudgetHold | None = None
        self._reservation: Reservation | None = None
        self.limits = RunLimits()

    async def wait(self, gives_up_at: float) -> Slowdown | None:
        """None when the call may go, or else the slowdown that lasts beyond `gives_up_at`."""
        execution, log, target = self._execution, self._log, target_name(self._request)
        root, consumer = execution.root_run_id, execution.handler.consumer
        try:
            while True:
                self.limits = log.known_limits(root, consumer) or await log.limits(self._bridge, root, consumer)
                if slowdown := log.slowdown(consumer, target):
                    if slowdown.until > gives_up_at:
                        return slowdown
                    await self._wait_out(slowdown, gives_up_at)
                    continue
                if self.limits.has_budget and not self._request.is_free:
                    await self._wait_for_budget()
                await self._wait_for_quota()
                if not log.slowdown(consumer, target):
                    execution.check_fence()
                    return None
                self.withdraw()
        except BaseException:
            self.withdraw()
            raise

    def name_hold(self, name: str) -> None:
        """Its share of the budget now lasts until the handler has got on with something."""
        if self._hold:
            self._step.holds[self._hold] = name

    def settle(
        self, usage: TokenUsage | None, charged: TokenUsage | None, dollars: float | None, job: str | None
    ) -> None:
        """The call is on record. `charged` is its usage or an estimate, if it was answered."""
        if usage and self._reservation:
            self._reservation.settle(usage.input_tokens, usage.output_tokens)
        if charged and self._hold:
            estimator = self._estimator
            estimator.learn(self._size, charged.input_tokens, charged.output_tokens)
            estimator.learn_excess((dollars or 0) - self._amount(*estimator.seen_ceiling(self._size)).dollars)
            estimator.lacks_price = usage is not None and dollars is None
        if job:  # its estimate is likely to fall, which is worth waiting for
            self.name_hold(job)
            self._hold = None
        self.keep_turn()
        self.withdraw()

    def keep_turn(self) -> None:
        """Give nothing back to the quota."""
        self._reservation = None

    def withdraw(self) -> None:
        if self._reservation:
            self._reservation.withdraw()
        if self._hold:
            self._step.release(self._hold)
        self._reservation = self._hold = None

    async def _wait_out(self, slowdown: Slowdown, gives_up_at: float) -> None:
        # With jitter, so that if the provider still refuses, the first call to find out holds back the rest.
        jitter = random.uniform(0, min(max(slowdown.until - time.monotonic(), 0.5), 10))
        while (left := min(slowdown.until + jitter, gives_up_at) - time.monotonic()) > 0:
            self._execution.check_fence()
            await self._bridge.sleep(min(left, _FENCE_SECONDS))

    async def _wait_for_budget(self) -> None:
        request, step, root = self._request, self._step, self._execution.root_run_id
        if self.limits.has_dollar_budget and request.size and self._lacks_price():
            endpoint = "" if request.is_known else request.url[:500]
            raise Halted(PriceUnknown(root, request.price_name[:200], True, endpoint))
        # An open stream, say, ends only when the handler reads it, and the handler is now waiting here.
        for hold in [hold for hold, name in list(step.holds.items()) if name]:
            hold.stall()
        can_wait = not (self._bridge.blocking and in_event_loop())
        self._hold = hold = self._log.hold_budget(BudgetRequest(root, self._forecast, can_wait))
        step.holds[hold] = None
        if refusal := await self._bridge.result(hold.decided, self._execution.check_fence):
            raise Halted(refusal)

    def _lacks_price(self) -> bool:
        """An unknown endpoint needs a price once it shows itself a model's, by naming one or by reporting usage."""
        request = self._request
        if not (request.is_known or request.model or self._estimator.lacks_price):
            return False
        return request.estimated_cost(TokenUsage(1, 1), self._policy.prices) is None

    def _forecast(self) -> Forecast:
        estimator, size = self._estimator, self._size
        most, likely = estimator.ceiling(size), estimator.likely(size)
        ceiling = self._amount(*most, None if estimator.has_learned else _GUESSED_PRICE)
        expected, extra = self._amount(*likely), estimator.excess_dollars
        at_limit = None if size.max_output_tokens is None else self._amount(likely[0], most[1])
        return Forecast(ceiling._replace(dollars=ceiling.dollars + extra), expected, at_limit)

    def _amount(self, input_tokens: float, output_tokens: float, guess: Price | None = None) -> Amount:
        usage = TokenUsage(round(input_tokens), round(output_tokens))
        if not self.limits.has_dollar_budget:
            return Amount(0.0, usage.tokens)
        dollars = self._request.estimated_cost(usage, self._policy.prices) if self._request.size else None
        return Amount((guess.of(usage) if guess else 0.0) if dollars is None else dollars, usage.tokens)

    async def _wait_for_quota(self) -> None:
        quota, size, execution = self._policy.quota, self._request.size, self._execution
        if quota is None or size is None or hand_backs.take_turn(self._step):
            return
        if quota.tokens_per_minute and size.input_tokens > quota.tokens_per_minute:
            raise TooLarge(
                f"A request of about {size.input_tokens:,} tokens can never fit the quota {quota.name!r} of "
                f"{quota.tokens_per_minute:,.0f} a minute. Split the input, or raise the quota."
            )
        kind = execution.handler, self._request.model
        self._reservation = self._log.reserve(quota, execution.handler.consumer, kind, size)
        await self._bridge.result(self._reservation.granted, execution.check_fence)
