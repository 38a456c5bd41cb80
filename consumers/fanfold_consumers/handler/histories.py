"""Long histories, kept from one lap to the next so that each lap is read and decoded once.

Every call may change the values that it gets. So decoded laps are lent to one call at a time, and those that it has
changed are decoded afresh for the next.
"""

import dataclasses
import datetime
import decimal
import enum
import gc
import operator
import pathlib
import threading
import uuid
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from itertools import chain, islice
from typing import Any

from pydantic import BaseModel

from fanfold_consumers.api.outputs import History
from fanfold_consumers.step.execution import Execution
from fanfold_schemas import values
from fanfold_schemas.values import ValueStore

_CACHE_BYTES = 64 * 1024 * 1024
_BYTES_PER_LAP = 500
_PAGE_LAPS = 64
_IMMUTABLE = frozenset([
    str, bytes, int, float, complex, bool, type(None), decimal.Decimal, uuid.UUID, pathlib.PosixPath, datetime.date,
    datetime.datetime, datetime.time, datetime.timedelta,
])  # fmt: skip


class _LapPage:
    """Some decoded laps, and a record of what each of their parts referred to."""

    def __init__(self) -> None:
        self.laps: list[Any] = []
        self._parts: list[object] = []
        self._containers: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._members: list[object] = []
        self._sizes: list[int] = []
        self._is_transparent = True
        self.was_used = False

    def extend(self, laps: list[Any]) -> None:
        self.laps += laps
        unseen, seen = list(laps), set()
        while unseen and self._is_transparent:
            kind = type(value := unseen.pop())
            if kind in _IMMUTABLE or isinstance(value, type | enum.Enum) or id(value) in seen:
                continue
            seen.add(id(value))
            if kind in (list, dict, set):
                self._containers.append(value)
                self._dicts += [value] * (kind is dict)
            elif isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
                getattr(value, "__dict__", None)  # which Python may make only when it is first asked for
            elif not isinstance(value, tuple | frozenset):
                self._is_transparent = False  # such as an array, whose changes cannot be seen
            self._parts.append(value)
            unseen += gc.get_referents(value)
        self._members, self._sizes = self._look()

    def _look(self) -> tuple[list[object], list[int]]:
        members = gc.get_referents(*self._parts)
        members += chain.from_iterable(self._dicts)
        return members, list(map(len, self._containers))

    def is_unchanged(self) -> bool:
        if not self.was_used:
            return True
        self.was_used = False
        members, sizes = self._look()
        same_shape = self._is_transparent and sizes == self._sizes and len(members) == len(self._members)
        return same_shape and all(map(operator.is_, members, self._members))


class _LentHistory(History[Any]):
    """Notes which pages a call reaches into, since only those can have been changed."""

    def __init__(self, pages: list[_LapPage], count: int) -> None:
        super().__init__(islice(chain.from_iterable(page.laps for page in pages), count))
        self._pages = pages

    def __getitem__(self, index: Any) -> Any:
        found, places = self._laps[index], range(len(self._laps))[index]
        for place in places if isinstance(places, range) else [places]:
            self._pages[place // _PAGE_LAPS].was_used = True
        return found

    def __iter__(self) -> Iterator[Any]:
        for page in self._pages:
            page.was_used = True
        return iter(self._laps)

    def __reduce__(self) -> tuple[Any, ...]:
        return History, (list(self),)


@dataclasses.dataclass
class _Laps:
    encoded: list[bytes] = dataclasses.field(default_factory=list)
    digests: list[str] = dataclasses.field(default_factory=lambda: [""])
    """Of the first none, one, two and so on."""
    last_sequence: int = -1
    size: int = 0
    spare_pages: dict[Hashable, list[_LapPage]] = dataclasses.field(default_factory=dict)
    """By parameter, while no call has them."""
    reading: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class Histories:
    def __init__(self, store: ValueStore) -> None:
        self._store = store
        self._cache: OrderedDict[int, _Laps] = OrderedDict()
        self._sizes: dict[int, int] = {}
        self._size = 0
        self._lock = threading.Lock()

    def lend(
        self, execution: Execution, parameter: Hashable, value: bytes, decode: Callable[[bytes], Any]
    ) -> History[Any]:
        target = values.reference(value)
        if "laps" not in target:
            return History(map(decode, values.elements(self._store, value)))
        laps, count = self._laps(target), target["count"]
        pages = laps.spare_pages.pop(parameter, [])
        for number, start in enumerate(range(0, count, _PAGE_LAPS)):
            if number == len(pages) or not pages[number].is_unchanged():
                pages[number : number + 1] = [_LapPage()]
            first, end = start + len(pages[number].laps), min(count, start + _PAGE_LAPS)
            if first < end:
                pages[number].extend(list(map(decode, laps.encoded[first:end])))
        execution.finishers += (lambda _error: laps.spare_pages.__setitem__(parameter, pages),)
        return _LentHistory(pages, count)

    def _laps(self, target: dict[str, Any]) -> _Laps:
        first, count = target["laps"], target["count"]
        with self._lock:
            laps = self._cache.setdefault(first, _Laps())
        self._read(laps, first, count)
        if laps.digests[count] != target["digest"]:  # a restored database has given the id out again
            self._read(laps := _Laps(), first, count)
        with self._lock:
            self._cache[first] = laps
            self._cache.move_to_end(first)
            self._size += laps.size - self._sizes.get(first, 0)
            self._sizes[first] = laps.size
            while self._size > _CACHE_BYTES and len(self._cache) > 1:
                self._size -= self._sizes.pop(self._cache.popitem(last=False)[0], 0)
        return laps

    def _read(self, laps: _Laps, first: int, count: int) -> None:
        with laps.reading:
            missing = count - len(laps.encoded)
            for sequence, output in self._store.laps(first, laps.last_sequence, missing) if missing > 0 else ():
                data, digest = values.resolve(self._store, output), values.digest_with_lap(laps.digests[-1], output)
                laps.encoded.append(data)
                laps.digests.append(digest)
                laps.last_sequence = sequence
                laps.size += len(data) + _BYTES_PER_LAP
