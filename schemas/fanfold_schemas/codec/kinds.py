"""The kinds of Python value that JSON lacks. Each is reduced to simpler values, and rebuilt with no user code run."""

import base64
import dataclasses
import functools
import importlib
import ipaddress
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import AnyUrl, BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import SchemaValidator, to_json, to_jsonable_python

from fanfold_schemas.codec import instances
from fanfold_schemas.marks import BASE64, Details, bytes_of

SCALARS = (str, int, float, bool, type(None))
SECRETS = (SecretStr, SecretBytes, Secret)

_MADE_FROM_TEXT = (
    Decimal, UUID, Fraction, PurePath, ZoneInfo, AnyUrl, complex,
    ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network,
)  # fmt: skip
_DURATIONS = SchemaValidator({"type": "timedelta"})
_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float, str, Counter)}


class Unwritable(ValueError):
    """Part of a value that no mark can describe."""


class Opaque(Unwritable):
    """An object of no known kind, which the class that holds it may still be able to make."""


class Kind(NamedTuple):
    reduce: Callable[[Any], tuple[Any, Any]]
    """Gives the content, which the plain JSON shows too, and whatever else is needed."""
    rebuild: Callable[[Any, Any, Any], Any]
    """Takes the class, and those two."""


def _simple(content: Callable[[Any], Any], make: Callable[[Any, Any], Any] = lambda cls, each: cls(each)) -> Kind:
    return Kind(lambda value: (content(value), None), lambda cls, each, _: make(cls, each))


def bytes_form(value: bytes) -> str | dict[str, str]:
    try:
        return bytes(value).decode()
    except UnicodeDecodeError:
        return {BASE64: base64.b64encode(value).decode()}


def ordered(members: Collection[Any]) -> list[Any]:
    """A set's members in an order that is the same in every process, because an item's key is made from its JSON."""
    types = set(map(type, members))
    if types <= {int, float, bool}:
        return list(members)
    return sorted(members) if types == {str} else sorted(members, key=lambda member: to_json(bare_form(member)))


def key_text(key: Any) -> str:
    if type(key) is str:
        return key
    try:
        return str(next(iter(to_jsonable_python({key: None}))))
    except Exception:
        form = bare_form(key)
        return form if isinstance(form, str) else to_json(form).decode()


def _reduce_dict(value: dict[Any, Any]) -> tuple[dict[str, Any], Any]:
    content = {key_text(key): member for key, member in value.items()}
    if len(content) < len(value):
        raise Unwritable("Two keys of a dict have the same text, as 1 and '1' do. Use keys of one type.")
    keys = {text: key for text, key in zip(content, value, strict=True) if type(key) is not str}
    return content, keys or None


def _rebuild_dict(content: dict[str, Any], keys: dict[str, Any] | None) -> dict[Any, Any]:
    return {keys.get(text, text): member for text, member in content.items()} if keys else content


def _reduce_defaultdict(value: defaultdict[Any, Any]) -> tuple[Any, Any]:
    name = getattr(value.default_factory, "__name__", None)
    if _FACTORIES.get(name or "") is not value.default_factory:
        raise Unwritable("The factory of a defaultdict cannot travel. Pass dict(...) of it.")
    return dict(value), name


def zone_of(moment: Any) -> Details:
    """What the text of a datetime or a time leaves out."""
    zone = moment.tzinfo
    found = {"zone": zone.key} if isinstance(zone, ZoneInfo) and zone.key else {}
    return found | {"fold": 1} if moment.fold else found


def in_zone(moment: Any, details: Details | None) -> Any:
    """The reverse of `zone_of`. The instant stays, even if the zone's rules here are not those of the writer."""
    if not details:
        return moment
    zone = ZoneInfo(details["zone"]) if "zone" in details else moment.tzinfo
    placed = moment.replace(tzinfo=zone, fold=details.get("fold", 0))
    return placed if moment.utcoffset() in (None, placed.utcoffset()) else moment.astimezone(zone)


def _zoned(text_of: Callable[[Any], Any], make: Callable[[Any, Any], Any]) -> Kind:
    return Kind(
        lambda value: (text_of(value), zone_of(value) or None), lambda cls, text, zone: in_zone(make(cls, text), zone)
    )


def _reduce_array(value: Any) -> tuple[Any, Any]:
    return value.tolist(), [value.dtype.str, list(value.shape)]


def _rebuild_array(cls: Any, content: Any, facts: Any) -> Any:
    array = importlib.import_module("numpy").array(content, facts[0]).reshape(facts[1])
    return array if issubclass(type(array), cls) else array[()]


def _reduce_index(index: Any) -> tuple[Any, Any]:
    return index.tolist(), [str(index.dtype), list(index.names)]


def _rebuild_index(cls: Any, labels: Any, facts: Any) -> Any:
    (dtype, names), pandas = facts, importlib.import_module("pandas")
    if cls is pandas.MultiIndex:
        return cls.from_tuples(labels, names=names)
    if cls is pandas.RangeIndex:
        step = labels[1] - labels[0] if labels[1:] else 1
        return cls(*((labels[0], labels[-1] + step, step) if labels else (0,)), name=names[0])
    return pandas.Index(labels, dtype=dtype, name=names[0])


