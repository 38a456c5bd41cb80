"""What a step reads of its run's past, to find out whether an effect that the ledger lacks is really new."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from fanfold_consumers.ports.subjects import SubjectHistory
from fanfold_schemas.commands import Identity
from fanfold_schemas.effects.rows import EffectRow
from fanfold_schemas.graph import GraphSpec

T = TypeVar("T")


class Level(NamedTuple):
    """A step's place in one run: in its own, or in an ancestor, as the item whose child run it is part of."""

    run_id: str
    generation: int
    graphs: Mapping[int, GraphSpec]
    """Of each of the run's generations."""
    visit: int
    node: str
    lap: int
    item: int
    """The item's index."""
    skipped: frozenset[str]
    """The nodes that this generation has passed over."""
    answer: Identity | None
    """What a person has said of this node's effects."""
    may_be_forgotten: bool = False
    """It delivers an event of a rerun that has been deleted, perhaps with the effects of its earlier events."""

    @property
    def graph(self) -> GraphSpec:
        return self.graphs[self.generation]


class Origin(NamedTuple):
    """What many effects of a run, or of its descendants, have in common."""

    owner: str
    """The run's node that made them, or that started the child runs which did."""
    lap: int
    seen_in: int
    """The run's latest generation that asked for them, or that started those children."""
    in_child: bool
    workflow: str
    node: str
    name: str
    is_kept: bool
    is_adopted: bool
    """A later generation than the one that made them has asked for them."""
    era: str
    handler_code: str
    effect_code: str


class Recorded(NamedTuple):
    """An effect that has happened, or may have."""

    origin: Origin
    item_key: str | None
    """Of the item of `origin.owner` that it belongs to. None if it belongs to a whole batch."""
    step_id: str
    """A step of that item, or of its batch."""
    id: int
    asked_at: float


def recorded(row: EffectRow) -> Recorded:
    """An effect, as its own run sees it."""
    origin = Origin(
        row.node, row.lap, row.seen_in, False, row.workflow, row.node, row.name, row.state == "kept",
        row.made_in < row.seen_in, row.era, row.handler_code, row.effect_code,
    )  # fmt: skip
    return Recorded(origin, None if row.batch and not row.item_key else row.item_key, row.step_id, row.id, row.asked_at)


class VisitSource(NamedTuple):
    node: str
    value: bytes | None
    """The list that the visit fans out over."""
    upstream: int | None
    """Or the visit that holds the items of the fan-out before it."""


class StoredItem(NamedTuple):
    key: str
    input: bytes
    output: bytes | None
    position: str | None


class EffectHistory(Protocol):
    """Every method blocks."""

    subjects: SubjectHistory | None
    """None in a simulation, which has no deliveries."""

    def levels(self, step_id: str) -> list[Level]:
        """From the step's own run up to the top of its tree."""

    def of_items(self, step_id: str, keys: Sequence[str], batch: str | None) -> list[EffectRow]:
        """The effects that the run's items with these keys made at any node, or that this batch's items may have.

        For a delivery, they include those of the other deliveries with its subject.
        """

    def of_earlier_events(self, step_id: str) -> list[EffectRow]:
        """For a delivery: the effects with its subject that only earlier events have asked for."""

    def scan(self, run_id: str, gather: Callable[[Iterable[Recorded]], T]) -> T:
        """Give `gather` the effects of a run and its descendants. It is called afresh if the reading is cut off."""

    def source(self, visit: int) -> VisitSource: ...

    def items(self, visit: int, indexes: Sequence[int]) -> dict[int, StoredItem]: ...

    def item_at(self, visit: int, position: str) -> StoredItem:
        """An item of a chained fan-out that has succeeded."""
