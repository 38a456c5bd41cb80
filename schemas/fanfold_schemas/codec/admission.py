"""Values that enter from outside: how a sender writes one, and how it passes through its type's code, once."""

import copy
import dataclasses
from typing import Any

from pydantic import BaseModel

from fanfold_schemas import marks
from fanfold_schemas.codec.details import details_of, with_details
from fanfold_schemas.codec.edits import edited
from fanfold_schemas.codec.kinds import Unwritable
from fanfold_schemas.codec.origins import Outside, ValueReader
from fanfold_schemas.codec.traits import makes_something
from fanfold_schemas.codec.typed import ANY, Codec, Misfit, codec_of_class
from fanfold_schemas.defaults import may_vary


def sent(value: Any) -> bytes:
    """For a sender that does not know the annotation. An instance says that it has been through its own class."""
    return codec_of_class(type(value)).encode(value) if isinstance(value, BaseModel) else ANY.encode(value)


def given(codec: Codec, value: Any) -> bytes:
    """For a sender that has the input's type, and so passes the value through it here. Raises `Misfit`."""
    data = sent(value)
    if not codec.traits.code and (marks.SIGN not in data or codec.is_read_from(value, marks.plain(data))):
        plain = marks.plain(data)
        return marks.literal(plain) if marks.SIGN in plain else with_details(plain, details_of(value))
    return admitted_input(codec, data, is_ours=True)


def sent_each_time(value: Any) -> bytes:
    """As `sent`, for the input of many runs. A default that was worked out is left for each run to make anew."""
    data, template = ANY.encode(value), _without_made_defaults(value)
    return data if template is value else ANY.write_unverified(template)


def _without_made_defaults(value: Any) -> Any:
    """`value` itself if it has none."""
    if type(value) in (list, tuple):
        members = list(map(_without_made_defaults, value))
        return value if all(new is old for new, old in zip(members, value, strict=True)) else type(value)(members)
    is_instance = isinstance(value, BaseModel) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__"))
    if type(value) is not dict and not is_instance:
        return value
    held, made = value.__dict__ if is_instance else value, set()
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        unset = {name: fields[name] for name in fields.keys() - value.model_fields_set}
        made = {name for name, each in unset.items() if makes_something(each.default_factory) or may_vary(each.default)}
    kept = {name: _without_made_defaults(each) for name, each in held.items() if name not in made}
    if not made and all(kept[name] is held[name] for name in held):
        return value
    if not is_instance:
        return kept
    object.__setattr__(template := copy.copy(value), "__dict__", kept)
    return template


def admitted_input(codec: Codec, data: bytes, previous: bytes | None = None, is_ours: bool = False) -> bytes:
    """The input as its type makes it, with its defaults fixed. Raises `Misfit`.

    Its plain form stays what was sent, so that the same trigger is known again and items keep their keys. If it is an
    edit of the input `previous`, whatever was not edited stays as it was. `is_ours` says that this process wrote it.
    """
    reader = ValueReader(codec, Outside(codec, is_ours))
    try:
        value = reader.read(data) if previous is None else edited(reader, previous, data)
        return codec.write_marked(value, sent=marks.plain(data))
    except Misfit:
        raise
    except Exception as error:
        raise Misfit.of(error) from error


def admitted_answer(codec: Codec, data: bytes) -> bytes:
    """As `admitted_input`, but its plain form is what the type made of it, since a label is read from that."""
    value = ValueReader(codec, Outside(codec)).read(data)
    try:
        try:
            return codec.write_marked(value, stamped=True)
        except Unwritable:  # a secret, say, which only its sender can write
            return codec.write_marked(value, sent=marks.plain(data))
    except Misfit:
        raise
    except Exception as error:
        raise Misfit.of(error) from error
