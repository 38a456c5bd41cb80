"""What one transaction knows, and all that it has decided to change."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fanfold_orchestrator.core.model import Answer, Attempt, Generation, Item, Letter, Run, Visit
from fanfold_schemas.commands import Body, Command
from fanfold_schemas.graph import GraphSpec
from fanfold_schemas.ids import Ids
from fanfold_schemas.stats import BUCKETS
from fanfold_schemas.validation import Check, Checks
from fanfold_schemas.values import ValueStore
from fanfold_topics.names import Names
from fanfold_topics.producer import Record, command_record


class ConsumerPolicy(NamedTuple):
    partitions: int = 1
    redrive_limit: int = 3
    redrive_after: float | None = None
    external_slots: int | None = None
    paused: bool = False


class Seat(NamedTuple):
    """One live worker's place in one consumer."""

    slots: int
    partitions: list[int]
    nodes: frozenset[str]


@dataclass
class Registry:
    """What deployed code has declared and who serves it, as last read."""

    graph: Callable[[str], GraphSpec]
    """By hash. Raises `NotFound`."""
    token_secret: bytes
    consumers: dict[str, ConsumerPolicy] = field(default_factory=dict)
    seats: dict[str, list[Seat]] = field(default_factory=dict)
    item_events: set[tuple[str, str | None]] = field(default_factory=set)
    """The workflows and nodes (None for all) whose items someone subscribes to."""
    call_seconds: dict[str, float] = field(default_factory=dict)
    """A moving average for each queue, which sizes its window."""
    visits_served: Counter[str] = field(default_factory=Counter)
    """By each queue's last refill."""
    _checks: dict[str, Checks] = field(default_factory=dict)

    def policy(self, consumer: str) -> ConsumerPolicy:
        return self.consumers.get(consumer) or ConsumerPolicy()

    def check(self, graph: GraphSpec, source: str) -> Check:
        checks = self._checks.get(graph.hash) or self._checks.setdefault(graph.hash, Checks(graph))
        return checks.of(source)


@dataclass(slots=True)
class NodeStats:
    succeeded: int = 0
    failed: int = 0
    retries: int = 0
    repeats: int = 0
    replay_stopped: int = 0
    replay_failed: int = 0
    work_seconds: float = 0.0
    queue_seconds: float = 0.0
    work: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    queue: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))

    def time(self, queued: float, worked: float, items: int) -> None:
        self.work_seconds += worked * items
        self.queue_seconds += queued * items
        self.work[bisect_left(BUCKETS, worked)] += items
        self.queue[bisect_left(BUCKETS, queued)] += items


class Closing(NamedTuple):
    """Closes one letter, or all the open letters of one visit."""

    letter: int | None
    visit: int | None
    action: str
    by: str
    why: str


@dataclass
class Changes:
    """Not yet saved. The dicts are ordered sets."""

    generations: dict[Generation, None] = field(default_factory=dict)
    visits: dict[Visit, None] = field(default_factory=dict)
    items: dict[Item, None] = field(default_factory=dict)
    inputs: list[Item] = field(default_factory=list)
    """Items whose input a person corrected."""
    announced: list[Generation] = field(default_factory=list)
    """Those whose status is new."""
    attempts: list[Attempt] = field(default_factory=list)
    repeats: dict[tuple[int, int], bytes] = field(default_factory=dict)
    letters: list[Letter] = field(default_factory=list)
    closings: list[Closing] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    controls: list[tuple[str, bool | None, float | None]] = field(default_factory=list)
    wakeups: dict[str, int] = field(default_factory=dict)
    loads: Counter[tuple[str, int]] = field(default_factory=Counter)
    stats: defaultdict[tuple[str, str], NodeStats] = field(default_factory=lambda: defaultdict(NodeStats))


@dataclass
class World:
    now: float
    ids: Iterator[int]
    names: Names
    registry: Registry
    values: ValueStore

    # Loaded for the messages at hand.
    runs: dict[str, Run] = field(default_factory=dict)
    letters: dict[int, Letter] = field(default_factory=dict)
    known_commands: set[str] = field(default_factory=set)
    deleted_runs: set[str] = field(default_factory=set)
    undoable_runs: set[str] = field(default_factory=set)
    latest_graphs: dict[str, str] = field(default_factory=dict)

    changes: Changes = field(default_factory=Changes)
    unsettled: dict[Generation, None] = field(default_factory=dict)
    """Changed since they were last advanced."""
    records: list[Record] = field(default_factory=list)
    """For the outbox."""
    work: list[Record] = field(default_factory=list)
    """Published with them. Item rows are their outbox: a step that never reaches Kafka is found lost."""
    next_due: float | None = None
    more_to_do: bool = False
    """Dispatch stopped at a limit on the transaction's size."""

    def touch(self, generation: Generation) -> None:
        self.changes.generations[generation] = self.unsettled[generation] = None

    def touch_visit(self, visit: Visit) -> None:
        self.changes.visits[visit] = self.changes.generations[visit.owner] = self.unsettled[visit.owner] = None

    def stats(self, visit: Visit) -> NodeStats:
        return NodeStats() if visit.owner.shadow else self.changes.stats[visit.owner.run.workflow, visit.node]

    def set_timer(self, item: Item, delay: float) -> None:
        item.due_at = self.now + delay
        self.next_due = min(self.next_due or item.due_at, item.due_at)

    def send(self, command_id: str, body: Body, ids: Ids, by: str = "orchestrator") -> None:
        """Runs reach each other only this way."""
        self.records.append(command_record(self.names, Command(command_id, body, by), ids))
