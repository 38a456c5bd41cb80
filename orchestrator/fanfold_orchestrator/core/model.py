"""Run state in memory. Each class mirrors a table: its `init` fields are the columns, described in the migration."""

from dataclasses import dataclass, field
from typing import Any, Literal

from fanfold_schemas.envelopes import LetterClass
from fanfold_schemas.graph import GraphSpec, NodeSpec
from fanfold_schemas.statuses import Status

VisitState = Literal["open", "succeeded", "skipped", "routed", "unevaluated", "cancelled"]
ItemState = Literal[
    "parked", "ready", "running", "delayed", "waiting", "held", "succeeded", "failed", "discarded", "unevaluated",
    "cancelled",
]  # fmt: skip
Chore = Literal["cancel", "pause", "resume"]

LIVE_STATES: tuple[ItemState, ...] = ("parked", "ready", "running", "delayed", "waiting", "held")
LANE_HOLDING_STATES: tuple[ItemState, ...] = ("ready", "running", "delayed")


@dataclass(slots=True, eq=False)
class Item:
    visit: int
    index: int
    state: ItemState
    key: str
    input: bytes
    queued_at: float
    position: str | None = None
    lane: str | None = None
    attempt: int = 0
    failures: int = 0
    losses: int = 0
    redrives: int = 0
    partition: int = -1
    leads: bool = False
    output: bytes | None = None
    error: str | None = None
    reason: str | None = None
    letter: int | None = None
    unanswered: list[int] | None = None
    serial: int | None = None
    heard: int | None = None
    worker: str | None = None
    due_at: float | None = None
    started_at: float | None = None
    seconds: float | None = None

    stored: bool = field(init=False, default=False)
    only_succeeded: bool = field(init=False, default=False)
    """Its first step's success is all that has changed, so a narrower update will do."""


@dataclass(slots=True, eq=False)
class Visit:
    id: int
    run_id: str
    generation: int
    node: str
    number: int
    sequence: int
    kind: str
    consumer: str
    data: int
    priority: int
    turn: float
    started_at: float
    state: VisitState = "open"
    cleared: bool = False
    carry: int | None = None
    arguments: dict[str, str] = field(default_factory=dict)
    output: bytes | None = None
    label: str | None = None
    route: str | None = None
    error: str | None = None
    signals: list[dict[str, Any]] = field(default_factory=list)
    digest: str = ""
    source: bytes | None = None
    upstream: int | None = None
    streaming: bool = False
    part: int = 0
    cursor: int = 0
    drained: bool = True
    total: int | None = 0
    made: int = 0
    parked: int = 0
    ready: int = 0
    running: int = 0
    delayed: int = 0
    waiting: int = 0
    held: int = 0
    succeeded: int = 0
    failed: int = 0
    discarded: int = 0
    unevaluated: int = 0
    cancelled: int = 0
    calls: int = 0
    retries: int = 0
    streak: int = 0
    press_on: bool = False
    halted: bool = False
    chore: Chore | None = None
    chore_cursor: int = -1
    queue: str | None = None
    ended_at: float | None = None

    stored: bool = field(init=False, default=False)
    owner: "Generation" = field(init=False, repr=False)
    spec: NodeSpec = field(init=False, repr=False)
    items: dict[int, Item] = field(init=False, default_factory=dict, repr=False)
    """Those that are loaded, by index."""
    read_ahead: tuple[list[str], list[bytes]] | None = field(init=False, default=None, repr=False)
    """The keys and elements of the source's current part."""

    @property
    def live(self) -> int:
        return self.parked + self.ready + self.running + self.delayed + self.waiting + self.held


@dataclass(slots=True, eq=False)
class Generation:
    run_id: str
    number: int
    graph: str
    input: bytes
    started_by: str
    created_at: float
    shadow: bool = False
    base: int | None = None
    scope: dict[str, Any] | None = None
    effects: Literal["keep", "redo"] | None = None
    parent_step: str | None = None
    parent_generation: int | None = None
    output: bytes | None = None
    status: Status = "running"
    reason: str = ""
    paused: bool = False
    halt: str | None = None
    ending: Literal["failed", "cancelled"] | None = None
    undo: bool = False
    concurrency: dict[str, int] = field(default_factory=dict)
    early: list[dict[str, Any]] = field(default_factory=list)
    reported: str | None = None
    released_at: float = 0.0
    ended_at: float | None = None

    stored: bool = field(init=False, default=False)
    run: "Run" = field(init=False, repr=False)
    spec: GraphSpec = field(init=False, repr=False)
    visits: list[Visit] = field(init=False, default_factory=list, repr=False)
    current: dict[str, Visit] = field(init=False, default_factory=dict, repr=False)
    """By node: its visit in this lap."""
    announced: Status | None = field(init=False, default=None)
    """The status that subscribers were last told."""
    saved: str = field(init=False, default="", repr=False)
    """Its columns as the store last wrote them."""

    def add(self, visit: Visit) -> None:
        visit.owner, visit.spec = self, self.spec.by_name[visit.node]
        self.visits.append(visit)
        self.run.visits[visit.id] = visit
        if not visit.cleared:
            self.current[visit.node] = visit

    def visits_to(self, node: str) -> list[Visit]:
        """Leaves out the laps in which it was skipped."""
        return [visit for visit in self.visits if visit.node == node and visit.number]


@dataclass(slots=True, eq=False)
class Run:
    id: str
    workflow: str
    traceparent: str
    created_at: float
    updated_at: float
    priority: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    parent: str | None = None
    root: str | None = None
    budget_dollars: float | None = None
    budget_tokens: int | None = None
    delivery: dict[str, Any] | None = None
    status: Status = "running"
    reason: str = ""
    generation: int = 0
    version: int = 0
    ended_at: float | None = None
    deleting: bool = False

    stored: bool = field(init=False, default=False)
    generations: dict[int, Generation] = field(init=False, default_factory=dict, repr=False)
    visits: dict[int, Visit] = field(init=False, default_factory=dict, repr=False)

    def add(self, generation: Generation, spec: GraphSpec) -> None:
        generation.run, generation.spec = self, spec
        self.generations[generation.number] = generation

    @property
    def current(self) -> Generation:
        return self.generations[self.generation or max(self.generations)]

    def live_generations(self) -> list[Generation]:
        return [generation for generation in self.generations.values() if generation.ended_at is None]


@dataclass(slots=True, eq=False)
class Letter:
    id: int
    consumer: str
    letter_class: LetterClass
    reason: str
    summary: str
    error: str
    run_id: str
    step_id: str
    traceparent: str
    origin: str
    record: bytes
    created_at: float
    root: str | None = None
    workflow: str = ""
    node: str = ""
    key: str = ""
    visit: int | None = None
    index: int | None = None
    redrives: int = 0
    closed_at: float | None = None
    action: str | None = None
    closed_by: str | None = None
    why: str | None = None


@dataclass(slots=True)
class Attempt:
    visit: int
    index: int
    attempt: int
    outcome: str
    error: str
    worker: str | None
    queued_at: float
    started_at: float | None
    ended_at: float


@dataclass(slots=True)
class Answer:
    """A row of `commands`."""

    id: str
    kind: str
    run_id: str | None
    sender: str
    why: str
    at: float
    refusal: str | None = None
    answer: dict[str, Any] = field(default_factory=dict)
