"""One model call, whatever carries it: look for its answer, wait for its turn, check the budget, record it."""

import itertools
import math
import os
import random
import shlex
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from fanfold_consumers.errors import Halted, Interrupt, Stopped
from fanfold_consumers.models.blame import Answered, blamed
from fanfold_consumers.models.prices import Price, Usage, cost_of
from fanfold_consumers.models.quotas import Quota, Size, Ticket
from fanfold_consumers.models.store import Facts, Question, Record, Recorded, Slowdown, Standing, Store, reject
from fanfold_consumers.models.tracing import report_span
from fanfold_consumers.models.waiting import Waits
from fanfold_consumers.step.execution import Execution
from fanfold_schemas.ids import digest
from fanfold_schemas.limits import bounded

NOTHING = Usage(0, 0)
"""What a cached or a refused call uses."""

_FENCE_SECONDS = 0.5


class TooLarge(Interrupt):
    """A request that no amount of waiting lets through."""

    kind = "rejected"


class Subject(NamedTuple):
    """What is asked, free of credentials."""

    digest: str
    body: bytes
    model: str = ""
    url: str = ""
    size: Size | None = None
    """None for a model that is not behind HTTP."""


class Step:
    """The model calls of one execution."""

    def __init__(self, execution: Execution) -> None:
        self.execution = execution
        self.answers: list[Answered] = []
        self.loose_ends: dict[object, Callable[[], None]] = {}
        """What to record at the end of the step, unless it is taken out before."""
        self.failures: dict[str, Exception] = {}
        """By request: the error that an SDK's own retry gets again."""
        self._holders: dict[tuple[str, int], object] = {}

    @staticmethod
    def of(execution: Execution) -> "Step":
        new = Step(execution)
        step: Step = execution.local.setdefault("models", new)
        if step is new:
            execution.finishers.append(step._finish)
        return step

    @property
    def effects_made(self) -> int:
        return int(self.execution.local.get("effects_made", 0))

    @property
    def is_retry(self) -> bool:
        return not self.execution.ids.step_id.endswith(".1")

    def take_place(self, request: str, call: object) -> int:
        """Numbers identical requests. A failed call frees its number for the next."""
        return next(n for n in itertools.count() if self._holders.setdefault((request, n), call) is call)

    def free_place(self, request: str, place: int) -> None:
        self._holders.pop((request, place), None)

    def _finish(self, error: BaseException | None) -> None:
        for tie_up in list(self.loose_ends.values()):
            tie_up()
        execution = self.execution
        if error is None or execution.replay or execution.fenced:
            return
        # Most of a batch's answers are for items that did not fail. Its retry holds only those that did.
        if len(execution.work["steps"]) > 1 and not self.is_retry:
            return
        if bad := blamed(error, self.answers, self.effects_made):
            keys, ids = [answer.cache_key for answer in bad], [answer.id for answer in bad]
            execution.query(lambda session: reject(session, execution.ids.run_id, keys, ids))


