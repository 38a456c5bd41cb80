"""Compares JSON Schemas by what they mean for values, whatever they say to people and however they are laid out."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import to_json

from fanfold_schemas.defaults import steady

Schema = dict[str, Any]

EACH = "*"
"""In a path: each element of a list, or each value of a mapping."""

PYDANTIC = "x-pydantic"
"""Says how to check values more exactly (see `schema_checks`). What a stored value means does not depend on it."""

NAMES = "x-names"
"""What each number of an enum, or each place of a named tuple, stands for. Release 0.1.0 did not store it."""

# A union's discriminator only repeats the constants of its members.
_MEANINGLESS = frozenset(
    ["title", "description", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "$defs", "discriminator"]
) | {PYDANTIC}
_NESTED = ("items", "additionalProperties", "propertyNames", "contentSchema")
_NESTED_BY_NAME = ("properties", "patternProperties")
_NESTED_IN_ORDER = ("anyOf", "oneOf", "allOf", "prefixItems")


@dataclass(frozen=True)
class SchemaChange:
    path: tuple[str, ...]
    kind: Literal["extended", "added", "removed", "reassigned", "changed"]
    """`extended` is a new optional field that the old schema lets through. `added` is any other new field.
    Under `reassigned`, a value that still fits stands for something else."""
    how: str

    def __str__(self) -> str:
        return f"{'.'.join(self.path)} {self.how}" if self.path else f"it {self.how}"


def schema_changes(old: Schema, new: Schema, *, defaults: bool = True) -> list[SchemaChange]:
    """Empty if they mean the same. Without `defaults`, a changed default is no change."""
    return list(_SchemaWalk(old, new, defaults).changes())


def meaning_of(schema: Schema, *, defaults: bool = True) -> bytes:
    """Text that two schemas share only if they mean the same."""
    references: list[str] = []

    def plain(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        found: dict[str, Any] = {}
        for word, value in sorted(part.items()):
            if word == "$ref":
                if value not in references:
                    references.append(value)
                found[word] = references.index(value)
            elif word in _NESTED:
                found[word] = plain(value)
            elif word in _NESTED_BY_NAME:
                found[word] = {name: plain(member) for name, member in sorted(value.items())}
            elif word in _NESTED_IN_ORDER:
                found[word] = list(map(plain, value))
            elif word not in _MEANINGLESS and (defaults or word != "default"):
                found[word] = _comparable(part, word)
        return found

    # Each definition may add references, which the loop then reaches.
    meaning = to_json([plain(schema), *(plain(_definition(reference, schema)) for reference in references)])
    if extra := schema.get(PYDANTIC):  # a stored graph must have it, for the orchestrator to check by it
        return meaning + to_json(bool(extra.get("code"))) + meaning_of(extra.get("schema", {}), defaults=False)
    return meaning


def mapped(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy, with `change` applied to every schema within it, and then to itself."""

    def inner(part: Any) -> Any:
        return mapped(part, change) if isinstance(part, dict) else part

    copy = dict(schema)
    for word, value in schema.items():
        if word in _NESTED:
            copy[word] = inner(value)
        elif word in (*_NESTED_BY_NAME, "$defs"):
            copy[word] = {name: inner(member) for name, member in value.items()}
        elif word in _NESTED_IN_ORDER:
            copy[word] = list(map(inner, value))
    return change(copy)


def parts_of(schema: Schema) -> Iterator[Schema]:
    """It, and every schema within it or among its definitions."""
    yield schema
    within = [schema.get(word) for word in _NESTED]
    within += [member for word in (*_NESTED_BY_NAME, "$defs") for member in schema.get(word, {}).values()]
    within += [member for word in _NESTED_IN_ORDER for member in schema.get(word, ())]
    for member in within:
        if isinstance(member, dict):
            yield from parts_of(member)


