"""One model call, whatever carries it: look for its answer, wait for its turn, check the budget, record it."""

import os
import random
import time
from collections.abc import Mapping
from typing import NamedTuple

from fanfold_consumers.concurrency.bridge import Bridge
from fanfold_consumers.errors import Halted, Interrupt, Stopped
from fanfold_consumers.models.blame import UsedAnswer
from fanfold_consumers.models.prices import Price, TokenUsage, cost_of
from fanfold_consumers.models.spans import report_span
from fanfold_consumers.models.step_calls import StepCalls
from fanfold_consumers.ports.model_log import CallFacts, CallLookup, CallRecord, LookupResult, RecordedAnswer
from fanfold_consumers.ports.quotas import Quota, RequestSize, Reservation
from fanfold_consumers.step.execution import Execution
from fanfold_schemas.causes.models import DollarBudgetReached, PriceUnknown, ReplayNeedsCall, TokenBudgetReached
from fanfold_schemas.ids import digest
from fanfold_schemas.limits import bounded

NO_USAGE = TokenUsage(0, 0)
"""What a cached or a refused call uses."""

_FENCE_SECONDS = 0.5


class TooLarge(Interrupt):
    """A request that no amount of waiting lets through."""

    kind = "rejected"


class RequestSummary(NamedTuple):
    """What is asked of a model, without any credentials."""

    digest: str
    body: bytes
    model: str = ""
    url: str = ""
    size: RequestSize | None = None
    """None for a model that is not behind HTTP."""


