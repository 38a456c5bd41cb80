"""The rules: which of a subscriber's other subjects have gone, so that a delivery's own may be one of them."""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

from fanfold_consumers.ports.subjects import EventPlace, Lineage, OwnSubject, Stop, Subject, SubjectHistory
from fanfold_consumers.step.execution import Execution, StepState
from fanfold_consumers.step.siblings import Chain, Siblings
from fanfold_schemas.causes.effect_identity import Change
from fanfold_schemas.effects.places import key_scheme
from fanfold_schemas.ids import parse_step_id
from fanfold_schemas.subjects import Waypoint, first_name

T = TypeVar("T")

WORTH_SHARING = 256
"""Fewer subjects or effects than this are read afresh by each delivery."""


class HandledEvent(StepState):
    fields: Mapping[str, Any] | None = None


class Memo:
    """What is worked out once for all the deliveries that share it."""

    def __init__(self) -> None:
        self._lock, self._known = threading.RLock(), dict[object, Any]()

    def get(self, key: object, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._known:
                self._known[key] = make()
            found: T = self._known[key]
            return found

    def peek(self, key: object) -> Any:
        """None unless it is known. It does not block."""
        return self._known.get(key)


@dataclass
class Gone:
    """Subjects that have gone in the same way."""

    change: Change
    only_if_alike: bool
    """They matter only to an effect that has the same arguments as one of theirs."""
    subjects: list[Subject]
    memo: Memo = field(default_factory=Memo)

    @cached_property
    def first_at(self) -> float:
        return min(subject.first_at for subject in self.subjects)


class Kin(StepState):
    """A delivery's view of its subscriber's other subjects. Every property blocks."""

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        self._services = execution.services

    @property
    def history(self) -> SubjectHistory:
        subjects = self._services.ledger.history.subjects
        assert subjects, "only a worker has deliveries"
        return subjects

    @cached_property
    def own(self) -> OwnSubject | None:
        return self.history.own(self.execution.ids.run_id) if "cause" in self.execution.facts else None

    @cached_property
    def lineage(self) -> Lineage | None:
        event = HandledEvent.of(self.execution).fields
        if not (event and self.own):
            return None
        place = event["run_id"], event["generation"], event["node"], event.get("visit", 1), event["key"]
        return self.history.lineage(EventPlace(*place, self.own.event_step))

    @cached_property
    def gone(self) -> list[Gone]:
        if not (self.own and self.own.has_kin and self.lineage):
            return []
        memo, by_place = self._others(self.own, self.lineage)
        found = list(memo.get(("workflow",), lambda: self._of_other_workflows(by_place)))
        stops = tuple((each.first_name, each.lap, each.key) for each in self.lineage.path)
        for depth, waypoint in enumerate(self.lineage.path):
            if others := by_place.get(stops[:depth]):
                place = stops[:depth], stops[depth][:2], waypoint.graph.hash, waypoint.step_id.partition(".")[0]
                gone, remaining = memo.get(place, partial(self._sorted, others, depth, waypoint))
                found += gone
                if remaining:
                    found += self._in_chain(memo, place, remaining, depth, waypoint)
        return found

    def note_replaced(self) -> None:
        """A person has said that this subject is a new one, so later reruns need not ask about those that are gone."""
        for gone in self.gone:
            gone.memo.get("replaced", partial(self._mark, gone))

    def _mark(self, gone: Gone) -> None:
        self.history.mark_replaced([subject.id for subject in gone.subjects])

    def _others(self, own: OwnSubject, lineage: Lineage) -> tuple[Memo, dict[tuple[Stop, ...], list[Subject]]]:
        """Each subject is listed under every run that it is in or below, by the stops that lead to that run."""

        def read() -> dict[tuple[Stop, ...], list[Subject]]:
            by_place = defaultdict(list)
            for subject in self.history.of_other_eras(own):
                for depth in range(len(subject.stops)):
                    by_place[subject.stops[:depth]].append(subject)
            return by_place

        key = self.execution.handler.workflow, own.tree, own.era, lineage.rerun_at
        memo = self._services.surveys.get(key, Memo)
        by_place = memo.get("subjects", read)
        if len(by_place.get((), ())) < WORTH_SHARING:
            self._services.surveys.forget(key)
        return memo, by_place

    def _of_other_workflows(self, by_place: dict[tuple[Stop, ...], list[Subject]]) -> list[Gone]:
        workflow = self._services.app.subscriptions[self.execution.handler.workflow].workflow
        return self._grouped((each, "event", False) for each in by_place.get((), ()) if each.workflow != workflow)

    def _sorted(self, others: list[Subject], depth: int, own: Waypoint) -> tuple[list[Gone], list[Subject]]:
        """Into those that are gone, and those of a chained fan-out whose first item remains, in the order of keys."""
        assert self.lineage
        reads = self._services.app.subscriptions[self.execution.handler.workflow]
        names, own_name = {"", *(first_name(own.graphs, node.name) for node in own.graph.nodes)}, own.first_name
        is_last = depth == len(self.lineage.path) - 1
        gone: list[tuple[Subject, Change, bool]] = []
        of_items: list[Subject] = []
        for each in (each for each in others if each.workflow == reads.workflow):
            name, lap, key = each.stops[depth]
            if name not in names:
                gone.append((each, "event_node", False))
            elif is_last and (each.type not in reads.types or (reads.node and name != own_name)):
                gone.append((each, "event", False))
            elif (name, lap) == (own_name, own.lap) and (not is_last or each.type.startswith("item.")):
                node, graph = each.nodes[depth]
                if key_scheme(graph, node) != key_scheme(own.graph, own.node):
                    gone.append((each, "item_keys", False))
                elif key:
                    of_items.append(each)
        remaining: list[Subject] = []
        if of_items and (chain := self._chain(own)):
            siblings = chain.first()
            remaining = [each for each in of_items if siblings.include(each.stops[depth][2])]
            # If no key remains, the keys themselves may have been written anew.
            gone += _missing(of_items, depth, siblings, siblings.are_reliable and bool(remaining))
            remaining = sorted(remaining, key=lambda each: each.stops[depth][2]) if chain.has_upstream else []
        return self._grouped(gone), remaining

    def _in_chain(self, memo: Memo, place: object, remaining: list[Subject], depth: int, own: Waypoint) -> list[Gone]:
        chain, step = self._chain(own), parse_step_id(own.step_id)
        assert chain and step
        item = self._services.ledger.history.items(step.visit, [step.item])[step.item]

        def missing() -> Iterator[tuple[Subject, Change, bool]]:
            for siblings in chain.later(item):
                start, stop = (
                    bisect_left(remaining, f"{siblings.parent}{end}", key=lambda each: each.stops[depth][2])
                    for end in "/0"  # "0" follows "/"
                )
                yield from _missing(remaining[start:stop], depth, siblings, siblings.are_reliable)

        return memo.get((place, chain.parent_position(item)), lambda: self._grouped(missing()))

    def _chain(self, own: Waypoint) -> Chain | None:
        step = parse_step_id(own.step_id)
        return Chain(own.graph, step.visit, self._services.ledger.history, self._services.values) if step else None

    def _grouped(self, gone: Iterable[tuple[Subject, Change, bool]]) -> list[Gone]:
        assert self.lineage
        groups = defaultdict[tuple[Change, bool], list[Subject]](list)
        for subject, change, only_if_alike in gone:
            was_answered = subject.replaced_at is not None and subject.replaced_at < self.lineage.rerun_at
            groups[change, only_if_alike or was_answered].append(subject)
        return [Gone(*how, subjects) for how, subjects in groups.items()]


def _missing(
    subjects: list[Subject], depth: int, siblings: Siblings, only_if_alike: bool
) -> Iterator[tuple[Subject, Change, bool]]:
    return ((each, "item", only_if_alike) for each in subjects if not siblings.include(each.stops[depth][2]))
