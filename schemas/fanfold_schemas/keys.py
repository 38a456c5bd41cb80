"""An item's key: a field of it, or else its content and which occurrence it is. Never its index."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

from fanfold_schemas import limits
from fanfold_schemas.errors import Refused


class ContentKeys:
    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._occurrences: dict[int, int] = {}

    def of(self, elements: Iterable[bytes]) -> list[str]:
        keys = []
        for element in elements:
            key = blake2b(element, digest_size=7).hexdigest()
            # An int takes half the memory of its text, which counts at a million items.
            number = int(key, 16)
            if number in self._seen:
                self._occurrences[number] = occurrence = self._occurrences.get(number, 1) + 1
                key = f"{key}-{occurrence}"
            self._seen.add(number)
            keys.append(key)
        return keys


def field_key(element: Any, field: str) -> str:
    """The text of `element[field]`. Dots reach into nested objects."""
    value = element
    for name in field.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    if not isinstance(value, str | int | float):
        raise Refused(f"An item has no text or number in {field!r}: {repr(element)[:200]}. Give every item one.")
    key = str(value)
    if len(key) > limits.KEY_CHARS or "\0" in key:
        raise Refused(
            f"{key[:60]!r} in {field!r} cannot be a key: it may have {limits.KEY_CHARS} characters, and no NUL. "
            "Use a shorter field."
        )
    return key


class FieldKeys:
    """Finds duplicates among the explicit keys of a list."""

    def __init__(self, field: str) -> None:
        self._field = field
        self._seen: set[str] = set()
        self._duplicates: dict[str, None] = {}

    def add(self, elements: Iterable[Any]) -> None:
        for element in elements:
            key = field_key(element, self._field)
            if key in self._seen:
                self._duplicates[key] = None
            self._seen.add(key)

    def refuse_duplicates(self) -> None:
        if self._duplicates:
            named = ", ".join(map(repr, list(self._duplicates)[:10]))
            more = f" and {len(self._duplicates) - 10:,} more" if len(self._duplicates) > 10 else ""
            raise Refused(
                f"Duplicate keys in {self._field!r}: {named}{more}. "
                "Make them unique, or leave out key= to key items by their content."
            )
