"""A state machine as a table. Every change of state is looked up in one, and the manual's diagrams come from it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Generic, TypeVar

State = TypeVar("State", bound=str)
Event = TypeVar("Event", bound=str)


class IllegalTransition(AssertionError):
    """A rule asked for a change that its table does not allow. It is a fault in Fanfold."""


class Transitions(Generic[State, Event]):
    def __init__(
        self, subject: str, initial: Iterable[State], table: Mapping[Event, tuple[Iterable[State], State]]
    ) -> None:
        """`table` gives, for each event, the states in which it may happen and the state that it leads to."""
        self.subject = subject
        self.initial = tuple(initial)
        self.edges = {(source, event): target for event, (sources, target) in table.items() for source in sources}

    def after(self, state: State, event: Event) -> State:
        try:
            return self.edges[state, event]
        except KeyError:
            raise IllegalTransition(f"No {self.subject} that is {state!r} can take the event {event!r}.") from None

    def allows(self, state: State, event: Event) -> bool:
        return (state, event) in self.edges

    def mermaid(self, leave_out: Collection[Event] = ()) -> str:
        labels: dict[tuple[State, State], list[str]] = {}
        for (source, event), target in self.edges.items():
            if source != target and event not in leave_out:
                labels.setdefault((source, target), []).append(event)
        lines = [f"[*] --> {state}" for state in self.initial]
        lines += [f"{source} --> {target}: {', '.join(events)}" for (source, target), events in labels.items()]
        return "\n    ".join(["stateDiagram-v2", *lines])