def _reduce_frame(frame: Any) -> tuple[Any, Any]:
    return frame.to_dict("records"), [frame.index, frame.columns, list(map(str, frame.dtypes))]


def _rebuild_frame(cls: Any, rows: Any, facts: Any) -> Any:
    index, columns, types = facts
    return cls(rows, index=index, columns=columns).astype(dict(zip(columns, types, strict=True)))


def _extension_of(base: Any) -> Kind:
    """For a subclass of a built-in type."""

    def reduce(value: Any) -> tuple[Any, Any]:
        return str.__str__(value) if base is str else base(value), instances.attributes_of(value) or None

    def rebuild(cls: Any, content: Any, attributes: Any) -> Any:
        value = base.__new__(cls, content)
        if base in (list, dict, set):
            base.__init__(value, content)
        return instances.with_attributes(value, attributes or {})

    return Kind(reduce, rebuild)


_EXACT: dict[type, Kind] = {
    dict: Kind(_reduce_dict, lambda _, content, keys: _rebuild_dict(content, keys)),
    float: _simple(str),  # only one that is not finite is reduced
    tuple: _simple(list),
    set: _simple(ordered),
    frozenset: _simple(ordered),
    **dict.fromkeys(
        (bytes, bytearray),
        _simple(bytes_form, lambda cls, form: cls(form.encode() if isinstance(form, str) else bytes_of(form))),
    ),
    deque: Kind(lambda value: (list(value), value.maxlen), lambda cls, members, most: cls(members, most)),
    OrderedDict: _simple(dict),
    Counter: _simple(dict),
    defaultdict: Kind(_reduce_defaultdict, lambda cls, content, name: cls(_FACTORIES.get(name), content)),
    timedelta: _simple(to_jsonable_python, lambda _, text: _DURATIONS.validate_python(text)),
    re.Pattern: Kind(lambda value: (value.pattern, value.flags), lambda _, text, flags: re.compile(text, flags)),
}
# By name, so that neither library is imported for a program that does not use it.
_OF_LIBRARIES = {
    ("numpy", "ndarray"): Kind(_reduce_array, _rebuild_array),
    ("numpy", "generic"): Kind(_reduce_array, _rebuild_array),
    ("pandas", "Timestamp"): _zoned(lambda value: value.isoformat(), lambda cls, text: cls(text)),
    ("pandas", "Timedelta"): _simple(lambda value: value.isoformat()),
    ("pandas", "Index"): Kind(_reduce_index, _rebuild_index),
    ("pandas", "DataFrame"): Kind(_reduce_frame, _rebuild_frame),
    ("pandas", "Series"): Kind(
        lambda value: (value.tolist(), [value.index, str(value.dtype), value.name]),
        lambda cls, content, facts: cls(content, *facts),
    ),
}
_BY_BASE: tuple[tuple[Any, Kind], ...] = (
    (BaseModel, Kind(instances.reduce_model, instances.rebuild_model)),
    (Enum, _simple(lambda member: member.value)),
    (SECRETS, _simple(lambda secret: secret.get_secret_value())),
    ((datetime, time), _zoned(to_jsonable_python, lambda cls, text: cls.fromisoformat(text))),
    (date, _simple(to_jsonable_python, lambda cls, text: cls.fromisoformat(text))),
    (_MADE_FROM_TEXT, _simple(str)),
    *((base, _extension_of(base)) for base in (str, int, float, bytes, tuple, list, dict, set, frozenset)),
)


@functools.lru_cache(maxsize=4096)
def kind_of(cls: type) -> Kind | None:
    if cls in _EXACT:
        return _EXACT[cls]
    for base in cls.__mro__:
        if kind := _OF_LIBRARIES.get((base.__module__.partition(".")[0], base.__name__)):
            return kind
    if dataclasses.is_dataclass(cls):
        return Kind(instances.reduce_dataclass, instances.rebuild_dataclass)
    return next((kind for base, kind in _BY_BASE if issubclass(cls, base)), None)


def reduce(value: Any) -> tuple[Any, Any]:
    cls: Any = type(value)
    if kind := kind_of(cls):
        return kind.reduce(value)
    raise Opaque(
        f"It holds an object of an unknown type: {type(value)}. Use JSON types, a dataclass or a pydantic model."
    )


def is_json_object(value: Any) -> bool:
    return type(value) is dict and all(type(key) is str for key in value)


def bare_form(value: Any) -> Any:
    """The JSON of all of a value's content, with no serializer of the user's applied."""
    if type(value) in SCALARS:
        return value if type(value) is not float or value - value == 0 else None
    if type(value) is list:
        return list(map(bare_form, value))
    if is_json_object(value):
        return {name: bare_form(member) for name, member in value.items()}
    return bare_form(reduce(value)[0])
