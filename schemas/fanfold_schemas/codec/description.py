"""The mark that tells a value from its plain JSON, and the value that a mark and that JSON stand for."""

import dataclasses
import math
from collections.abc import Callable
from datetime import datetime, time
from typing import Any

from pydantic import BaseModel

from fanfold_schemas.codec import kinds
from fanfold_schemas.codec.classes import Classes, remembered
from fanfold_schemas.codec.details import amended, details_of
from fanfold_schemas.codec.forms import built_in_image
from fanfold_schemas.codec.kinds import SCALARS, Opaque, Unwritable
from fanfold_schemas.marks import DETAILS, UNSET, Mark

_ABSENT: Any = object()

ByValidators = Callable[[type, Any], Any]
"""Makes an instance of a class from its JSON, with the class's own code."""


def identical(sent: Any, got: Any) -> bool:
    """Whether they are equal, and of the same types throughout. Their `details` may differ."""
    cls: Any = type(sent)
    if cls is not type(got):
        # A field of floats often holds an int, as its default.
        return (cls is int and type(got) is float and sent == got) or (_is_foreign_text(sent) and sent == got)
    if cls in SCALARS:
        return bool(sent == got) or (sent != sent and got != got)
    if cls is list or cls is dict:
        if len(sent) != len(got) or ((image := built_in_image(sent)) and image == built_in_image(got)):
            return len(sent) == len(got)
        if cls is list:
            return all(map(identical, sent, got))
        if kinds.is_json_object(sent):
            return kinds.is_json_object(got) and all(identical(sent[key], got.get(key, _ABSENT)) for key in sent)
    if not (kind := kinds.kind_of(cls)):
        return cls.__eq__ is object.__eq__ or (sent == got) is True
    (content, rest), (other_content, other_rest) = kind.reduce(sent), kind.reduce(got)
    if isinstance(sent, BaseModel):  # as for pydantic, it does not matter which fields were set
        rest, other_rest = ({**(each or {}), UNSET: None} for each in (rest, other_rest))
    elif isinstance(sent, datetime | time):
        rest = other_rest = None
    elif cls in (set, frozenset):
        content, other_content = (sorted(each, key=repr) for each in (content, other_content))
    return identical(content, other_content) and identical(rest, other_rest)


def _is_foreign_text(value: Any) -> bool:
    """Whether it is a library's string that is tied to other objects, as a parser's are. It travels as a `str`."""
    if not isinstance(value, str) or type(value) is str or not (kind := kinds.kind_of(type(value))):
        return False
    try:
        content, rest = kind.reduce(value)
        kind.rebuild(type(value), content, kinds.bare_form(rest))
    except (Unwritable, TypeError, RecursionError):
        return True
    return False


@dataclasses.dataclass(frozen=True)
class Describer:
    by_validators: ByValidators
    form_of: Callable[[Any], Any]
    """The JSON that an instance's own class writes."""
    is_finite: bool

    def mark(self, value: Any, shown: Any = _ABSENT) -> Mark:
        """Raises `Unwritable`."""
        cls = type(value)
        if cls is float and not math.isfinite(value):
            if self.is_finite:
                raise Unwritable("JSON has no NaN or infinity. Use None, or a string, in its place.")
        elif cls in SCALARS:
            return {} if identical(value, shown) else {"json": value}
        elif cls is list:
            return self._of_list(value, shown)
        elif kinds.is_json_object(value):
            return self._of_object(value, shown)
        elif _is_foreign_text(value):
            return self.mark(str.__str__(value), shown)
        try:
            return self._of_instance(value, shown)
        except Opaque:
            if (isinstance(value, BaseModel) or dataclasses.is_dataclass(value)) and (
                mark := self._by_validators(value, shown)
            ):
                return mark
            raise

    def _of_list(self, value: list[Any], shown: Any) -> Mark:
        mark: Mark = {}
        if type(shown) is not list or len(shown) != len(value):
            _refuse_secrets(value)
            shown = mark["json"] = kinds.bare_form(value)
        if (image := built_in_image(value)) is None or image != built_in_image(shown):
            mark |= {f".{place}": each for place, each in enumerate(map(self.mark, value, shown)) if each}
        return mark

    def _of_object(self, value: dict[str, Any], shown: Any) -> Mark:
        mark: Mark = {}
        if type(shown) is not dict:
            shown = mark["json"] = {}
        if without := [name for name in shown if name not in value]:
            mark["without"] = without
        for name, member in value.items():
            if each := self.mark(member, shown.get(name, _ABSENT)):
                mark[f".{name}"] = each
        return mark

    def _of_instance(self, value: Any, shown: Any) -> Mark:
        content, rest = kinds.reduce(value)
        inner = self.mark(content, shown)
        if "json" in inner:
            _refuse_secrets(value)
        mark = {"type": remembered(type(value)), **({"of": inner} if "type" in inner else inner)}
        return mark if rest is None else mark | {"with": self.mark(rest)}

    def _by_validators(self, value: Any, shown: Any) -> Mark | None:
        """For an instance that holds what cannot travel, such as a lock, if its class makes that anew."""
        try:
            form = self.form_of(value)
            if identical(value, self.by_validators(type(value), form)):
                mark = {"type": remembered(type(value)), "validate": True, **({} if form == shown else {"json": form})}
                return mark | {DETAILS: details} if (details := details_of(value)) else mark
        except Exception:
            pass  # the first reason is the one to give
        return None


def _refuse_secrets(value: Any) -> None:
    """A mark holds what the JSON does not show, and that must never be a secret."""
    if isinstance(value, kinds.SECRETS):
        raise Unwritable("It holds a secret, which would arrive as stars. Give handlers secrets in a resource.")
    if type(value) is list or kinds.is_json_object(value):
        for member in value if type(value) is list else value.values():
            _refuse_secrets(member)
    elif type(value) not in SCALARS:
        _refuse_secrets(kinds.reduce(value)[0])


@dataclasses.dataclass(frozen=True)
class Restorer:
    by_validators: ByValidators
    classes: Classes

    def value(self, mark: Mark, shown: Any) -> Any:
        """Raises `ValueError`, or whatever a mark that is not well formed leads to."""
        if "type" not in mark:
            return self._content(mark, mark.get("json", shown))
        cls = self.classes.find(mark["type"])
        if cls is None and shown is not None:
            return shown
        shown = mark.get("json", shown)
        if cls is None:
            return self._content(mark, shown)
        if mark.get("validate"):
            return amended(self.by_validators(cls, shown), mark.get(DETAILS))
        if (kind := kinds.kind_of(cls)) is None:
            raise ValueError(f"Its mark names {mark['type']}, which cannot travel.")
        content = self.value(mark["of"], shown) if "of" in mark else self._content(mark, shown)
        return kind.rebuild(cls, content, self.value(mark["with"], None) if "with" in mark else None)

    def _content(self, mark: Mark, shown: Any) -> Any:
        members = [(name[1:], each) for name, each in mark.items() if name[0] == "."]
        if type(shown) is list:
            shown = list(shown)
            for place, each in members:
                shown[int(place)] = self.value(each, shown[int(place)])
        elif type(shown) is dict:
            without = set(mark.get("without", ()))
            shown = {name: member for name, member in shown.items() if name not in without}
            for name, each in members:
                shown[name] = self.value(each, shown.get(name))
        return shown
