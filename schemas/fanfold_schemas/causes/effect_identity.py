"""Why Fanfold cannot tell whether an effect, or a subscriber, is new or an earlier one under another identity."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fanfold_schemas.causes.effects import describe
from fanfold_schemas.errors import Cause, Remedy

Change = Literal["name", "node", "item_keys", "item", "key", "lap", "event", "event_node", "run", "subscriber"]
"""What differs between a call and the earlier effect that it may repeat."""

_HOW: dict[Change, str] = {
    "name": "under another name. If it was renamed, declare it with @effect(name={name!r})",
    "node": "in the node {node!r}. If it has moved from there, give its new node formerly={node!r}",
    "item_keys": "before the node's items were keyed in another way",
    "item": "for an item that is gone, or that has changed and so has another key",
    "key": "under another key",
    "lap": "in another lap of the loop",
    "event": "for an event that the subscriber no longer reads",
    "event_node": "for an event of {node!r}, a node that is gone",
    "run": "by the node {node!r} of the run that caused the event",
    "subscriber": "by the subscriber {node!r}, which is gone or no longer lists it",
}


@dataclass(frozen=True)
class MayBeRepeat(Cause, code="effect_may_be_a_repeat"):
    """The ledger lacks an effect, but has one that may be the same."""

    run_id: str
    name: str
    key: str
    change: Change
    earlier: int
    earlier_name: str
    earlier_key: str
    earlier_node: str
    unmatched: bool = False
    """It has been said that the effects are the same, but no earlier one matches this call."""
    provisional: bool = False
    """The doubt may lift once the node's other items have run, so the step is then run once more."""

    def __str__(self) -> str:
        earlier = f"effect {self.earlier}, {describe(self.earlier_name, self.earlier_key)}"
        how = _HOW[self.change].format(name=self.earlier_name, node=self.earlier_node)
        call = f"The effect {describe(self.name, self.key)} has not been called"
        if self.unmatched:
            return (
                f"{call}. It matches no earlier effect, yet some are left, such as {earlier}, made {how}. "
                "If it is one of them, call it with that one's key=."
            )
        return f"{call}, because it may repeat {earlier}, made {how}."

    def remedies(self) -> Iterator[Remedy]:
        if not self.unmatched:
            yield Remedy("They are the same effects, so do not make them again", "resume", self.run_id, identity="same")
        yield Remedy("They are new effects, so make them", "resume", self.run_id, identity="new")


@dataclass(frozen=True)
class NamesSwapped(Cause, code="effect_names_swapped"):
    """The ledger has an effect under this name, but it was made by the function that now has another."""

    run_id: str
    name: str
    key: str
    other: str

    def __str__(self) -> str:
        return (
            f"The effect {describe(self.name, self.key)} was made by the function that is now named {self.other!r}. "
            f"If that was renamed, declare it with @effect(name={self.name!r}), and give this one a name of its own."
        )

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Go on, once that is declared", "resume", self.run_id)
        yield Remedy("The names are right as they are", "resume", self.run_id, identity="new")


@dataclass(frozen=True)
class EarlierEventsUnknown(Cause, code="earlier_events_unknown"):
    """A rerun's event is delivered after its run was deleted, and with it the record of any earlier event's effects."""

    run_id: str
    cause: str
    name: str

    def __str__(self) -> str:
        return (
            f"The effect {self.name!r} has not been called. The run {self.cause!r} was rerun and has been deleted, "
            "so it is not known whether an earlier event of that run has already made it."
        )

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Make it", "resume", self.run_id, identity="new")
        yield Remedy("Do not make it", "cancel", self.run_id)


@dataclass(frozen=True)
class MessagesMayRepeat(Cause, code="messages_may_repeat"):
    """An edit has changed the ids by which a step's triggers, signals and records are known to be repeats."""

    run_id: str
    node: str

    def __str__(self) -> str:
        return (
            f"{self.node!r} has not sent its triggers, signals and records, because it is new or its items have other "
            "keys, so they may repeat an earlier generation's. If it was renamed, give it formerly= and rerun."
        )

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Send them", "resume", self.run_id, identity="new")


@dataclass(frozen=True)
class SubjectMayRepeat(Cause, code="subject_may_repeat"):
    """A delivery has messages to send for a new subject, and an earlier subject has gone."""

    run_id: str
    cause: str

    def __str__(self) -> str:
        return (
            "The subscriber has not sent its triggers, signals and records, because they may repeat those of an "
            f"earlier event of {self.cause!r}, whose node or item is gone or which it no longer reads."
        )

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Send them", "resume", self.run_id, identity="new")
        yield Remedy("Do not send them", "cancel", self.run_id)


@dataclass(frozen=True)
class MayBeRenamed(Cause, code="subscriber_may_be_renamed"):
    """A subscriber is unknown, and resembles one of the same topic that its app lacks."""

    subscriber: str
    earlier: str

    def __str__(self) -> str:
        return (
            f"The subscriber {self.subscriber!r} may be {self.earlier!r} under another name, and would then repeat its "
            f"effects and messages. If it is, declare it with formerly={self.earlier!r}. If not, give it new=True."
        )


@dataclass(frozen=True)
class IdentityChanged(Cause, code="subscriber_identity_changed"):
    """A subscriber's `formerly=` is not the name under which its effects are recorded."""

    subscriber: str
    recorded_as: str

    def __str__(self) -> str:
        wanted = "no formerly=" if self.recorded_as == self.subscriber else f"formerly={self.recorded_as!r}"
        return (
            f"The effects of the subscriber {self.subscriber!r} are recorded under the name {self.recorded_as!r}. "
            f"Declare it with {wanted}, or it would make them again."
        )
