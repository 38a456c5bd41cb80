"""Validators made from an annotation's core schema, each changed for one job."""

from functools import partial
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from fanfold_schemas.codec.traits import FIELDS, VALIDATORS, Node, Traits, alias_paths, function_of, rewritten, without
from fanfold_schemas.marks import BASE64, bytes_of

_CONSTRAINTS = (
    "ge", "gt", "le", "lt", "multiple_of", "min_length", "max_length", "pattern", "max_digits", "decimal_places",
    "tz_constraint",
)  # fmt: skip


def json_reader(schema: Any, written: Traits | None, binary: bool) -> SchemaValidator:
    """Reads JSON that was written under a type with the traits `written`, or came from outside.

    With `binary` it also takes the plain form of bytes that are not UTF-8.
    """

    def change(node: Node, owner: Node) -> Node:
        node = _under_written_alias(_listed(node))
        if written:
            node = _as_written(node, owner, written)
        return _or_base64(node) if binary and node["type"] == "bytes" else node

    return SchemaValidator(rewritten(schema, change), _use_prebuilt=False)


def own_reader(schema: Any, traits: Traits, binary: bool) -> SchemaValidator:
    """Reads what was written under the same annotation."""
    # Constraints have been checked, and a default need not meet them. They stay where a writer learns from them.
    if not traits.validates and "union" not in traits.types:
        schema = rewritten(schema, lambda node, _: without(node, *_CONSTRAINTS))
    return json_reader(schema, traits, binary)


def python_reader(schema: Any, written: Traits | None = None) -> SchemaValidator:
    """Converts a Python value to the annotation. An instance of a class has been validated, and passes as it is."""

    def change(node: Node, owner: Node) -> Node:
        node = _listed(node)
        if node["type"] in ("model", "dataclass"):
            return {**node, "revalidate_instances": "never"}
        if node["type"] == "typed-dict":
            return keeping_extras(node)
        if node["type"] not in VALIDATORS:
            return node
        if cls := _class_validated_by(node):
            guard = partial(_unless_instance, cls)
            return dict(core_schema.no_info_wrap_validator_function(guard, without(node, "ref")))
        return _without_code(node) if written and function_of(node) in written.validators else node

    return SchemaValidator(rewritten(schema, change), _use_prebuilt=False)


def keeping_extras(node: Node) -> Node:
    """For a `TypedDict`, whose other keys pydantic would drop."""
    declared = node.get("extra_behavior") or node.get("config", {}).get("extra_fields_behavior")
    return node if declared in ("allow", "forbid") else {**node, "extra_behavior": "allow"}


def as_list(node: Node) -> Node:
    return {**node, "type": "list"}


def _listed(node: Node) -> Node:
    """Pydantic would give an `Iterable` as an iterator, which is empty when it is looked at twice."""
    return as_list(node) if node["type"] == "generator" else node


def _under_written_alias(node: Node) -> Node:
    written = node.get("serialization_alias")
    if node["type"] in FIELDS and written and written != node.get("validation_alias"):
        return {**node, "validation_alias": [[written], *alias_paths(node)]}
    return node


def _as_written(node: Node, owner: Node, written: Traits) -> Node:
    kind, is_written = node["type"], owner.get("cls") in written.classes
    if kind in VALIDATORS and not written.needs_its_code and function_of(node) in written.validators:
        return _without_code(node)
    if kind == "json" and "json" in written.types:
        return node.get("schema") or {"type": "any"}
    if is_written and node.get("computed_fields") and owner["config"].get("extra_fields_behavior") == "forbid":
        return {**node, "extra_behavior": "ignore"}
    return without(node, "now_op") if "now_op" in node else node  # a future date may have passed since


def _without_code(node: Node) -> Node:
    return without(node["schema"], "ref") if "schema" in node else {"type": "any"}


def _or_base64(node: Node) -> Node:
    field = core_schema.typed_dict_field(core_schema.str_schema())
    holder = core_schema.typed_dict_schema({BASE64: field}, extra_behavior="forbid")
    decoded = core_schema.no_info_after_validator_function(bytes_of, holder)
    return dict(
        core_schema.union_schema([without(node, "ref"), core_schema.chain_schema([decoded, without(node, "ref")])])
    )


def _class_validated_by(node: Node) -> type | None:
    """The class of which `node` is a model validator. Pydantic runs those on instances too."""
    inner = node
    while inner["type"] in VALIDATORS and "schema" in inner:
        inner = inner["schema"]
    cls = inner.get("cls") if inner["type"] in ("model", "dataclass") else None
    declared = getattr(getattr(cls, "__pydantic_decorators__", None), "model_validators", {})
    function = getattr(function_of(node), "__func__", function_of(node))
    if cls and not declared:  # a plain dataclass keeps its validators only as attributes
        declared = {name: each for base in cls.__mro__ for name, each in vars(base).items()}
        return cls if getattr(function, "__name__", None) in declared else None
    return cls if any(getattr(each.func, "__func__", each.func) is function for each in declared.values()) else None


def _unless_instance(cls: type, value: Any, validate: Any) -> Any:
    return value if isinstance(value, cls) else validate(value)
