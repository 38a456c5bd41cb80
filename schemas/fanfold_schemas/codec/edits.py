"""A rerun's edited input. What was edited passes through its validators, and the rest stays as the run had it."""

import contextlib
import dataclasses
import functools
from typing import Any

from pydantic import BaseModel, RootModel, ValidationError
from pydantic_core import core_schema

from fanfold_schemas import marks, values
from fanfold_schemas.codec import kinds, variants
from fanfold_schemas.codec.description import identical
from fanfold_schemas.codec.instances import with_attributes
from fanfold_schemas.codec.origins import ValueReader
from fanfold_schemas.codec.traits import Node, alias_paths, fields_of, nodes_of, rewritten
from fanfold_schemas.codec.typed import Misfit, codec_of_class

_ABSENT: Any = object()


class _OtherClass(Exception):
    """The edit makes an instance into another member of its union."""


def edited(reader: ValueReader, previous_data: bytes, data: bytes) -> Any:
    """Raises `Misfit`, or pydantic's own error."""
    old, new = values.parse_plain(previous_data), values.parse_plain(data)
    try:
        previous = reader.read(previous_data)
    except Misfit:  # the edit may be there to mend just that
        return reader.read(data)
    try:
        mixed = _mixed(previous, old, new)
        return _restored(previous, old, new, _validated(reader.codec.converter(None), mixed))
    except Exception:
        # The edit changed its shape, or a validator takes nothing but the form in which a value is sent.
        value = reader.read(data)
        if not identical(previous, _with_defaults_of(previous, reader.read(marks.plain(previous_data)))):
            raise  # its plain form is not what it was made from, so the rest of it would change
        return _with_defaults_of(previous, value)


def _validated(validator: Any, value: Any) -> Any:
    return validator.validate_python(value, strict=False, by_alias=True, by_name=True)


def _members(value: Any) -> dict[Any, Any] | None:
    """A list's or a mapping's, by the index or the key that each has in JSON."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return {kinds.key_text(key): each for key, each in value.items()} if isinstance(value, dict) else None


def _is_instance(value: Any) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(value)


def _mixed(previous: Any, old: Any, new: Any) -> Any:
    """`new`, with the value from before in each place that was not edited."""
    if identical(old, new):
        return previous
    if isinstance(previous, RootModel):
        return _mixed(previous.root, old, new)
    if _is_instance(previous) and type(old) is type(new) is dict:
        with contextlib.suppress(_OtherClass):
            return _instance(previous, old, new)
    before, was, now = _members(previous), _members(old), _members(new)
    if before is None or was is None or now is None or before.keys() != was.keys():
        return new
    mixed = {key: _mixed(before[key], was[key], each) if key in was else each for key, each in now.items()}
    return mixed if type(new) is dict else list(mixed.values())


def _restored(previous: Any, old: Any, new: Any, value: Any) -> Any:
    """Validating a list or a mapping validates all its members, so those that were not edited are put back."""
    if identical(old, new):
        return previous
    before, was, now, made = map(_members, (previous, old, new, value))
    if type(value) not in (list, tuple, dict) or not (before and was and now and made):
        return value
    if before.keys() != was.keys() or made.keys() != now.keys():
        return value
    members = [_restored(before[key], was[key], now[key], each) if key in was else each for key, each in made.items()]
    return dict(zip(value, members, strict=True)) if type(value) is dict else type(value)(members)


def _instance(previous: Any, old: dict[str, Any], new: dict[str, Any]) -> Any:
    """As pydantic does on assignment, it runs the validators of the edited fields, and those of the whole class."""
    cls: Any = type(previous)
    schema = codec_of_class(cls).core_schema
    own = (node for node, owner in nodes_of(schema) if owner.get("cls") is cls)
    keys = {name: _key_of(name, field, old | new) for node in own for name, field in fields_of(node)}
    others = {key: each for key, each in new.items() if key not in keys.values()}
    has_extras = getattr(previous, "__pydantic_extra__", None) is not None
    if not has_extras and not identical(others, {key: old[key] for key in old if key not in keys.values()}):
        raise _OtherClass
    held = {name: getattr(previous, name) for name in keys if hasattr(previous, name)}
    kept = {name: each for name, each in held.items() if identical(*(d.get(keys[name], _ABSENT) for d in (old, new)))}
    changed = {
        name: _mixed(held.get(name), old.get(key, _ABSENT), new[key])
        for name, key in keys.items()
        if name not in kept and key in new
    }

    def made(passing: dict[str, Any], raw: dict[str, Any]) -> Any:
        given = {keys[name]: each for name, each in (passing | raw).items()}
        extra = others if has_extras else {}
        return _validated(variants.python_reader(_passing(schema, cls, passing)), extra | given)

    try:
        value = made(kept, changed)
    except ValidationError as error:
        if any(each["type"] == "literal_error" and len(each["loc"]) == 1 for each in error.errors()):
            raise _OtherClass from None
        raise
    fixed = {
        name: _restored(held.get(name), old.get(keys[name]), new[keys[name]], getattr(value, name)) for name in changed
    }
    if moved := [name for name in kept if not identical(kept[name], getattr(value, name))]:
        # A field that follows from the edit is updated. One that would change with no edit at all has had its turn.
        unedited = made(held, {})
        fixed |= {name: kept[name] for name in moved if identical(getattr(unedited, name), getattr(value, name))}
    if isinstance(value, BaseModel):
        fixed["__pydantic_fields_set__"] = (previous.model_fields_set & kept.keys()) | changed.keys()
    return with_attributes(value, fixed)


def _key_of(name: str, field: Node, present: dict[str, Any]) -> str:
    names = [field.get("serialization_alias"), *(path[0] for path in alias_paths(field))]
    return next((each for each in names if each in present), name)


def _passing(schema: Any, cls: type, passing: dict[str, Any]) -> Any:
    """The schema, changed so that these very values pass their fields of `cls` untouched."""

    def change(node: Node, owner: Node) -> Node:
        for name, field in fields_of(node) if owner.get("cls") is cls else ():
            if name in passing:
                holder = field["schema"] if field["schema"]["type"] == "default" else field
                unless = functools.partial(_unless_it_is, passing[name])
                holder["schema"] = core_schema.no_info_wrap_validator_function(unless, holder["schema"])
                field["validation_alias"] = [[field.get("serialization_alias", name)], *alias_paths(field)]
        return node

    return rewritten(schema, change)


def _unless_it_is(kept: Any, value: Any, validate: Any) -> Any:
    return value if value is kept else validate(value)


def _with_defaults_of(previous: Any, value: Any) -> Any:
    if isinstance(value, BaseModel) and type(value) is type(previous):
        for name, field in type(value).model_fields.items():
            if field.default_factory and name not in value.model_fields_set | previous.model_fields_set:
                value.__dict__[name] = getattr(previous, name)
            else:
                _with_defaults_of(getattr(previous, name), getattr(value, name))
    elif (before := _members(previous)) and (now := _members(value)):
        for key in before.keys() & now.keys():
            _with_defaults_of(before[key], now[key])
    return value
