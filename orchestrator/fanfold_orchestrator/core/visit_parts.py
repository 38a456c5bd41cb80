"""The parts of a `Visit`, one for each of its concerns. Their fields are columns of `visits`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from fanfold_schemas.errors import Cause
from fanfold_schemas.provenance import UNKNOWN_CODE

BulkAction = Literal["cancel", "pause", "resume"]


@dataclass(slots=True)
class ItemCounts:
    """How many items are in each state, so that a join is a comparison and nothing scans the items."""

    made: int = 0
    parked: int = 0
    ready: int = 0
    running: int = 0
    delayed: int = 0
    deferred: int = 0
    waiting: int = 0
    held: int = 0
    succeeded: int = 0
    failed: int = 0
    discarded: int = 0
    unevaluated: int = 0
    cancelled: int = 0
    calls: int = 0
    """In flight: one for each running item, or for each batch of them."""
    woken: int = 0
    """Children in line for a place, apart from those that are parked."""
    retries: int = 0
    unchanged: int = 0
    """Of those that have succeeded, the ones that a refresh kept."""

    @property
    def live(self) -> int:
        return self.parked + self.ready + self.running + self.delayed + self.deferred + self.waiting + self.held


@dataclass(slots=True)
class ItemSource:
    """Where a fan-out's items come from, and how far that has been read."""

    value: bytes | None = field(default=None, metadata={"column": "source"})
    """A list."""
    upstream: int | None = None
    """Or the visit to another fan-out."""
    streaming: bool = False
    """That visit was still open when this one began, so its outputs are taken in the order of their success."""
    carry: int | None = None
    """The earlier visit whose unchanged items a rerun of single items takes over."""
    sample: dict[str, Any] | None = None
    """If it takes a sample: the `parts` of the list that have been gone through, how many elements they are made `of`,
    and the `picks` among those."""
    basis: int | None = None
    """Or the one whose unchanged items a refresh keeps. It is also the visit's `data` if it kept all at once."""
    part: int = 0
    cursor: int = 0
    drained: bool = True
    total: int | None = 0

    read_ahead: tuple[list[str], list[bytes]] | None = field(init=False, default=None, repr=False)
    """The keys and elements of the list's current part."""


@dataclass(slots=True)
class VisitResult:
    """What a visit has come to so far."""

    output: bytes | None = None
    label: str | None = None
    route: str | None = None
    error: str | None = None
    """Of the item that failed or was held last."""
    cause: Cause | None = None
    failure: str | None = None
    """The error of the item that failed last, whatever has been held since."""
    signals: list[dict[str, Any]] = field(default_factory=list)
    digest: str = ""
    """Of a fan-out's outputs, if a wait's question arises from them."""
    ordering: str = ""
    """Likewise, of the order of its items."""
    code: str = UNKNOWN_CODE
    """What all its successes are signed with, if it has a handler and may skip unchanged items."""
    corrected: int = 0
    """Which of the run's corrections last gave one of its items an input or an output by hand."""
    timer: bool = False
    """It is a wait that needs no answer."""
    deadline: float | None = None
    """When a wait times out. Unlike its item's timer, this outlives the generation."""


@dataclass(slots=True)
class Breaker:
    """The circuit breaker that stops a fan-out from beginning more items when nearly all of them fail."""

    streak: int = 0
    """Failed attempts since the last success."""
    overridden: bool = field(default=False, metadata={"column": "breaker_overridden"})
    """A person has resumed the run in spite of it."""
    child_halted: bool = False
    """A child run has halted, so no more are started until a resume."""


@dataclass(slots=True)
class QueueEntry:
    """A visit's place in line for dispatch."""

    priority: int
    turn: float
    """When it was last served, or `queues.FIRST_TURN` while it has lost steps to send."""
    queue: str | None = None
    """None while it has nothing to dispatch."""
    bulk_action: BulkAction | None = None
    """What is being done to all its items, a page of them in each transaction."""
    bulk_cursor: int = -1
    stands_aside: bool = False
    """No worker fits its version, or its run needs a place, so it has given up its concurrency keys."""
