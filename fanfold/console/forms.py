"""A form made from a JSON Schema, and the value that its fields give back."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fanfold_schemas import values
from fanfold_schemas.errors import Refused

Schema = dict[str, Any]

_KINDS = {"string": "text", "integer": "integer", "number": "number", "boolean": "choice"}


@dataclass(frozen=True)
class Field:
    name: str
    """The field's name. It is empty if the field is the whole payload."""
    title: str
    description: str
    kind: str
    """text, integer, number, choice or json. All but text are sent as JSON."""
    required: bool
    nullable: bool
    choices: dict[str, str]
    """The caption of each choice, by its value as JSON."""
    default: str


def fields_of(schema: Schema, label_field: str | None) -> list[Field]:
    """`label_field` is left out: the form's buttons give it."""
    top = _resolved(schema, schema)
    if "properties" not in top:
        return [] if label_field else [_field("", top, schema, True)]
    required = top.get("required", ())
    return [
        _field(name, each, schema, name in required) for name, each in top["properties"].items() if name != label_field
    ]


def payload_of(schema: Schema, label_field: str | None, label: str | None, form: Mapping[str, Any]) -> Any:
    payload = {}
    for field in fields_of(schema, label_field):
        text = form.get(f"field.{field.name}", "")
        if field.kind == "text" and (text or (field.default and not field.nullable)):
            payload[field.name] = text
        elif text.strip():
            payload[field.name] = json_of(text, field.title)
        elif field.required:
            raise Refused(f"{field.title} is required.")
        elif field.nullable:
            payload[field.name] = None
    top = _resolved(schema, schema)
    if label_field:
        return payload | {label_field: label} if top.get("type") == "object" else label
    return payload if "properties" in top else payload.get("")


def json_of(text: str, what: str) -> Any:
    try:
        return values.parse(text.encode())
    except ValueError as error:
        raise Refused(f"{what} is not JSON: {error}. Put a string in double quotes.") from None


def _resolved(schema: Schema | bool, root: Schema) -> Schema:
    if isinstance(schema, bool):
        return {}
    return root["$defs"][schema["$ref"].rpartition("/")[2]] | schema if "$ref" in schema else schema


def _field(name: str, given: Schema, root: Schema, required: bool) -> Field:
    schema = _resolved(given, root)
    options = [_resolved(each, root) for each in schema.get("anyOf", ())]
    others = [each for each in options if each.get("type") != "null"]
    nullable = len(others) < len(options)
    if len(others) == 1:
        schema = others[0] | schema
    kind = _KINDS.get(str(schema.get("type")), "json")
    choices = {"true": "Yes", "false": "No"} if kind == "choice" else {}
    if allowed := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        kind, choices = "choice", {json.dumps(each): str(each) for each in allowed}
    default = schema.get("default")
    shown = "" if default is None else str(default) if kind == "text" else json.dumps(default)
    title = name.replace("_", " ").capitalize() or "Payload"
    return Field(name, title, schema.get("description", ""), kind, required and not nullable, nullable, choices, shown)


_EDITABLE_CHARS = 20_000


def with_defaults(document: Any, schema: Schema) -> Any:
    """A run's input, with the fields that it left to their defaults."""
    if not isinstance(document, dict):
        return document
    declared = _resolved(schema, schema).get("properties", {}).items()
    return {name: each["default"] for name, each in declared if isinstance(each, dict) and "default" in each} | document


def editable(document: Any) -> dict[str, str]:
    """The top-level fields of a run's input that fit in a form: a string as it is, anything else as JSON."""
    texts = {
        name: "\n".join(value.replace("\r\n", "\n").split("\r"))  # as a browser gives it back
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False)
        for name, value in (document.items() if isinstance(document, dict) else ())
        if name and "." not in name
    }
    return {name: text for name, text in texts.items() if len(text) <= _EDITABLE_CHARS and "\0" not in text}


def changes_to(document: Any, form: Mapping[str, Any]) -> dict[str, Any]:
    changes = {}
    for name, before in editable(document).items():
        after = form.get(f"field.{name}", before).replace("\r\n", "\n")
        if after != before:
            changes[name] = after if isinstance(document[name], str) else json_of(after, name)
    return changes
