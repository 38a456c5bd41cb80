"""A run's earlier generations, which a store may leave unread until a rule asks for them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, TypeVar

from fanfold_schemas.graph import GraphSpec

T = TypeVar("T")


class Archive(Protocol):
    """It belongs to one run. What it has not read has ended, so nothing changes that while the run is in memory."""

    def read_generations(self, number: int | None) -> None:
        """Add that one to the run if it exists, or with None all of them. Their visits stay unread."""

    def read_visits_of(self, number: int) -> None:
        """Add that generation's visits to it."""

    def read_visits(self, visit_id: int | None) -> None:
        """Read the generation of that visit with its visits, or with None every generation."""

    def graphs(self) -> list[GraphSpec]:
        """Of all the run's generations, when it was read."""

    def has_undone(self) -> bool:
        """Whether any generation had undone its effects, or been told that an ancestor had."""

    def corrections(self) -> int:
        """How many people had made in the run, when it was read."""


class OnDemand(Mapping[int, T]):
    """`loaded`, to which `read` adds the member that is asked for, or with None all of them."""

    def __init__(self, loaded: dict[int, T], read: Callable[[int | None], None]) -> None:
        self._loaded, self._read = loaded, read

    def __getitem__(self, key: int) -> T:
        if key not in self._loaded:
            self._read(key)
        return self._loaded[key]

    def __iter__(self) -> Iterator[int]:
        self._read(None)
        return iter(sorted(self._loaded))

    def __len__(self) -> int:
        self._read(None)
        return len(self._loaded)