class Call:
    def __init__(
        self,
        execution: Execution,
        waits: Waits,
        subject: Subject,
        quota: Quota | None = None,
        prices: Mapping[str, Price] | None = None,
    ) -> None:
        self.execution = execution
        self.waits = waits
        self.subject = subject
        self.step = Step.of(execution)
        self.store = Store.of(execution.services)
        self.consumer = execution.handler.consumer
        self._quota = quota
        self._prices = prices or {}
        self._ticket: Ticket | None = None
        self._standing: Standing | None = None
        self._rejections = 0
        self._place = 0
        self._cache_key: str | None = None
        self._started_at, self._asked_at = time.time(), time.monotonic()

    @property
    def seconds(self) -> float:
        return time.time() - self._started_at

    async def recall(self) -> Recorded | None:
        """The recorded answer, if there is one."""
        execution, work = self.execution, self.execution.work
        execution.check_fence()
        if execution.handler.cache:
            self._place = self.step.take_place(self.subject.digest, object())
            # An item may be in another batch next time, so batches share the node's answers.
            item = None if execution.handler.batch else execution.key
            self._cache_key = digest(work["node"], work["visit"], item, self.subject.digest, self._place)
            if execution.replay or execution.handler.batch or work["generation"] > 1 or self.step.is_retry:
                self._standing = await self._ask(self._cache_key)
                self._rejections = self._standing.rejections
                if answer := self._standing.answer:
                    await self._reuse(answer)
                    return answer
        if execution.replay:
            raise Stopped("The replay would need a new model call. To pay for one, use fanfold rerun.")
        return None

    async def admit(self) -> Standing:
        """Wait, off the clock, until the call may be made."""
        with self.execution.clock_stopped():
            try:
                while True:
                    await self._sit_out_slowdown()
                    await self._wait_for_quota()
                    standing, self._standing = self._standing or await self.standing(), None
                    self.check_budget(standing)
                    if self.store.paused_for(self.consumer) <= 0:
                        break
                    self._withdraw()
                self.execution.check_fence()
            except BaseException:
                self._withdraw()
                raise
        self._started_at = time.time()
        return standing

    async def standing(self) -> Standing:
        if self.store.is_unlimited(self.execution.root_run_id, self.consumer):
            return Standing()
        return await self._ask(None)

    def check_budget(self, standing: Standing) -> None:
        dollars, tokens = standing.budget_dollars, standing.budget_tokens
        if dollars is not None and standing.spent_dollars >= dollars:
            more = math.ceil(200 * standing.spent_dollars) / 100 or 1
            raise self.halt(f"The run has reached its budget of ${dollars:g}. Raise it", f" --budget {more:.2f}usd")
        if tokens is not None and standing.spent_tokens >= tokens:
            more = 2 * standing.spent_tokens or 100_000
            raise self.halt(f"The run has reached its budget of {tokens:,} tokens. Raise it", f" --budget {more}tokens")
        if dollars is not None and self.subject.size and self.cost(NOTHING) is None:
            model = self.subject.model
            raise self.halt(
                f"The run has a budget in dollars, and the price of {model!r} is unknown. Give it in dollars per "
                f"million tokens, as fanfold.http_client(prices={{{model!r}: fanfold.Price(input=..., output=...)}}), "
                "deploy, and go on"
            )

    def halt(self, message: str, options: str = "") -> Halted:
        return Halted(f"{message} with: fanfold resume {shlex.quote(self.execution.root_run_id)}{options}")

    def cost(self, usage: Usage, model: str = "") -> float | None:
        names = tuple(name for name in (model, self.subject.model) if name)
        return cost_of(usage, names, self.subject.url, self._prices)

    async def slow_down(self, seconds: float, reason: str) -> None:
        """Hold back every call of this consumer, in all workers."""
        self.store.pause(self.consumer, seconds)
        with self.execution.clock_stopped():
            await self.waits.ask(self.store.slowdowns, Slowdown(self.consumer, seconds, bounded(reason, 500)))

    def give_up(self) -> None:
        """There will be no answer."""
        self.step.free_place(self.subject.digest, self._place)

    async def record(
        self,
        usage: Usage | None,
        *,
        cost: float | None = None,
        model: str = "",
        status: int | None = None,
        error: str | None = None,
        response: bytes = b"",
        content_type: str = "",
    ) -> None:
        """Make the call durable. Without an `error`, `response` is the answer."""
        facts = self._facts(model or self.subject.model)
        facts["status"], facts["content_type"] = status, bounded(content_type, 200)
        if usage is NOTHING:
            cost = 0.0
        elif usage and cost is None and self.subject.url:
            cost = self.cost(usage, model)
        facts["cost"] = cost
        if usage:
            facts["input_tokens"], facts["output_tokens"] = usage.input_tokens, usage.output_tokens
            if self._quota and self._ticket:
                self.store.pacer(self._quota).settle(self._ticket, usage)
        elif self.subject.size:
            guess = self.subject.size.guess()
            facts["estimated_tokens"], facts["estimated_cost"] = guess.tokens, self.cost(guess, model) or 0.0
        self._ticket = None
        if error is None:
            facts["cache_key"] = self._cache_key
            self.store.answered_at[self.consumer] = time.monotonic()
        else:
            facts["error"] = bounded(error)
        await self._write(Record(facts, b"" if status == 429 else self.subject.body, response))
        if error is None:
            self._hand_over(facts["id"], cached=False)

    async def _reuse(self, answer: Recorded) -> None:
        facts = self._facts(answer.model)
        facts.update({"cached": True, "source": answer.id, "input_tokens": 0, "output_tokens": 0, "cost": 0.0})
        facts["status"], facts["content_type"] = 200 if self.subject.url else None, answer.content_type
        await self._write(Record(facts, b"", b""))
        self._hand_over(answer.id, cached=True)

    async def _write(self, record: Record) -> None:
        report_span(record.facts)
        with self.execution.clock_stopped():
            await self.waits.ask(self.store.records, record)

    def _hand_over(self, call_id: str, cached: bool) -> None:
        if self._cache_key:
            times = self._asked_at, time.monotonic()
            answer = Answered(call_id, self._cache_key, cached, self._rejections, *times, self.step.effects_made)
            self.step.answers.append(answer)

    def _facts(self, model: str) -> Facts:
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
            "visit": int(ids.step_id.partition(".")[0]),
            "step_id": ids.step_id,
            "traceparent": ids.traceparent,
            "url": self.subject.url,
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

    async def _ask(self, cache_key: str | None) -> Standing:
        execution = self.execution
        replayed = execution.work["generation"] if execution.replay else None
        question = Question(
            execution.root_run_id, self.consumer, execution.ids.run_id, execution.key, cache_key, replayed
        )
        with execution.clock_stopped():
            return await self.waits.ask(self.store.questions, question)

    async def _sit_out_slowdown(self) -> None:
        while (pause := self.store.paused_for(self.consumer)) > 0:
            self._standing = None
            # Calls come back one by one, so that the first new refusal holds back the rest.
            end = time.monotonic() + pause + random.uniform(0, min(max(pause, 0.5), 10))
            while (left := end - time.monotonic()) > 0:
                self.execution.check_fence()
                await self.waits.sleep(min(left, _FENCE_SECONDS))

    async def _wait_for_quota(self) -> None:
        quota, size = self._quota, self.subject.size
        if quota is None or size is None:
            return
        if quota.tokens_per_minute and size.input_tokens > quota.tokens_per_minute:
            raise TooLarge(
                f"A request of about {size.input_tokens:,} tokens can never fit the quota {quota.name!r} of "
                f"{quota.tokens_per_minute:,.0f} a minute. Split the input, or raise the quota."
            )
        self._standing = None
        self._ticket = self.store.pacer(quota).enqueue(
            self.consumer, (self.execution.handler, self.subject.model), size
        )
        granted = self.waits.future(self._ticket.granted)
        while not await self.waits.done_within(granted, _FENCE_SECONDS):
            self.execution.check_fence()
        granted.result()

    def _withdraw(self) -> None:
        if self._quota and self._ticket:
            self.store.pacer(self._quota).withdraw(self._ticket)
            self._ticket = None