def defaults_of(schema: Schema) -> dict[str, list[str]]:
    """By a field's name: the default of each field that has that name, at any depth."""
    found: dict[str, list[str]] = {}
    for part in parts_of(schema):
        for name, field in part.get("properties", {}).items():
            if isinstance(field, dict) and "default" in field:
                found.setdefault(name, []).append(_comparable(field, "default"))
    return found


def is_loose(schema: Schema) -> bool:
    """Whether some part of a value may have fields that the schema does not name, as under `dict` or `Any`."""
    return any(
        part.keys() <= {*_MEANINGLESS, "default"}
        or (part.get("type") == "object" and part.get("additionalProperties", "properties" not in part) is not False)
        for part in parts_of(schema)
    )


def is_strict(schema: Schema) -> bool:
    """Whether some part of a value is refused for having a field that the schema does not name."""
    return any(part.get("additionalProperties") is False for part in parts_of(schema))


def _definition(reference: str, root: Schema) -> Schema:
    found: Schema = root if reference == "#" else root.get("$defs", {}).get(reference.rpartition("/")[2], {})
    return found


def _comparable(schema: Schema, word: str) -> Any:
    """A keyword's value as text, with no order where it has none."""
    value = steady(schema[word]) if word == "default" else schema[word]
    if isinstance(value, list) and (word in ("enum", "required", "type") or schema.get("uniqueItems")):
        return f"[{','.join(sorted(map(_text, value)))}]"
    return _text(value)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{_text(name)}:{_text(each)}' for name, each in sorted(value.items()))}}}"
    return to_json(value, inf_nan_mode="null").decode()  # as in a stored graph


def _opened(part: Any, root: Schema) -> Schema:
    """With its reference followed, and one spelling for each thing that it says."""
    found: Schema = dict(part) if isinstance(part, dict) else {} if part else {"not": {}}
    while "$ref" in found:
        reference = found.pop("$ref")
        found = _definition(reference, root) | found
    if "oneOf" in found:
        found["anyOf"] = found.pop("oneOf")
    if "const" in found:
        found["enum"] = [found.pop("const")]
    return {word: value for word, value in found.items() if word not in _MEANINGLESS}


def _members(union: Schema, root: Schema) -> list[tuple[list[Any], Any]]:
    """Each with what identifies it, and in that order. A new optional field changes only the last of those facts."""
    found = []
    for member in union["anyOf"]:
        opened = _opened(member, root)
        if opened.keys() == {"anyOf"}:
            found += _members(opened, root)
            continue
        fields = {name: _opened(each, root) for name, each in opened.get("properties", {}).items()}
        tags = sorted((name, _text(each["enum"])) for name, each in fields.items() if len(each.get("enum", ())) == 1)
        rest = [_comparable(opened, word) if word in opened else "" for word in ("format", "enum", "required")]
        found.append(([str(opened.get("type")), tags, *rest, sorted(fields)], member))
    return sorted(found, key=lambda entry: entry[0])


def _are_told_apart(members: list[tuple[list[Any], Any]]) -> bool:
    """Whether a value's type or tag says which member it is, so that no new field can move it to another."""
    marks = [(kind, str(tags)) for (kind, tags, *_), _ in members if kind in ("object", "array")]
    untagged = [kind for kind, tags in marks if tags == "[]"]
    return len(set(marks)) == len(marks) and all([kind for kind, _ in marks].count(one) == 1 for one in untagged)


