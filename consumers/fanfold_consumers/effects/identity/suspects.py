"""A set of earlier effects that a call may repeat. There may be a million, so rows are read only as they are needed."""

import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from fanfold_consumers.effects.functions import EffectFunction
from fanfold_consumers.effects.identity import likeness
from fanfold_consumers.effects.identity.suspicion import Suspicion
from fanfold_consumers.ports.history import Level, Origin, Recorded
from fanfold_consumers.step.execution import step_ref
from fanfold_consumers.step.services import Services
from fanfold_schemas import values
from fanfold_schemas.effects.rows import EffectRow
from fanfold_schemas.effects.states import ABSENT

_PAGE_SIZE = 512

Asked = Container[tuple[str, str, str, str]]
"""The run, node, name and key of each effect that a step has called for."""


class Vantage(NamedTuple):
    """From where the earlier effects are looked at, and the function whose annotations read their arguments."""

    services: Services
    function: EffectFunction
    level: Level


class Suspects:
    """The steps of a visit share it, so one that has been adopted, taken over or undone is dropped when it is read."""

    def __init__(
        self, vantage: Vantage, origin: Origin, suspicion: Suspicion, members: Iterable[Recorded], can_be_paired: bool
    ) -> None:
        self.origin, self.suspicion, self.can_be_paired = origin, suspicion, can_be_paired
        self.level = vantage.level
        self.adopted_by: set[str] = set()
        """The code of the handlers that have since asked for one of them under its own key."""
        self._vantage = vantage
        self._members = {member.id: member for member in members}
        self._lock = threading.RLock()
        self._indexes: dict[str, dict[object, list[int]]] = {}
        self._items = likeness.ItemLikeness(
            self.level.graphs.get(origin.seen_in, self.level.graph), origin.owner, self.level.graph, self.level.node
        )

    def any(self, asked: Asked) -> EffectRow | None:
        size = 1
        while True:
            with self._lock:
                ids = list(islice(self._members, size))
            if not ids or (rows := self._standing(ids, asked)):
                return rows[0] if ids else None
            size = _PAGE_SIZE

    def with_arguments(self, arguments: bytes, asked: Asked) -> list[EffectRow]:
        function = self._vantage.function
        index = self._index(
            "arguments", lambda: self._by_row(lambda row: likeness.of_arguments(function, row.arguments))
        )
        return self._some(index.get(likeness.of_arguments(function, arguments), []), asked)

    def with_key(self, key: str, asked: Asked) -> list[EffectRow]:
        return self._some(self._index("key", lambda: self._by_row(lambda row: row.key)).get(key, []), asked)

    def of_item(self, key: str, item: Callable[[], bytes], asked: Asked) -> list[EffectRow]:
        """Those of the item with this key, or else of the one that was like it."""
        by_key = self._index("item key", lambda: ((each.item_key, each.id) for each in self._members.values()))
        if not (ids := by_key.get(key)) and (data := item()):
            by_content = self._index("item", self._by_item)
            ids = [one for digest in self._items.of_current(data) for one in by_content.get(digest, ())]
        return self._standing(ids or [], asked)

    def _some(self, ids: list[int], asked: Asked) -> list[EffectRow]:
        """A few of them, which are as good as each other."""
        while True:
            with self._lock:
                while ids and ids[-1] not in self._members:
                    ids.pop()
                some = ids[-16:]
            if not some or (rows := self._standing(some, asked)):
                return rows if some else []

    def _standing(self, ids: list[int], asked: Asked) -> list[EffectRow]:
        rows = {seen.row.id: seen.row for seen in self._vantage.services.ledger.read(ids)} if ids else {}
        found = []
        with self._lock:
            for member in filter(None, map(self._members.get, ids)):
                row = rows.get(member.id)
                if row and row.asked_at == member.asked_at and row.state not in ABSENT and row.identity not in asked:
                    found.append(row)
                    continue
                del self._members[member.id]
                if row and row.asked_at != member.asked_at and row.formerly is None:
                    self.adopted_by.add(row.handler_code)
        return found

    def _index(self, name: str, pairs: Callable[[], Iterable[tuple[object, int]]]) -> dict[object, list[int]]:
        with self._lock:
            if name not in self._indexes:
                index = defaultdict(list)
                for value, effect in pairs():
                    index[value].append(effect)
                self._indexes[name] = index
            return self._indexes[name]

    def _pages(self) -> Iterator[list[Recorded]]:
        members = iter(self._members.values())
        while page := list(islice(members, _PAGE_SIZE)):
            yield page

    def _by_row(self, value_of: Callable[[EffectRow], object]) -> Iterator[tuple[object, int]]:
        for page in self._pages():
            for seen in self._vantage.services.ledger.read([member.id for member in page]):
                yield value_of(seen.row), seen.row.id

    def _by_item(self) -> Iterator[tuple[object, int]]:
        services = self._vantage.services
        for page in self._pages():
            by_visit = defaultdict(list)
            for member in page:
                step = step_ref(member.step_id)
                by_visit[step.visit].append((step.item, member))
            for visit, members in by_visit.items():
                items = services.ledger.history.items(visit, [index for index, _ in members])
                for index, member in members:
                    if (item := items.get(index)) and item.input and item.key == member.item_key:
                        yield self._items.of_earlier(values.resolve(services.values, item.input)), member.id
