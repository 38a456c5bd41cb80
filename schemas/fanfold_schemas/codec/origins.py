"""Reads a value under one annotation that was written under another, or outside."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from types import GenericAlias
from typing import Any, Optional

from pydantic import PydanticUserError
from pydantic_core import from_json, to_json

from fanfold_schemas import marks
from fanfold_schemas.codec.details import amended
from fanfold_schemas.codec.traits import Traits
from fanfold_schemas.codec.typed import ANY, Codec, Misfit, codec_of_class, restorer_of
from fanfold_schemas.marks import BASE64, DETAILS_SIGN, DOLLAR, SIGN, Mark, bytes_of


@dataclass(frozen=True, eq=False)
class Written:
    """By a handler of this app, under this codec."""

    codec: Codec


@dataclass(frozen=True, eq=False)
class Outside:
    """By a person or another program. If it has a stamp, it has been through this codec's type."""

    codec: Codec = ANY
    is_ours: bool = False
    """This process wrote it, so it has every class that the value names."""


@dataclass(frozen=True, eq=False)
class ListOf:
    each: "Origin"


@dataclass(frozen=True, eq=False)
class ObjectOf:
    """A run's output."""

    members: Mapping[str, "Origin"]


Origin = Written | Outside | ListOf | ObjectOf
OUTSIDE = Outside()


def element_of(origin: Origin) -> Origin:
    """The origin of each element of a list."""
    if isinstance(origin, ListOf):
        return origin.each
    if isinstance(origin, ObjectOf):
        return OUTSIDE
    return type(origin)(origin.codec.element)


def _codecs(origin: Origin) -> list[Codec]:
    match origin:
        case ListOf(each):
            return _codecs(each)
        case ObjectOf(members):
            return [codec for member in members.values() for codec in _codecs(member)]
    return [origin.codec]


class ValueReader:
    """Gives a value as it was sent if that fits `codec`, and otherwise reads its plain JSON as `codec` says."""

    def __init__(self, codec: Codec, origin: Origin = OUTSIDE) -> None:
        self.codec, self.origin = codec, origin
        traits, each = codec.traits, origin.each if isinstance(origin, ListOf) else origin
        writers = _codecs(origin)
        self._classes = traits.classes.union(*(writer.traits.classes for writer in writers))
        self._written: Traits | None = each.codec.traits if isinstance(each, Written) else None
        self._is_same = False
        if isinstance(each, Written):
            written = each.codec.annotation
            whole = written if each is origin else GenericAlias(list, written)
            self._is_same = codec.annotation in (whole, Optional[whole])  # noqa: UP045
        # A parameter that names no class asks for the JSON form of what its writer named a class for.
        self._wants_json = traits.is_json
        is_doubtful = not isinstance(each, Outside) and any(writer.may_be_misread_by(codec) for writer in writers)
        self._may_be_misread = is_doubtful and not self._is_same
        self._takes_marks = traits.is_loose or "typed-dict" in traits.types or not traits.is_json
        self.read: Callable[[bytes], Any] = self._read
        """Raises `Misfit`."""
        if self._is_same and isinstance(origin, Written):
            self.read = origin.codec.decode

    def _read(self, data: bytes) -> Any:
        try:
            is_marked = DOLLAR in data and SIGN in data
            if is_marked and DETAILS_SIGN in data and (split := marks.split_details(data))[1]:
                return amended(self._read(split[0]), split[1])
            is_binary = DOLLAR in data and self.codec.traits.is_loose and BASE64.encode() in data
            if self._takes_marks and (is_marked or is_binary or self._may_be_misread):
                for value in self._as_sent(from_json(data)):
                    return value
            written = self.codec.traits if self._is_same else self._written
            return self.codec.read_plain(marks.plain(data) if is_marked else data, written)
        except Misfit:
            raise
        except Exception as error:
            raise Misfit.of(error) from error

    def _as_sent(self, parsed: Any) -> list[Any]:
        """The value, or nothing if it does not fit."""
        origin, mark = self.origin, marks.root_mark(parsed)
        is_mere_json = isinstance(origin, Outside) and marks.is_marked(parsed) and not mark
        if is_mere_json or (mark.get("validate") and "type" not in mark):
            return []
        try:
            value = self._restored(origin, parsed)
        except ValueError:
            # A class that the reader never named need not exist for it, but it must not get a parent in its place.
            if self._may_be_misread or self._is_same or self._wants_json or isinstance(origin, Outside):
                raise
            return []
        stamps = marks.stamps(mark)
        if self._is_same or (stamps and stamps[0] == self._stamp):
            return [value]
        written = origin.codec.traits if stamps and isinstance(origin, Outside) else self._written
        try:
            return [self.codec.converter(written).validate_python(value, by_alias=True, by_name=True)]
        except Exception:
            return []

    @cached_property
    def _stamp(self) -> str:
        return self.codec.stamps[0]

    def _restored(self, origin: Origin, parsed: Any) -> Any:
        if not marks.is_marked(parsed):
            if isinstance(origin, ListOf) and type(parsed) is list:
                return [self._restored(origin.each, element) for element in parsed]
            if isinstance(origin, ObjectOf) and type(parsed) is dict:
                return {name: self._restored(origin.members.get(name, OUTSIDE), each) for name, each in parsed.items()}
        if isinstance(origin, Written | Outside) and self._wants_json and not origin.codec.traits.is_json:
            shown = marks.unmarked(parsed)
            return _with_bytes(shown) if "bytes" in origin.codec.traits.types else shown
        if isinstance(origin, Written):
            return origin.codec.decode(to_json(parsed))
        return marks.replaced(parsed, partial(self._from_outside, origin if isinstance(origin, Outside) else OUTSIDE))

    def _from_outside(self, origin: Outside, mark: Mark, shown: Any) -> Any:
        is_trusted = origin.is_ours or marks.stamps(mark)[:1] == origin.codec.stamps[:1]
        return restorer_of(self._classes if is_trusted else self._reachable, is_trusted).value(mark, shown)

    @cached_property
    def _reachable(self) -> frozenset[type]:
        """A sender may use a subclass of any class that is named, and so the classes of that one's own fields."""
        found, pending = set(self._classes), list(self._classes)
        while pending:
            subclasses: list[type] = type.__subclasses__(pending.pop())
            for subclass in subclasses:
                with suppress(PydanticUserError, NameError):
                    pending += (new := codec_of_class(subclass).traits.classes - found)
                    found |= new
        return frozenset(found)


def _with_bytes(shown: Any) -> Any:
    if type(shown) is dict:
        return bytes_of(shown) if list(shown) == [BASE64] else {name: _with_bytes(each) for name, each in shown.items()}
    return list(map(_with_bytes, shown)) if type(shown) is list else shown
