"""What a delivery reads of the other subjects that its subscriber has had in the causing tree of runs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from fanfold_schemas.graph import GraphSpec
from fanfold_schemas.subjects import Waypoint

Stop = tuple[str, int, str]
"""A node's first name, its lap and an item's key."""


class Subject(NamedTuple):
    """A row of `ns.subjects`, which schema.sql describes."""

    id: str
    workflow: str
    type: str
    stops: tuple[Stop, ...]
    nodes: tuple[tuple[str, GraphSpec], ...]
    """For each stop: what the node was called in the subject's first event, and in which graph."""
    first_at: float
    replaced_at: float | None


class OwnSubject(NamedTuple):
    """That of a delivery."""

    id: str
    tree: str
    era: str
    first_at: float
    may_send: bool
    has_kin: bool
    """Whether the subscriber has subjects of another era in the tree."""
    event_step: str


class Lineage(NamedTuple):
    path: tuple[Waypoint, ...]
    """From the top of the tree down."""
    rerun_at: float
    """When the latest rerun began that the event is part of. 0 if there is none."""


class EventPlace(NamedTuple):
    run_id: str
    generation: int
    node: str
    lap: int
    key: str
    step_id: str = ""


class KinEffect(NamedTuple):
    id: int
    asked_at: float
    owner: str
    """The subject, node or subscriber that it belongs to."""


class SubjectHistory(Protocol):
    """Every method blocks."""

    def own(self, run_id: str) -> OwnSubject | None:
        """None unless the delivery is of an event whose run is known."""

    def lineage(self, event: EventPlace) -> Lineage | None: ...

    def of_other_eras(self, own: OwnSubject) -> list[Subject]: ...

    def effects_of(self, subjects: Sequence[str], name: str) -> list[KinEffect]:
        """Those that stand, and are not for one event only."""

    def dropped_effects(self, top: Waypoint, name: str) -> list[KinEffect]:
        """Those that the tree's own nodes made, and no longer list in the deployed graph."""

    def of_former_makers(self, tree: str, name: str) -> list[KinEffect]:
        """Those that subscribers made for the tree's events, if they are gone or no longer list them."""

    def mark_replaced(self, subjects: Sequence[str]) -> None: ...

    def allow_sending(self, subject: str) -> None: ...
