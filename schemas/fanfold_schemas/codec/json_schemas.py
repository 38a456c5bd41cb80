"""An annotation's JSON Schema, with what `fanfold_schemas.schema_checks` needs to check values as pydantic does."""

import enum
import functools
import itertools
import operator
import re
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import to_jsonable_python

from fanfold_schemas.codec import traits
from fanfold_schemas.codec.traits import LEAVES, MOMENTS, TEXTS, Node
from fanfold_schemas.schema_changes import NAMES, PYDANTIC, Schema
from fanfold_schemas.schema_checks import CHANGED, KEY, LEAF

_NOT_CHECKS = ("ref", "metadata", "serialization", "microseconds_precision")
_REWRITES = ("to_lower", "to_upper", "str_to_lower", "str_to_upper")
_SETTINGS = {
    "str": ("str_strip_whitespace", "str_min_length", "str_max_length", "regex_engine", *_REWRITES[2:]),
    "bytes": ("val_json_bytes",),
}
_MOST_FLAGS = 8


def json_schema(adapter: TypeAdapter[Any], code: list[str], mode: JsonSchemaMode) -> Schema:
    """Pydantic's own, so that it compares with those that are already stored, and the corrections beside it."""
    schema = adapter.json_schema(mode=mode, schema_generator=_WithNames)
    corrected = adapter.json_schema(mode=mode, schema_generator=_Corrected)
    extra = {**({"schema": corrected} if corrected != schema else {}), **({"code": code} if code else {})}
    return {**schema, PYDANTIC: extra} if extra else schema


class _WithNames(GenerateJsonSchema):
    """Reordering an `auto()` enum or a named tuple changes what stored values mean, and must change the schema."""

    def enum_schema(self, schema: Any) -> Schema:
        members = {member.name: to_jsonable_python(member.value) for member in schema["members"]}
        numbered = {name: value for name, value in members.items() if not isinstance(value, str)}
        return super().enum_schema(schema) | ({NAMES: numbered} if numbered else {})

    def named_tuple_schema(self, schema: Any) -> Schema:
        places = {field["name"]: place for place, field in enumerate(schema["fields"])}
        return super().named_tuple_schema(schema) | {NAMES: places}