class _SchemaWalk:
    def __init__(self, old_root: Schema, new_root: Schema, defaults: bool) -> None:
        self._old_root, self._new_root, self._defaults = old_root, new_root, defaults
        self._pending: deque[tuple[Any, Any, tuple[str, ...], bool]] = deque([(old_root, new_root, (), False)])
        """Pairs of parts, each with its path and whether it is in a union whose members have no tags."""

    def changes(self) -> Iterator[SchemaChange]:
        """A model that holds itself, or is used twice, is compared where it is first met."""
        compared = set()
        while self._pending:
            old, new, path, in_doubt = self._pending.popleft()
            if (pair := (_identity(old), _identity(new), in_doubt)) not in compared:
                compared.add(pair)
                yield from self._of(old, new, path, in_doubt)

    def _of(self, old_part: Any, new_part: Any, path: tuple[str, ...], in_doubt: bool) -> Iterator[SchemaChange]:
        old, new = _opened(old_part, self._old_root), _opened(new_part, self._new_root)
        was, now = _name(old, self._old_root), _name(new, self._new_root)
        if was != now:
            yield SchemaChange(path, "changed", f"was {was} and is now {now}")
            return
        yield from self._of_fields(old, new, path, in_doubt)
        for word in sorted((old.keys() | new.keys()) - {"properties", "required"}):
            yield from self._of_keyword(word, old, new, path, in_doubt)

    def _of_fields(self, old: Schema, new: Schema, path: tuple[str, ...], in_doubt: bool) -> Iterator[SchemaChange]:
        old_fields, new_fields = old.get("properties", {}), new.get("properties", {})
        for name in sorted(old_fields.keys() | new_fields.keys()):
            here, is_required = (*path, name), name in new.get("required", ())
            if name not in new_fields:
                yield SchemaChange(here, "removed", "is removed")
            elif name in old_fields and is_required != (name in old.get("required", ())):
                yield SchemaChange(here, "changed", f"is now {'required' if is_required else 'optional'}")
            elif name in old_fields:
                self._pending.append((old_fields[name], new_fields[name], here, in_doubt))
            elif is_required:
                yield SchemaChange(here, "added", "is new, and required")
            elif old.get("additionalProperties", True) not in (True, {}):
                yield SchemaChange(here, "added", "is new, in a model that forbids other fields")
            elif in_doubt:
                yield SchemaChange(here, "added", "is new, in a union whose members have no tag")
            else:
                yield SchemaChange(here, "extended", "is new, and optional")

    def _of_keyword(
        self, word: str, old: Schema, new: Schema, path: tuple[str, ...], in_doubt: bool
    ) -> Iterator[SchemaChange]:
        before, after = old.get(word), new.get(word)
        if word == "anyOf" and before and after:
            old_members, new_members = _members(old, self._old_root), _members(new, self._new_root)
            in_doubt = in_doubt or not _are_told_apart(old_members)
            for (_, one), (_, other) in zip(old_members, new_members, strict=True):
                self._pending.append((one, other, path, in_doubt))
        elif word == "additionalProperties" and (before is False) != (after is False):
            yield SchemaChange(path, "changed", f"now {'forbids' if after is False else 'allows'} other fields")
        elif word == NAMES:
            if before and after and (lost := [name for name in before if before[name] != after.get(name)]):
                yield SchemaChange(path, "reassigned", f"no longer has {lost[0]} at {_text(before[lost[0]])}")
        elif word in _NESTED:
            self._pending.append((old.get(word, True), new.get(word, True), (*path, EACH), in_doubt))
        elif word in _NESTED_IN_ORDER and before and after and len(before) == len(after):
            for place, (one, other) in enumerate(zip(before, after, strict=True)):
                self._pending.append((one, other, (*path, str(place)), in_doubt))
        elif word in _NESTED_BY_NAME and before and after and before.keys() == after.keys():
            for name in before:
                self._pending.append((before[name], after[name], (*path, EACH), in_doubt))
        elif word != "default" or self._defaults:
            was, now = (_comparable(each, word) if word in each else "none" for each in (old, new))
            if was != now:
                yield SchemaChange(path, "changed", f"has its {word} changed from {was[:60]} to {now[:60]}")


def _identity(part: Any) -> object:
    return part["$ref"] if isinstance(part, dict) and part.keys() == {"$ref"} else id(part)


def _name(schema: Schema, root: Schema) -> str:
    if "anyOf" in schema:
        return " or ".join(_name(_opened(member, root), root) for _, member in _members(schema, root))
    return "nothing" if schema.get("not") == {} else str(schema.get("type", "anything"))
