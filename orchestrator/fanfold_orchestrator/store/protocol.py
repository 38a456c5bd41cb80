"""What one transaction needs from wherever run state is kept: Postgres, or memory in a simulation."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from fanfold_orchestrator.core.model import Item, ItemState, Letter, Run, Visit
from fanfold_orchestrator.core.unit_of_work import World
from fanfold_schemas.commands import Command


class LaneHead(NamedTuple):
    """A parked item for which its lane has a place."""

    run_id: str
    visit: int
    item: int
    lane: str
    places: int


class Store(Protocol):
    def lock_runs(self, run_ids: Collection[str], wait: bool) -> dict[str, Run]:
        """Those that exist, with their generations and visits. Without `wait`, those that are free."""

    def load_items(self, wanted: Mapping[Visit, Collection[int]]) -> None:
        """Put those that exist into `Visit.items`."""

    def letters(self, ids: Collection[int], lock: bool) -> dict[int, Letter]: ...

    def known_commands(self, ids: Collection[str]) -> set[str]: ...

    def known_origins(self, letters: Sequence[Letter]) -> set[tuple[str, str]]:
        """The consumers and origins among these that already have a letter."""

    def deleted(self, run_ids: Collection[str]) -> set[str]: ...

    def undoable(self, run_ids: Collection[str]) -> set[str]: ...

    def latest_graphs(self, workflows: Collection[str]) -> dict[str, str]: ...

    def carry_out(self, command: Command) -> None:
        """Do the part of a `ResolveEffect` or a `Delete` that lies outside run state. Raises `Refused`."""

    def backlog(self) -> tuple[list[str], dict[tuple[str, int], int], bool]:
        """As of the last transaction: the queues with work, the calls in flight by consumer and partition, and
        whether any lane needs a look."""

    def first_in_line(self, counts: Mapping[str, int]) -> list[tuple[str, int]]:
        """The run and id of the first visits in each queue, by priority and turn."""

    # The next four see this transaction's changes.

    def items_in(self, world: World, visit: Visit, states: Sequence[ItemState], after: int, limit: int) -> list[Item]:
        """In the order of their indexes, and loaded into `Visit.items`."""

    def successes(self, world: World, visit: int, by_serial: bool, after: int, limit: int) -> list[Item]:
        """In the order of their serials, or of their indexes."""

    def items_at(self, visit: int, places: Sequence[int] | Sequence[str]) -> list[Item]:
        """By index, or by position."""

    def lane_heads(self, world: World) -> list[LaneHead]:
        """Takes the lanes that need a look. Empty while another transaction is doing so."""

    def save(self, world: World) -> None: ...
