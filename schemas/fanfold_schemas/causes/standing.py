"""Why a generation has failed or is blocked. `error` is the first line of the latest error, and may be left out."""

from collections.abc import Iterator
from dataclasses import dataclass

from fanfold_schemas.errors import Cause, Remedy
from fanfold_schemas.graph import UNDO


def _name(node: str) -> str:
    return "Undoing its effects" if node == UNDO else repr(node)


def _quoting(statement: str, error: str) -> str:
    return f"{statement}: {error}" if error else f"{statement}."


@dataclass(frozen=True)
class NodeFailed(Cause, code="node_failed"):
    node: str
    error: str

    def __str__(self) -> str:
        return _quoting(f"{_name(self.node)} failed", self.error)


@dataclass(frozen=True)
class ItemsFailed(Cause, code="items_failed"):
    node: str
    failed: int
    total: int
    early: bool
    """The items not yet begun were spared."""
    error: str

    def __str__(self) -> str:
        early = " It stopped early, because nearly everything fails." if self.early else ""
        last = f" The last: {self.error}" if self.error else ""
        return f"{self.failed:,} of {self.total:,} items failed in {self.node!r}.{early}{last}"


@dataclass(frozen=True)
class BreakerTripped(ItemsFailed, code="breaker_tripped"):
    """A fan-out with concurrency keys makes all its items at once, so only a halt can spare the rest."""

    run_id: str

    def __str__(self) -> str:
        return f"Resume it to go on: {super().__str__()}"

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Go on in spite of the failures", "resume", self.run_id)


@dataclass(frozen=True)
class ItemsHeld(Cause, code="items_held"):
    """Each held item has a cause of its own, with its remedies."""

    node: str
    count: int | None
    """None for a task."""
    error: str

    def __str__(self) -> str:
        return self.error if self.count is None else _quoting(f"{self.count:,} held in {self.node!r}", self.error)


@dataclass(frozen=True)
class AwaitsPlace(Cause, code="awaits_place"):
    """A child run can go on, but its fan-out's concurrency has no room for it yet."""

    parent: str

    def __str__(self) -> str:
        return f"In line behind other children of {self.parent!r}, whose concurrency limits how many run at once."


@dataclass(frozen=True)
class CannotAdvance(Cause, code="cannot_advance"):
    """A rule raised an error for this run."""

    run_id: str
    error: str

    def __str__(self) -> str:
        return f"The orchestrator cannot go on with this run: {self.error}."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Try again", "resume", self.run_id)
        yield Remedy("Start afresh", "rerun", self.run_id)
        yield Remedy("Give up", "cancel", self.run_id)