class _Corrected(_WithNames):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._settings: list[Node] = [{}]
        self._unshared: set[str] = set()

    def generate(self, schema: Any, mode: JsonSchemaMode = "validation") -> Schema:
        # A plain dataclass takes the settings of each model that holds it, and one definition cannot stand for all.
        nodes = [node for node, _ in traits.nodes_of(schema)]
        first = {node["ref"]: node.get("config") for node in nodes if "ref" in node}
        self._unshared = {node["ref"] for node in nodes if "ref" in node and node.get("config") != first[node["ref"]]}
        self._unshared -= {node.get("schema_ref") for node in nodes}
        return super().generate(schema, mode)

    def generate_inner(self, schema: Any) -> Schema:
        if schema.get("ref") in self._unshared:
            schema = traits.without(schema, "ref")
        self._settings.append(schema.get("config", self._settings[-1]))
        try:
            found = super().generate_inner(schema)
            own = self.resolve_ref_schema(found) if "ref" in schema and "$ref" in found else found
            self._correct(schema, own)
        finally:
            self._settings.pop()
        return found

    def _correct(self, node: Node, part: Schema) -> None:
        kind, is_input = node["type"], self.mode == "validation"
        if self._is_unknowable(node):
            for word in part.keys() - {"title", "description", "default"}:
                del part[word]
        elif not is_input and traits.has_user_serializer(node):
            return
        elif kind == "function-wrap" and node["schema"]["type"] in TEXTS and not traits.is_user_validator(node):
            part[LEAF] = self._leaf(node["schema"], part)
        elif kind in LEAVES:
            if leaf := self._leaf(node, part):
                part[LEAF] = leaf
        elif kind == "enum" and issubclass(node["cls"], enum.Flag):
            part.pop("enum", None)
            part.update(_combinations(node["cls"]))
        elif "keys_schema" in node:
            self._correct_keys(node["keys_schema"], part)
        elif kind in ("model-fields", "dataclass-args", "typed-dict") and is_input:
            _add_other_names(node, part)
        changes = (traits.is_user_validator(node) and kind != "function-before") or traits.has_initialiser(node)
        if changes and not is_input:
            part[CHANGED] = True
        if kind in traits.FIELDS and "format" in part and _bare(node)["type"] == "str":
            del part["format"]  # it is a note for people, which pydantic does not check

    def _is_unknowable(self, node: Node) -> bool:
        """Whether only code can say what the JSON may be."""
        if self.mode != "validation":
            return traits.has_user_serializer(node) and not node["serialization"].get("return_schema")
        return bool(
            (traits.is_user_validator(node) and node["type"] != "function-after")
            or node.get("custom_init")
            or node.get("on_error")
            or traits.has_missing_hook(node)
            or any(len(path) > 1 for _, field in traits.fields_of(node) for path in traits.alias_paths(field))
        )

    def _leaf(self, node: Node, part: Schema, always: bool = False) -> Schema | None:
        """None where the type, the format and the constraints of `part` say it all."""
        kind, settings = node["type"], self._settings[-1]
        leaf = traits.without(node, *_NOT_CHECKS)
        config = {name: settings[name] for name in _SETTINGS.get(kind, ()) if settings.get(name)}
        if settings.get("strict") and kind in ("int", *MOMENTS):
            leaf.setdefault("strict", True)
        if isinstance(pattern := leaf.get("pattern"), re.Pattern):
            leaf |= {"pattern": pattern.pattern, "flags": pattern.flags}
        if self.mode != "validation":
            leaf = traits.without(leaf, "now_op", "strict")
            if any(each.get(name) for each in (leaf, config) for name in _REWRITES):
                return {"type": "str"}  # its constraints are on the text before the change of case
            if kind == "bytes" and (config or part.get("format") != "binary"):
                return {"type": "bytes"}  # its length is not that of its text
            if kind in MOMENTS and part.get("type", "string") != "string":
                return None
        said = {"type", "min_length", "max_length", "pattern", "version", "allow_inf_nan"}
        if kind in ("int", "float"):
            said |= {"ge", "gt", "le", "lt", "multiple_of"}
        if kind != "int" and kind not in MOMENTS:
            said.add("strict")
        always = always or (kind == "bytes" and part.get("format") != "binary")
        if always or kind in TEXTS or config or any(leaf[name] not in (None, False) for name in leaf.keys() - said):
            return dict(to_jsonable_python(leaf | ({"config": config} if config else {})))
        return None

    def _correct_keys(self, keys: Node, part: Schema) -> None:
        if keys["type"] == "definition-ref" or keys["type"] in ("enum", "literal"):
            listed = self.resolve_ref_schema(self.generate_inner(keys))
            allowed = listed.get("enum", [listed["const"]] if "const" in listed else None)
            part.pop("propertyNames", None)
            if allowed:
                part["propertyNames"] = {"enum": list(to_jsonable_python(dict.fromkeys(allowed)))}
        elif keys["type"] not in LEAVES or "serialization" in keys:
            part.pop("propertyNames", None)
            if patterns := part.pop("patternProperties", None):
                part["additionalProperties"] = next(iter(patterns.values()))
        elif keys["type"] == "bytes" and self.mode != "validation":
            part.pop("propertyNames", None)
        elif keys["type"] != "str" or self._leaf(keys, {}) or "patternProperties" in part:
            part[KEY] = self._leaf(keys, {}, always=True)


def _bare(node: Node) -> Node:
    return _bare(node["schema"]) if node["type"] in (*traits.FIELDS, "default", "nullable") else node


def _add_other_names(node: Node, part: Schema) -> None:
    """A field is read under its name and under each of its aliases."""
    properties, required = part.get("properties", {}), part.get("required", [])
    for name, field in traits.fields_of(node):
        aliases = [path[0] for path in traits.alias_paths(field)]
        names = list(dict.fromkeys([*aliases, field.get("serialization_alias", name), name]))
        if len(names) > 1 and names[0] in properties:
            for other in names[1:]:
                properties.setdefault(other, properties[names[0]])
            if names[0] in required:
                required.remove(names[0])
                part.setdefault("allOf", []).append({"anyOf": [{"required": [each]} for each in names]})


def _combinations(flags: type[enum.Flag]) -> Schema:
    members = [member.value for member in flags]
    if len(members) > _MOST_FLAGS or issubclass(flags, int):
        return {"type": "integer"}
    subsets = (each for size in range(len(members) + 1) for each in itertools.combinations(members, size))
    return {"enum": sorted({functools.reduce(operator.or_, subset, 0) for subset in subsets})}
