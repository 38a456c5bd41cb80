"""The schemas of what a handler reads, and of what its effects record, for its node's contract."""

from types import GenericAlias, NoneType
from typing import Any, NotRequired, get_type_hints

from typing_extensions import TypedDict

from fanfold.workflow import type_schemas
from fanfold_consumers.api.outputs import History, Outputs
from fanfold_consumers.effects.definition import EffectDefinition
from fanfold_schemas.errors import WorkflowError
from fanfold_schemas.schema_changes import Schema, parts_of


def read_schema(annotation: Any) -> Schema:
    """It is empty for a type that pydantic can read but cannot describe."""
    present = type_schemas.without(annotation, NoneType)[0]
    if type_schemas.origin(present) in (list, Outputs, History, *type_schemas.ITERATORS):
        present = GenericAlias(list, type_schemas.element(present))
    try:
        return type_schemas.schema_of(present, "validation")
    except WorkflowError:
        return {}


def effect_schema(effect: EffectDefinition) -> Schema:
    """Of an object that holds its arguments by name, and its result as `return`."""
    hints = get_type_hints(effect.function.call, include_extras=True)
    recorded = {"return": hints.get("return", Any)}
    for name, parameter in effect.function.signature.parameters.items():
        annotation = hints.get(name, Any)
        recorded[name] = annotation if parameter.default is parameter.empty else NotRequired[annotation]
    return read_schema(TypedDict("Recorded", recorded))  # type: ignore[operator]


def drop_unused_defaults(read: Schema, written: Schema) -> None:
    """A handler writes every field of a model, so whoever reads that same model never falls back on a default."""
    written_fields = {(part.get("title"), name) for part in parts_of(written) for name in part.get("properties", ())}
    for part in parts_of(read):
        for name, field in part.get("properties", {}).items():
            if (part.get("title"), name) in written_fields:
                field.pop("default", None)
