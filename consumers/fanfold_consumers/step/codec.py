"""Between Python values and JSON, as a handler's annotations describe them. What does not fit raises `Invalid`."""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaValidator

from fanfold_consumers.errors import Invalid
from fanfold_consumers.step.failures import text_of
from fanfold_schemas.codec.origins import ValueReader
from fanfold_schemas.codec.typed import Misfit
from fanfold_schemas.fidelity import check_faithful, why_unwritable


def read(reader: ValueReader, subject: str, data: bytes) -> Any:
    try:
        return reader.read(data)
    except Misfit as misfit:
        raise Invalid(f"{subject} {misfit}") from misfit.__cause__


def write(encode: Callable[[Any], bytes], value: Any, subject: str = "The output") -> bytes:
    try:
        return encode(value)
    except Misfit as misfit:
        raise Invalid(f"{subject} {misfit}") from misfit.__cause__


def decode(adapter: TypeAdapter[Any], subject: str, data: bytes) -> Any:
    try:
        return _reader(adapter).validate_json(data, by_alias=True, by_name=True)
    except Exception as error:
        raise _misfit(subject, error) from error


@lru_cache(maxsize=4096)
def _reader(adapter: TypeAdapter[Any]) -> Any:
    """A validator that also reads each field under the alias that it is written with."""
    schema = _with_written_aliases(adapter.core_schema)
    return adapter.validator if schema is adapter.core_schema else SchemaValidator(schema, _use_prebuilt=False)


def _with_written_aliases(schema: Any) -> Any:
    """`schema` itself if nothing in it needs changing."""
    if type(schema) in (list, tuple):
        members = [_with_written_aliases(member) for member in schema]
        return schema if all(map(operator.is_, members, schema)) else type(schema)(members)
    if type(schema) is not dict:
        return schema
    copy = {name: _with_written_aliases(member) for name, member in schema.items()}
    written, read = schema.get("serialization_alias"), schema.get("validation_alias") or []
    if isinstance(written, str) and written != read:
        paths = [[read]] if isinstance(read, str) else [read] if read and not isinstance(read[0], list) else read
        return {**copy, "validation_alias": [[written], *paths]}
    return schema if all(map(operator.is_, copy.values(), schema.values())) else copy


def encode(adapter: TypeAdapter[Any], value: Any, subject: str = "The output") -> bytes:
    try:
        value = adapter.validator.validate_python(value, by_alias=True, by_name=True)
        data = adapter.serializer.to_json(value, by_alias=True, warnings="error")
        check_faithful(data, lambda: adapter.serializer.to_python(value))
    except Exception as error:
        raise _misfit(subject, error) from error
    return data


def _misfit(subject: str, error: Exception) -> Invalid:
    if not isinstance(error, ValidationError):
        return Invalid(f"{subject} does not fit its annotation: {why_unwritable(text_of(error))}")
    first = error.errors(include_url=False)[0]
    where = f" at {'.'.join(map(str, first['loc']))}" if first["loc"] else ""
    return Invalid(f"{subject} does not fit its annotation{where}: {first['msg']}\n{text_of(error)}")
