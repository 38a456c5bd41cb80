"""A value's plain JSON. It is what pydantic writes, wherever pydantic can write it."""

import dataclasses
import functools
import marshal
from collections.abc import Iterator
from typing import Any, NoReturn

from pydantic import BaseModel, TypeAdapter
from pydantic_core import PydanticSerializationUnexpectedValue, SchemaSerializer, core_schema, to_jsonable_python

from fanfold_schemas.codec import kinds
from fanfold_schemas.codec.traits import CLASSES, SETS, Node, rewritten, without
from fanfold_schemas.codec.variants import as_list, keeping_extras

_NUMBERS = ("int", "float", "bool")


def strict_writer(schema: Any) -> SchemaSerializer:
    """With `warnings="error"`, it refuses whatever is not as the annotation says."""

    def change(node: Node, _: Node) -> Node:
        if node["type"] == "typed-dict" and (open_node := keeping_extras(node)) is not node:
            return {**open_node, "extras_schema": {"type": "any", "serialization": _UNEXPECTED}}
        return _in_order(node)

    return SchemaSerializer(rewritten(schema, change), _use_prebuilt=False)


def lenient_writer(schema: Any) -> SchemaSerializer:
    """It also writes bytes that are not UTF-8, arrays, the fields of a subclass and the other keys of a `TypedDict`."""
    by_content = core_schema.plain_serializer_function_ser_schema(plain_form)

    def change(node: Node, owner: Node) -> Node:
        kind, config = node["type"], owner.get("config", {})
        is_text = kind == "bytes" and config.get("ser_json_bytes", "utf8") == "utf8"
        if (kind == "any" or is_text) and "serialization" not in node:
            return {**node, "serialization": by_content if kind == "any" else _BYTES}
        if kind == "dict" and node.get("keys_schema", {}).get("serialization") in (by_content, _BYTES):
            return {**node, "keys_schema": {"type": "any", "serialization": _KEYS}}
        if kind == "typed-dict":
            node, config = keeping_extras(node), {}
        has_extras = "allow" in (node.get("extra_behavior"), config.get("extra_fields_behavior"))
        if has_extras and kind in ("typed-dict", "model-fields"):
            return {"extras_schema": {"type": "any", "serialization": by_content}, **node}
        if kind in CLASSES:
            write, inner = functools.partial(_write_instance, node["cls"]), without(node, "ref")
            return {
                "type": "any",
                "serialization": core_schema.wrap_serializer_function_ser_schema(write, schema=inner),
            }
        return _in_order(node)

    return SchemaSerializer(rewritten(schema, change), _use_prebuilt=False)


def _write_instance(cls: type, value: Any, write: Any) -> Any:
    return plain_form(value) if type(value) is not cls and isinstance(value, cls) else write(value)


def write_leniently(writer: SchemaSerializer, value: Any) -> bytes:
    return writer.to_json(value, by_alias=True, warnings=False, fallback=plain_form)


def _in_order(node: Node) -> Node:
    if node["type"] == "generator":
        return as_list(node)
    if node["type"] not in SETS or "serialization" in node or node.get("items_schema", {}).get("type") in _NUMBERS:
        return node
    listing = core_schema.list_schema(node.get("items_schema"))
    return {**node, "serialization": core_schema.wrap_serializer_function_ser_schema(_write_set, schema=listing)}


def _write_set(value: Any, write: Any) -> Any:
    if not isinstance(value, set | frozenset):
        raise PydanticSerializationUnexpectedValue(f"Expected a set, and got a {type(value).__name__}")
    return write(kinds.ordered(value))


def plain_form(value: Any) -> Any:
    """For a value that has no annotation."""
    if type(value) in kinds.SCALARS:
        return value
    if isinstance(value, BaseModel) or hasattr(type(value), "__pydantic_serializer__"):
        cls: Any = type(value)
        return _writer_of(cls).to_python(value, mode="json", by_alias=True, warnings=False, fallback=plain_form)
    if isinstance(value, dict):
        return {kinds.key_text(key): plain_form(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain_form, value))
    if not (isinstance(value, set | frozenset) or dataclasses.is_dataclass(value)):
        try:
            return to_jsonable_python(value)
        except Exception:
            pass  # its kind may know better, and otherwise says what is wrong
    return plain_form(kinds.reduce(value)[0])


def _refuse(_: Any) -> NoReturn:
    raise PydanticSerializationUnexpectedValue("A TypedDict has a key that it does not declare")


_UNEXPECTED = core_schema.plain_serializer_function_ser_schema(_refuse)
_BYTES = core_schema.plain_serializer_function_ser_schema(plain_form)
_KEYS = core_schema.plain_serializer_function_ser_schema(kinds.key_text)


@functools.lru_cache(maxsize=4096)
def _writer_of(cls: type) -> SchemaSerializer:
    adapter: TypeAdapter[Any] = TypeAdapter(cls)
    adapter.rebuild()
    return lenient_writer(adapter.core_schema)


def with_lists(value: Any) -> Any:
    """`value`, with each iterator in it read into a list, since writing may look at a value more than once."""
    if type(value) in kinds.SCALARS or built_in_image(value):
        return value
    if isinstance(value, Iterator):
        return list(map(with_lists, value))
    if type(value) in (list, tuple):
        return type(value)(map(with_lists, value))
    if type(value) is dict:
        return {key: with_lists(member) for key, member in value.items()}
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        # The sender's own iterator is spent by now, so its instance gets the list too.
        for name, member in list(getattr(value, "__dict__", {}).items()):
            if _holds_iterator(member):
                vars(value)[name] = with_lists(member)
            elif type(member) not in kinds.SCALARS:
                with_lists(member)
    return value


def _holds_iterator(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return not built_in_image(value) and any(map(_holds_iterator, value.values() if type(value) is dict else value))
    return type(value) not in kinds.SCALARS and isinstance(value, Iterator)


def built_in_image(value: Any) -> bytes | None:
    """If it is made of built-in types only: bytes that are equal for two such values only if the values are."""
    try:
        return marshal.dumps(value, 2)  # later versions also record which objects are shared
    except ValueError:
        return None