class MeteredCall:
    def __init__(
        self,
        execution: Execution,
        bridge: Bridge,
        request: RequestSummary,
        quota: Quota | None = None,
        prices: Mapping[str, Price] | None = None,
    ) -> None:
        self.execution = execution
        self.bridge = bridge
        self.request = request
        self.step = StepCalls.of(execution)
        self.log = execution.services.model_log
        self.consumer = execution.handler.consumer
        self._quota = quota
        self._prices = prices or {}
        self._reservation: Reservation | None = None
        self._known: LookupResult | None = None
        """The cache's look-up also tells the budget, which saves a query unless the call then has to wait."""
        self._rejections = 0
        self._number = 0
        self._cache_key: str | None = None
        self._started_at, self._asked_at = time.time(), time.monotonic()

    @property
    def seconds(self) -> float:
        return time.time() - self._started_at

    async def recall(self) -> RecordedAnswer | None:
        """The recorded answer, if there is one."""
        execution, work = self.execution, self.execution.work
        execution.check_fence()
        if execution.handler.cache:
            self._number = self.step.take_number(self.request.digest)
            # An item may be in another batch next time, so batches share the node's answers.
            item = None if execution.handler.batch else execution.key
            self._cache_key = digest(work["node"], work["visit"], item, self.request.digest, self._number)
            if execution.replay or execution.handler.batch or work["generation"] > 1 or self.step.is_retry:
                self._known = await self._look_up(self._cache_key)
                self._rejections = self._known.rejections
                if answer := self._known.answer:
                    await self._reuse(answer)
                    return answer
        if execution.replay:
            raise Stopped(ReplayNeedsCall(execution.root_run_id))
        return None

    async def admit(self) -> LookupResult:
        """Wait, off the clock, until the call may be made."""
        with self.execution.clock_stopped():
            try:
                while True:
                    await self._wait_out_slowdown()
                    await self._wait_for_quota()
                    budget, self._known = self._known or await self.budget(), None
                    self.check_budget(budget)
                    if self.log.paused_for(self.consumer) <= 0:
                        break
                    self._withdraw()
                self.execution.check_fence()
            except BaseException:
                self._withdraw()
                raise
        self._started_at = time.time()
        return budget

    async def budget(self) -> LookupResult:
        if self.log.is_unlimited(self.execution.root_run_id, self.consumer):
            return LookupResult()
        return await self._look_up(None)

    def check_budget(self, budget: LookupResult) -> None:
        run_id, dollars, tokens = self.execution.root_run_id, budget.budget_dollars, budget.budget_tokens
        if dollars is not None and budget.spent_dollars >= dollars:
            raise Halted(DollarBudgetReached(run_id, dollars, budget.spent_dollars))
        if tokens is not None and budget.spent_tokens >= tokens:
            raise Halted(TokenBudgetReached(run_id, tokens, budget.spent_tokens))
        if dollars is not None and self.request.size and self.cost(NO_USAGE) is None:
            raise Halted(PriceUnknown(run_id, bounded(self.request.model, 200), over_http=True))

    def cost(self, usage: TokenUsage, model: str = "") -> float | None:
        names = tuple(name for name in (model, self.request.model) if name)
        return cost_of(usage, names, self.request.url, self._prices)

    async def slow_down(self, seconds: float, reason: str) -> bool:
        """Hold back every call of this consumer, in all workers. False if calls cannot be held back here."""
        with self.execution.clock_stopped():
            return await self.log.slow_down(self.bridge, self.consumer, seconds, bounded(reason, 500))

    def give_up(self) -> None:
        """The call has ended without an answer that can be used again."""
        self.step.free_number(self.request.digest, self._number)

    async def record(
        self,
        usage: TokenUsage | None,
        *,
        cost: float | None = None,
        model: str = "",
        status: int | None = None,
        error: str | None = None,
        response: bytes = b"",
        content_type: str = "",
    ) -> None:
        """Make the call durable. Without an `error`, `response` is the answer."""
        facts = self._facts(model or self.request.model)
        facts["status"], facts["content_type"] = status, bounded(content_type, 200)
        if usage is NO_USAGE:
            cost = 0.0
        elif usage and cost is None and self.request.url:
            cost = self.cost(usage, model)
        facts["cost"] = cost
        if usage:
            facts["input_tokens"], facts["output_tokens"] = usage.input_tokens, usage.output_tokens
            if self._reservation:
                self._reservation.settle(usage.input_tokens, usage.output_tokens)
        elif size := self.request.size:
            guess = TokenUsage(size.input_tokens, size.guessed_output_tokens)
            facts["estimated_tokens"], facts["estimated_cost"] = guess.tokens, self.cost(guess, model) or 0.0
        self._reservation = None
        if error is None:
            facts["cache_key"] = self._cache_key
            self.log.note_answer(self.consumer)
        else:
            facts["error"] = bounded(error)
        await self._write(CallRecord(facts, b"" if status == 429 else self.request.body, response))
        if error is None:
            self._note_use(facts["id"], cached=False)

    async def _reuse(self, answer: RecordedAnswer) -> None:
        facts = self._facts(answer.model)
        facts.update({"cached": True, "source": answer.id, "input_tokens": 0, "output_tokens": 0, "cost": 0.0})
        facts["status"], facts["content_type"] = 200 if self.request.url else None, answer.content_type
        await self._write(CallRecord(facts, b"", b""))
        self._note_use(answer.id, cached=True)

    async def _write(self, record: CallRecord) -> None:
        report_span(record.facts)
        with self.execution.clock_stopped():
            await self.log.record(self.bridge, record)

    def _note_use(self, call_id: str, cached: bool) -> None:
        if self._cache_key:
            times = self._asked_at, time.monotonic()
            answer = UsedAnswer(call_id, self._cache_key, cached, self._rejections, *times, self.execution.effects_made)
            self.step.answers.append(answer)

    def _facts(self, model: str) -> CallFacts:
        execution, work, ids = self.execution, self.execution.work, self.execution.ids
        return {
            "run_id": ids.run_id,
            "node": work["node"],
            "key": execution.key,
            "id": f"{time.time_ns() // 1000:014x}{os.urandom(6).hex()}",
            "root": execution.root_run_id,
            "cause": execution.facts.get("cause"),
            "generation": work["generation"],
            "workflow": work["workflow"],
            "visit": execution.step.visit,
            "step_id": ids.step_id,
            "traceparent": ids.traceparent,
            "url": self.request.url,
            "model": bounded(model, 200),
            "status": None,
            "error": None,
            "cached": False,
            "source": None,
            "input_tokens": None,
            "output_tokens": None,
            "cost": None,
            "started_at": self._started_at,
            "seconds": self.seconds,
            "content_type": "",
            "cache_key": None,
            "estimated_tokens": 0,
            "estimated_cost": 0.0,
        }

    async def _look_up(self, cache_key: str | None) -> LookupResult:
        execution = self.execution
        replayed = execution.work["generation"] if execution.replay else None
        lookup = CallLookup(
            execution.root_run_id, self.consumer, execution.ids.run_id, execution.key, cache_key, replayed
        )
        with execution.clock_stopped():
            return await self.log.look_up(self.bridge, lookup)

    async def _wait_out_slowdown(self) -> None:
        while (pause := self.log.paused_for(self.consumer)) > 0:
            self._known = None
            # With jitter, so that if the provider still refuses, the first call to find out holds back the rest.
            end = time.monotonic() + pause + random.uniform(0, min(max(pause, 0.5), 10))
            while (left := end - time.monotonic()) > 0:
                self.execution.check_fence()
                await self.bridge.sleep(min(left, _FENCE_SECONDS))

    async def _wait_for_quota(self) -> None:
        quota, size = self._quota, self.request.size
        if quota is None or size is None:
            return
        if quota.tokens_per_minute and size.input_tokens > quota.tokens_per_minute:
            raise TooLarge(
                f"A request of about {size.input_tokens:,} tokens can never fit the quota {quota.name!r} of "
                f"{quota.tokens_per_minute:,.0f} a minute. Split the input, or raise the quota."
            )
        self._known = None
        self._reservation = self.log.reserve(quota, self.consumer, (self.execution.handler, self.request.model), size)
        await self.bridge.result(self._reservation.granted, self.execution.check_fence)

    def _withdraw(self) -> None:
        if self._reservation:
            self._reservation.withdraw()
            self._reservation = None
