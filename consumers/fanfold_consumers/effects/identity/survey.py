"""A run's earlier effects, as one effect of one visit sees them. A worker makes it once, and all the steps share it."""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from fanfold_consumers.effects.identity.suspects import Suspects, Vantage
from fanfold_consumers.effects.identity.suspicion import Judge, Suspicion
from fanfold_consumers.ports.history import Origin, Recorded, StoredItem
from fanfold_consumers.step.siblings import Chain, Siblings

_FAMILIES_KEPT = 1024

Groups = dict[Origin, list[Recorded]]


class Survey:
    def __init__(self, vantage: Vantage, judge: Judge, is_of_own_run: bool) -> None:
        self._vantage, self._judge, self._is_of_own_run = vantage, judge, is_of_own_run
        self._lock = threading.Lock()
        self._common: list[Suspects] | None = None
        self._of_remaining: Groups = {}
        """Those of items that seem to remain, in the order of their keys."""
        self._by_family: dict[str, list[Suspects]] = {}
        self._any_seen = False
        self.keys_are_proven = False
        """Whether the handler has found an earlier generation's effect under its key."""

    def common(self) -> list[Suspects]:
        """The suspects for every item of the visit."""
        with self._lock:
            if self._common is None:
                vantage = self._vantage
                self._common = list(
                    self._sorted(vantage.services.ledger.history.scan(vantage.level.run_id, self._gather))
                )
            return self._common

    @property
    def depends_on_item(self) -> bool:
        return bool(self._of_remaining)

    def for_item(self, item: StoredItem) -> Iterator[Suspects]:
        """Those that the item made under another node, and those of its upstream items' other outputs that are gone."""
        for origin, members in self._of_remaining.items():
            if self._is_own_matter(origin):
                own = [member for member in _under(members, item.key) if member.item_key == item.key]
                yield from self.suspects(origin, self._judge.of_own_item(origin, is_corrected=False), own)
        if self._chain.has_upstream:
            yield from self._of_family(item)

    def suspects(self, origin: Origin, suspicion: Suspicion | None, members: list[Recorded]) -> Iterator[Suspects]:
        if suspicion and members:
            yield Suspects(self._vantage, origin, suspicion, members, self._judge.can_be_paired(origin))

    @cached_property
    def _chain(self) -> Chain:
        services, _, level = self._vantage
        return Chain(level.graph, level.visit, services.ledger.history, services.values)

    def _is_own_matter(self, origin: Origin) -> bool:
        """Each step reads afresh what its items made in its own run."""
        return (origin.in_child or not self._is_of_own_run) and not self._judge.is_of_own_child(origin)

    def _gather(self, recorded: Iterable[Recorded]) -> Groups:
        judge, groups = self._judge, defaultdict[Origin, list[Recorded]](list)
        wanted: dict[tuple[Origin, bool], Origin | None] = {}
        has_made_it = False
        for each in recorded:
            origin, is_of_batch = each.origin, each.item_key is None
            if (origin, is_of_batch) not in wanted:
                self.keys_are_proven |= judge.proves_the_keys(origin)
                has_made_it |= judge.was_made_here_before(origin)
                self._any_seen |= judge.shares_items(origin) and judge.is_seen(origin)
                wanted[origin, is_of_batch] = origin if self._may_matter(origin, is_of_batch) else None
            if shared := wanted[origin, is_of_batch]:
                groups[shared].append(each._replace(origin=shared))  # so that they hold one copy of it
        judge.is_first_call = not has_made_it
        return groups

    def _may_matter(self, origin: Origin, is_of_batch: bool) -> bool:
        judge = self._judge
        if not judge.is_related(origin):
            return False
        if not judge.shares_items(origin):
            return judge.of_other_visit(origin) is not None
        return judge.of_whole_batch(origin) is not None if is_of_batch else not judge.is_seen(origin)

    def _sorted(self, groups: Groups) -> Iterator[Suspects]:
        judge, of_items = self._judge, {}
        for origin, members in groups.items():
            if not judge.shares_items(origin):
                yield from self.suspects(origin, judge.of_other_visit(origin), members)
                continue
            yield from self.suspects(origin, judge.of_whole_batch(origin), [m for m in members if m.item_key is None])
            if owned := [member for member in members if member.item_key is not None]:
                of_items[origin] = owned
        if not of_items:
            return
        first = self._chain.first()
        parts = {origin: _split(members, first) for origin, members in of_items.items()}
        any_remain = self._any_seen or any(remaining for remaining, _ in parts.values())
        for origin, (remaining, gone) in parts.items():
            yield from self.suspects(origin, judge.of_item_that_is_gone(origin, first.are_reliable, any_remain), gone)
            if remaining and (self._chain.has_upstream or self._is_own_matter(origin)):
                self._of_remaining[origin] = sorted(remaining, key=_item_key)

    def _of_family(self, item: StoredItem) -> list[Suspects]:
        family = self._chain.parent_position(item)
        if (found := self._by_family.get(family)) is None:
            found = [each for siblings in self._chain.later(item) for each in self._gone_among(siblings)]
            if len(self._by_family) >= _FAMILIES_KEPT:
                self._by_family.clear()
            self._by_family[family] = found
        return found

    def _gone_among(self, siblings: Siblings) -> Iterator[Suspects]:
        for origin, members in self._of_remaining.items():
            _, gone = _split(_under(members, siblings.parent or ""), siblings)
            yield from self.suspects(
                origin, self._judge.of_item_that_is_gone(origin, siblings.are_reliable, True), gone
            )


def _item_key(member: Recorded) -> str:
    return member.item_key or ""


def _under(members: list[Recorded], key: str) -> list[Recorded]:
    """Those of the item `key`, and of the items that come from it."""

    def between(start: str, stop: str) -> list[Recorded]:
        return members[bisect_left(members, start, key=_item_key) : bisect_left(members, stop, key=_item_key)]

    return between(key, f"{key}\0") + between(f"{key}/", f"{key}0")  # "0" follows "/"


def _split(members: list[Recorded], siblings: Siblings) -> tuple[list[Recorded], list[Recorded]]:
    """Into those whose items remain, and the others."""
    remaining: list[Recorded] = []
    gone: list[Recorded] = []
    for member in members:
        (remaining if siblings.include(_item_key(member)) else gone).append(member)
    return remaining, gone
