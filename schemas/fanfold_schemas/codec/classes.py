"""The names by which marks know classes, and the classes behind those names."""

import functools
import importlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from fanfold_schemas.marks import is_library

_seen: WeakValueDictionary[str, type] = WeakValueDictionary()
"""By name, the class that this process last wrote or found. One that is local to a function has no other address."""


class UnknownClass(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"It holds an instance of {name}, a class that this worker does not have. Define the class at the top "
            "level of a module, and keep it while runs hold such values."
        )


def name_of(cls: type) -> str:
    module = cls.__module__
    if module == "__main__":  # a worker imports the script under its file's name
        module = Path(getattr(sys.modules[module], "__file__", module)).stem
    return cls.__qualname__ if module == "builtins" else f"{module}:{cls.__qualname__}"


def remembered(cls: type) -> str:
    _seen[name := name_of(cls)] = cls
    return name


@dataclass(frozen=True)
class Classes:
    """The classes that a reader may make."""

    annotated: frozenset[type]
    """These, and their subclasses."""
    is_trusted: bool
    """The app itself wrote the value, which may then be of any class."""

    def find(self, name: str) -> type | None:
        """None if the value is from outside, and is to be read from its JSON. Raises `UnknownClass`."""
        module, _, qualified = name.rpartition(":")
        if is_library(module) and (found := _imported(name)):
            return found
        if found := _by_name(self.annotated).get(name):
            return found
        seen = _seen.get(name)
        if seen and (self.is_trusted or any(cls in self.annotated for cls in seen.__mro__)):
            return seen
        # The same file has other names when it is run as a script, or from another folder.
        related, tail = list(_families(self.annotated)), name.rpartition(":")[0].rpartition(".")[2]
        named = [cls for cls in related if cls.__qualname__ == qualified]
        found = _only(cls for cls in named if name_of(cls).rpartition(":")[0].rpartition(".")[2] == tail)
        if not found and self.is_trusted:
            found = _only(named) or _imported(name) or _only(cls for cls in _families([object]) if _has_name(cls, name))
        if not found and name.endswith("]"):  # an instance of a generic model equals one of its origin
            found = self.find(name[: name.rindex("[", 0, name.index("[") + 1)])
        if not found and self.is_trusted:
            raise UnknownClass(name)
        if found:
            _seen[name] = found
        return found


@functools.lru_cache(maxsize=1024)
def _by_name(classes: frozenset[type]) -> dict[str, type | None]:
    names = {name_of(cls) for cls in classes}
    return {name: _only(cls for cls in classes if name_of(cls) == name) for name in names}


def _has_name(cls: type, name: str) -> bool:
    return isinstance(vars(cls).get("__module__"), str) and name_of(cls) == name


def _only(candidates: Iterable[type]) -> type | None:
    found = set(candidates)
    return found.pop() if len(found) == 1 else None


def _families(classes: Iterable[type]) -> Iterator[type]:
    for cls in classes:
        yield cls
        yield from _families(type.__subclasses__(cls))


def _imported(name: str) -> type | None:
    module, _, qualified = name.rpartition(":")
    if "__main__" in module or "<locals>" in qualified:
        return None
    try:
        found = sys.modules.get(module or "builtins") or importlib.import_module(module)
        found = functools.reduce(getattr, qualified.split("."), found)
    except (ImportError, AttributeError):
        return None
    return found if isinstance(found, type) else None
