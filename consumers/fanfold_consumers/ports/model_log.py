"""Where model calls are recorded. The record also serves as their cache, and holds their budgets and limits."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypedDict

from fanfold_consumers.concurrency.bridge import Bridge
from fanfold_consumers.ports.quotas import Quota, RequestSize, Reservation


class CallFacts(TypedDict):
    """A row of `model_calls` without its bodies, and the estimates that a budget counts if its usage is unknown."""

    run_id: str
    node: str
    key: str
    id: str
    root: str
    cause: str | None
    generation: int
    workflow: str
    visit: int
    step_id: str
    traceparent: str
    url: str
    model: str
    status: int | None
    error: str | None
    cached: bool
    source: str | None
    input_tokens: int | None
    output_tokens: int | None
    cost: float | None
    started_at: float
    seconds: float
    content_type: str
    cache_key: str | None
    estimated_tokens: int
    estimated_cost: float


class CallRecord(NamedTuple):
    facts: CallFacts
    request: bytes
    response: bytes


class CallLookup(NamedTuple):
    """What a call asks before it is sent. Without a `cache_key`, it asks only about the budget."""

    root: str
    consumer: str
    run_id: str
    key: str
    cache_key: str | None
    replayed: int | None
    """The generation that is being replayed."""


class RecordedAnswer(NamedTuple):
    id: str
    model: str
    content_type: str
    response: bytes


class LookupResult(NamedTuple):
    budget_dollars: float | None = None
    budget_tokens: int | None = None
    spent_dollars: float = 0.0
    spent_tokens: int = 0
    rejections: int = 0
    """How many answers to this request a handler has failed on."""
    answer: RecordedAnswer | None = None


class ModelLog(Protocol):
    async def look_up(self, bridge: Bridge, lookup: CallLookup) -> LookupResult: ...

    def is_unlimited(self, root: str, consumer: str) -> bool:
        """Whether the run was just seen to have no budget, so that a call need not look it up."""

    async def record(self, bridge: Bridge, record: CallRecord) -> None:
        """Returns once the call is durable."""

    def reject(self, run_id: str, cache_keys: Sequence[str], ids: Sequence[str]) -> None:
        """Stop serving these answers from the cache, and any older ones to the same requests. This blocks."""

    def reserve(self, quota: Quota, consumer: str, kind: object, size: RequestSize) -> Reservation:
        """Join the queue for a quota. Calls of one `kind` are expected to use about as many tokens as each other."""

    async def slow_down(self, bridge: Bridge, consumer: str, seconds: float, reason: str) -> bool:
        """Hold back every call of the consumer, in all workers. False if this log holds back no calls."""

    def paused_for(self, consumer: str) -> float:
        """The seconds that are left of the consumer's slowdown; 0 or less if it has none."""

    def note_answer(self, consumer: str) -> None:
        """A provider has answered one of the consumer's calls."""

    def last_answer_at(self, consumer: str) -> float:
        """When that last happened in this process, on the monotonic clock; 0 if it never did."""
