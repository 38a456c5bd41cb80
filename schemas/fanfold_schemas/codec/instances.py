"""The state of a pydantic model or a dataclass, and an instance made from it without its validators."""

import dataclasses
import functools
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from fanfold_schemas.marks import UNSET

_PRIVATE = "private"
_ATTRIBUTES = "attributes"


def attributes_of(value: Any) -> dict[str, Any]:
    """What it holds in attributes, less what a `cached_property` can work out again."""
    cls: Any = type(value)
    found = dict(getattr(value, "__dict__", ()))
    for name in _slots(cls):
        if hasattr(value, name):
            found[name] = getattr(value, name)
    return {
        name: each
        for name, each in found.items()
        if name != "__orig_class__" and not isinstance(getattr(cls, name, None), functools.cached_property)
    }


@functools.lru_cache(maxsize=4096)
def _slots(cls: type) -> list[str]:
    declared = (vars(base).get("__slots__", ()) for base in cls.__mro__)
    names = [name for each in declared for name in ([each] if isinstance(each, str) else each)]
    return [name for name in names if not name.startswith("__")]


def with_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    for name, each in attributes.items():
        object.__setattr__(value, name, each)
    return value


def reduce_model(model: BaseModel) -> tuple[Any, Any]:
    cls, held = type(model), model.__dict__
    fields = cls.__pydantic_fields__
    content = {name: held[name] for name in fields if name in held}
    rest: dict[str, Any] = {}
    if model.__pydantic_private__:
        rest[_PRIVATE] = model.__pydantic_private__
    # Without code of its own to set them, other attributes are a library's notes, such as the id of a request.
    if len(held) > len(content) and (cls.__pydantic_post_init__ or cls.__pydantic_decorators__.model_validators):
        others = {name: each for name, each in attributes_of(model).items() if name not in fields}
        rest |= {_ATTRIBUTES: others} if others else {}
    if unset := [name for name in content if name not in model.__pydantic_fields_set__]:
        rest[UNSET] = unset
    if cls.__pydantic_root_model__:
        return held["root"], rest or None
    return content | (model.__pydantic_extra__ or {}), rest or None


def rebuild_model(cls: type[BaseModel], content: Any, rest: dict[str, Any] | None) -> BaseModel:
    given, rest = {"root": content} if cls.__pydantic_root_model__ else content, rest or {}
    if not cls.__pydantic_complete__:
        cls.model_rebuild()
    fields, allows_others = cls.__pydantic_fields__, cls.model_config.get("extra") == "allow"
    others = {name: each for name, each in given.items() if name not in fields}
    held: dict[str, Any] = {}
    for name, field in fields.items():
        if name not in given and (field.is_required() or (others and not allows_others)):
            raise _changed(cls, name)
        held[name] = given[name] if name in given else field.get_default(call_default_factory=True, validated_data=held)
    private = rest.get(_PRIVATE, {})
    for name, attribute in cls.__private_attributes__.items():
        if name not in private and attribute.default_factory is None and attribute.default is not PydanticUndefined:
            private = {**private, name: attribute.get_default()}
    state = {
        "__dict__": held | rest.get(_ATTRIBUTES, {}),
        "__pydantic_fields_set__": given.keys() - rest.get(UNSET, ()),
    }
    if not cls.__pydantic_root_model__:
        state["__pydantic_extra__"] = others if allows_others else None
    if cls.__private_attributes__ or not cls.__pydantic_root_model__:
        state["__pydantic_private__"] = private if cls.__private_attributes__ else None
    return with_attributes(object.__new__(cls), state)  # type: ignore[no-any-return]


def reduce_dataclass(value: Any) -> tuple[Any, Any]:
    held = attributes_of(value)
    content = {
        field.name: getattr(value, field.name) for field in dataclasses.fields(value) if hasattr(value, field.name)
    }
    return content, {name: each for name, each in held.items() if name not in content} or None


def rebuild_dataclass(cls: Any, content: dict[str, Any], others: dict[str, Any] | None) -> Any:
    fields = {field.name: field for field in dataclasses.fields(cls)}
    held = {name: each for name, each in content.items() if name in fields}
    is_renamed = len(held) < len(content)
    for name, field in fields.items():
        if name not in held and field.init:
            if is_renamed or field.default is field.default_factory is dataclasses.MISSING:
                raise _changed(cls, name)
            held[name] = field.default_factory() if callable(field.default_factory) else field.default
    return with_attributes(object.__new__(cls), held | (others or {}))


def _changed(cls: type, field: str) -> ValueError:
    return ValueError(f"It was written before {cls.__name__} had the field {field!r}. Rerun the node that gave it.")
