"""Whether an input that was written for one version means the same on another."""

from collections.abc import Iterator
from typing import Any

from fanfold_orchestrator.core.model import Generation
from fanfold_schemas.causes import versions as causes
from fanfold_schemas.errors import Refused
from fanfold_schemas.graph import INPUT, GraphSpec
from fanfold_schemas.readings import paired_readings
from fanfold_schemas.schema_changes import EACH, SchemaChange, schema_changes

Path = tuple[str, ...]


def check_meaning(base: Generation, graph: GraphSpec, value: Any) -> None:
    """For an input that fits `graph`. Raises `Refused`."""
    changes = list(_changes(base.spec, graph))
    if reassigned := next((change for change in changes if change.kind == "reassigned"), None):
        raise Refused(causes.InputMeansOtherwise(base.run_id, str(reassigned)))
    # A rename may take two deploys: one adds the new field, and a later one drops the old.
    since_first = (change for earlier in base.run.graphs() for change in _changes(earlier, graph))
    added = sorted({change.path for change in since_first if change.kind in ("extended", "added")})
    for removed in (change.path for change in changes if change.kind == "removed"):
        if lost := next(_losses(value, removed, added), None):
            raise Refused(causes.InputFieldDropped(base.run_id, *lost))


def _changes(old: GraphSpec, new: GraphSpec) -> Iterator[SchemaChange]:
    yield from schema_changes(old.input_schema, new.input_schema)
    for _, before, after in paired_readings(old, new, INPUT):
        yield from schema_changes(before, after)


def _losses(value: Any, removed: Path, added: list[Path]) -> Iterator[tuple[str, str]]:
    """Each place where `value` has the removed field, with a new field that it lacks. Those beside it come first."""
    name = removed[-1]
    for place, holder in _objects(value):
        if name in holder:
            beside = [path[-1] for path in added if path[:-1] == removed[:-1]]
            yield from ((place + name, place + new) for new in beside if new not in holder)
            elsewhere = [path for path in added if path[:-1] != removed[:-1]]
            yield from ((place + name, ".".join(path)) for path in elsewhere if not _has(value, path))


def _objects(value: Any, place: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """All within `value`, each with its path and a dot. A model that is used twice is compared in only one place."""
    if isinstance(value, dict):
        yield place, value
    for name, member in _members(value):
        yield from _objects(member, f"{place}{name}.")


def _has(value: Any, path: Path) -> bool:
    return not path or any(_has(member, path[1:]) for name, member in _members(value) if path[0] in (EACH, str(name)))


def _members(value: Any) -> Iterator[tuple[object, Any]]:
    yield from value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
