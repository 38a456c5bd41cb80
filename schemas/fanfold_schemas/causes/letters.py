"""Why an action on a dead letter is refused."""

from collections.abc import Iterator
from dataclasses import dataclass

from fanfold_schemas.causes.runs import change_input
from fanfold_schemas.errors import Blank, Cause, Remedy
from fanfold_schemas.graph import INPUT


def ways_out(letter: int, of_item: bool) -> Iterator[Remedy]:
    """For a letter that cannot be redriven."""
    if of_item:
        yield Remedy("Try again after a fix", "resolve", letter, retry=True)
        yield Remedy("Correct its input", "resolve", letter, input=Blank("JSON"))
        yield Remedy("Give its output", "resolve", letter, output=Blank("JSON"))
    yield Remedy("Accept the loss" if of_item else "Fix its sender, then discard it", "discard", letter)


@dataclass(frozen=True)
class UnknownLetter(Cause, code="unknown_letter"):
    letter: int

    def __str__(self) -> str:
        return f"There is no letter {self.letter}."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("List the letters", "letters")


@dataclass(frozen=True)
class NotExhausted(Cause, code="not_exhausted"):
    letter: int
    letter_class: str
    of_item: bool

    def __str__(self) -> str:
        return (
            f"Letter {self.letter} is {self.letter_class}, and would fail the same way again. "
            "Only exhausted letters can be redriven."
        )

    def remedies(self) -> Iterator[Remedy]:
        return ways_out(self.letter, self.of_item)


@dataclass(frozen=True)
class RedrivesSpent(Cause, code="redrives_spent"):
    letter: int
    limit: int

    def __str__(self) -> str:
        return f"Letter {self.letter} has had its {self.limit} redrives."

    def remedies(self) -> Iterator[Remedy]:
        return ways_out(self.letter, of_item=True)


@dataclass(frozen=True)
class NoStepForLetter(Cause, code="no_step_for_letter"):
    letter: int
    reason: str

    def __str__(self) -> str:
        return f"Letter {self.letter} ({self.reason}) belongs to no step that could take it."

    def remedies(self) -> Iterator[Remedy]:
        return ways_out(self.letter, of_item=False)


@dataclass(frozen=True)
class NodePassed(Cause, code="node_passed"):
    run_id: str
    node: str
    key: str

    def __str__(self) -> str:
        return f"The run has gone past {self.node!r}."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Run it again", "rerun", self.run_id, start=self.node, items=[self.key] if self.key else None)


@dataclass(frozen=True)
class TakesNoItem(Cause, code="takes_no_item"):
    letter: int
    run_id: str
    node: str

    def __str__(self) -> str:
        return f"{self.node!r} takes other nodes' outputs, not an item."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Give its output", "resolve", self.letter, output=Blank("JSON"))
        yield change_input("Change the run's input", self.run_id)


@dataclass(frozen=True)
class ItemWasApproved(Cause, code="item_was_approved"):
    """A change to it would be acted on under an answer that was given for something else."""

    run_id: str
    node: str
    wait: str
    source: str

    def __str__(self) -> str:
        return (
            f"The items of {self.node!r} in the run {self.run_id!r} were approved as they are, at {self.wait!r}. "
            "Change them where they come from, and the wait will ask again."
        )

    def remedies(self) -> Iterator[Remedy]:
        yield change_input("Change the run's input", self.run_id)
        if self.source != INPUT:
            yield Remedy("Or fix the node that gave them, and run it again", "rerun", self.run_id, start=self.source)
