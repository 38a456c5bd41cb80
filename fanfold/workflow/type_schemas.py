"""Annotations as codecs and JSON Schemas, and what those schemas say."""

import copy
import functools
import operator
from collections import abc
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import PydanticUserError
from pydantic.errors import PydanticUndefinedAnnotation

from fanfold.workflow.refusals import suggest
from fanfold_schemas.codec.typed import Codec
from fanfold_schemas.errors import WorkflowError
from fanfold_schemas.schema_changes import PYDANTIC

Schema = dict[str, Any]

ITERATORS = (abc.Iterator, abc.Iterable, abc.Generator)
STREAMS = (*ITERATORS, abc.AsyncIterator, abc.AsyncIterable, abc.AsyncGenerator)
LISTS = (list, abc.Sequence)


def origin(annotation: Any) -> Any:
    return get_origin(annotation) or annotation


def element(annotation: Any) -> Any:
    return next(iter(get_args(annotation)), Any)


def without(annotation: Any, unwanted: type) -> tuple[Any, bool]:
    """A union less its members of that class, and whether it had any."""
    if get_origin(annotation) is Annotated:
        inner, *metadata = get_args(annotation)
        rest, found = without(inner, unwanted)
        return Annotated[rest, *metadata], found
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    kept = [member for member in members if not (isinstance(member, type) and issubclass(member, unwanted))]
    return functools.reduce(operator.or_, kept) if kept else Any, len(kept) < len(members)


def codec_for(annotation: Any) -> Codec:
    try:
        return Codec(annotation)
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        raise _not_json(annotation, error) from None


def schema_of(annotation: Any, mode: Literal["validation", "serialization"]) -> Schema:
    if _is_built_in(annotation):
        return copy.deepcopy(_built_in_schema(annotation, mode))
    try:
        return codec_for(annotation).json_schema(mode)
    except PydanticUserError as error:
        raise _not_json(annotation, error) from None


def _is_built_in(annotation: Any) -> bool:
    """Such an annotation means the same wherever it is written, and most nodes have one."""
    if get_origin(annotation) in (list, dict):
        return all(map(_is_built_in, get_args(annotation)))
    return any(annotation is each for each in (Any, None, NoneType, str, int, float, bool))


@functools.cache
def _built_in_schema(annotation: Any, mode: Literal["validation", "serialization"]) -> Schema:
    return Codec(annotation).json_schema(mode)


def _not_json(annotation: Any, error: PydanticUserError | PydanticUndefinedAnnotation) -> WorkflowError:
    cause = error.message.split(". ")[0].splitlines()[0]
    return WorkflowError(
        f"{annotation!r} cannot travel as JSON ({cause}). Use JSON types, a dataclass or a pydantic model. "
        "A numpy array or a pandas object travels, with its type, where the annotation or the field is Any."
    )


def alternatives(schema: Schema, root: Schema) -> list[Schema]:
    """What a value may be, with references followed and unions opened."""
    if "$ref" in schema:
        return alternatives(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {}), root)
    members = schema.get("anyOf") or schema.get("oneOf")
    return [found for member in members for found in alternatives(member, root)] if members else [schema]


def items_of(schema: Schema) -> Schema | None:
    """The schema of a list's elements: empty if unknown, None if the value need not be a list."""
    options = alternatives(schema, schema)
    if any(option.get("type", "array") != "array" for option in options):
        return None
    items = options[0].get("items") if len(options) == 1 else None
    return {**items, "$defs": schema.get("$defs", {})} if items else {}


def check_field(schema: Schema, path: str, of: str) -> None:
    """Refuse a dotted `path` that no value of `schema` can have."""
    options = alternatives(schema, schema)
    for name in path.split("."):
        if any(_is_open(option) for option in options):
            return
        fields = [option.get("properties", {}) for option in options]
        options = [found for each in fields if name in each for found in alternatives(each[name], schema)]
        if not options:
            known = [field for each in fields for field in each]
            raise WorkflowError(f"{name!r} is not a field of {of}. {suggest(name, known)}")


def _is_open(schema: Schema) -> bool:
    others = schema.get("additionalProperties", "properties" not in schema)
    return schema.get("type", "object") == "object" and others is not False


def is_label(schema: Schema) -> bool:
    return all(option.get("type") == "string" for option in alternatives(schema, schema))


def with_any_label(schema: Schema, field: str) -> Schema:
    """Loosen a decision's schema in place: it is the whitelist that must catch an unknown label."""
    if corrected := schema.get(PYDANTIC, {}).get("schema"):
        with_any_label(corrected, field)
    for option in alternatives(schema, schema):
        if field in option.get("properties", {}):
            option["properties"][field] = {"type": "string"}
        elif option.get("type") == "string":
            option.pop("enum", None)
            option.pop("const", None)
    if "oneOf" in schema:
        schema["anyOf"] = schema.pop("oneOf")
    return schema
