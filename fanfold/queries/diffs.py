"""Two generations of a run, compared node by node and item by item. Items are matched by key, in Postgres."""

import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import IO, Any, NamedTuple

from pydantic_core import to_json

from fanfold.queries import diff_sql
from fanfold.queries.common import command, loaded, page_size
from fanfold.queries.generations import find_generation, latest_number, missing, stored_input
from fanfold.queries.usage import Usage, generation_usage, total
from fanfold_foundation.postgres import Session
from fanfold_schemas import values
from fanfold_schemas.errors import Refused

_PLACE = struct.Struct(">ii")
_BATCH = 1000


@dataclass(frozen=True)
class FieldChange:
    path: str
    """Dotted; empty for the whole value."""
    kind: str
    """changed, added or removed."""
    before: Any
    after: Any


@dataclass(frozen=True)
class Change:
    run_id: str
    node: str
    """`NODE.CHILD_NODE` in a child run."""
    key: str
    """From a loop's second visit to the node on, it starts with `#VISIT`."""
    kind: str
    """changed, added, removed, not_evaluated, or replay_differs: a replay gave another output than the one in use."""
    before_state: str | None
    after_state: str | None
    before: Any
    after: Any
    fields: list[FieldChange]


@dataclass(frozen=True, kw_only=True)
class Tally:
    changed: int = 0
    same: int = 0
    added: int = 0
    removed: int = 0
    not_evaluated: int = 0
    replay_differs: int = 0
    usage_a: Usage
    usage_b: Usage


@dataclass(frozen=True, kw_only=True)
class Diff(Tally):
    run_id: str
    a: int
    b: int
    input: list[FieldChange]
    nodes: dict[str, Tally]
    changes: list[Change]
    """One page of them."""

    @property
    def differences(self) -> int:
        """How many changes all the pages hold."""
        return self.changed + self.added + self.removed + self.not_evaluated + self.replay_differs


class Subject(NamedTuple):
    """What is compared."""

    run: str
    a: int
    b: int
    node: str | None
    alone: bool
    """No `a` was named and `b` ran nothing again, so only a replay can differ."""


@dataclass(frozen=True, slots=True)
class _Stretch:
    """Items of one pair of visits."""

    run_id: str
    node: str
    lap: str | None
    a_id: int | None
    b_id: int | None
    b_whole: bool
    places: bytes = b""
    replayed: bool = False


_Spot = tuple[_Stretch, int, int]
"""An item, by its index on each side."""


@dataclass(frozen=True)
class Comparison:
    """The counts, and where the changes are: 8 bytes for each. It holds no item's value."""

    subject: Subject
    input: list[FieldChange]
    counts: dict[str, Counter[str]]
    stretches: list[_Stretch]


def diff(
    session: Session,
    run_id: str,
    a: int | None = None,
    b: int | None = None,
    *,
    node: str | None = None,
    offset: int = 0,
    limit: int = 100,
) -> Diff:
    """Compare generation `b`, by default the latest, with `a`, by default the one that `b` ran again."""
    page_size(limit)
    with snapshot(session):
        return page(session, compare(session, subject_of(session, run_id, a, b, node)), offset, limit)


def export_diff(
    session: Session,
    run_id: str,
    file: IO[bytes],
    a: int | None = None,
    b: int | None = None,
    *,
    node: str | None = None,
) -> int:
    """Write every change to `file` as JSON Lines, and return how many there are."""
    written = 0
    with snapshot(session):
        for change in _changes(session, _spots(compare(session, subject_of(session, run_id, a, b, node)).stretches)):
            file.write(to_json(change) + b"\n")
            written += 1
    return written


@contextmanager
def snapshot(session: Session) -> Iterator[None]:
    """The transaction in which to compare, and to read pages."""
    with session.transaction():
        session.execute(
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SET LOCAL jit = off; SET LOCAL work_mem = '64MB'"
        )
        yield


def subject_of(session: Session, run_id: str, a: int | None, b: int | None, node: str | None) -> Subject:
    after = find_generation(session, run_id, latest_number(session, run_id) if b is None else b)
    before = find_generation(session, run_id, (after.base or after.number) if a is None else a)
    if node is not None and node.partition(".")[0] not in before.graph.by_name:
        after.node(node.partition(".")[0])
    return Subject(run_id, before.number, after.number, node, a is None and before.number == after.number)


def stamp(session: Session, subject: Subject) -> tuple[Any, ...] | None:
    """While this stays the same, so does the comparison. None until both generations have ended."""
    if not (rows := session.rows(diff_sql.STAMP, subject._asdict())):
        raise missing(session, subject.run)
    return None if None in rows[0][:2] else rows[0]


def compare(session: Session, subject: Subject) -> Comparison:
    """The one pass over the items."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    first: list[_Stretch] = []
    last: list[_Stretch] = []
    for row in session.dicts(diff_sql.COMPARE, subject._asdict()):
        pair = _Stretch(*(row[name] for name in ("run_id", "node", "lap", "a_id", "b_id", "b_whole")))
        differing, replayed = row["differing"] or b"", row["replayed"] or b""
        counted = Counter({kind: row[kind] for kind in diff_sql.COUNTED})
        counted["replay_differs"] = len(replayed) // _PLACE.size
        if unsure := counted.pop("unsure"):
            same = _same_after_all(session, replace(pair, places=row["undecided"]))
            counted.update(same=len(same), changed=unsure - len(same))
            differing = b"".join(_PLACE.pack(*place) for place in _PLACE.iter_unpack(differing) if place not in same)
        counted["same"] += row["reused"] or 0
        if counted.total() or row["reused"] is not None:
            counts[pair.node].update(counted)
        first += [replace(pair, places=differing)] if differing else []
        first += [replace(pair, places=replayed, replayed=True)] if replayed else []
        last += [replace(pair, places=row["unevaluated"])] if row["unevaluated"] else []
    before, after = (stored_input(session, subject.run, number) for number in (subject.a, subject.b))
    input = [] if before == after else list(field_changes(loaded(session, before), loaded(session, after)))
    return Comparison(subject, input, dict(counts), first + last)


def page(session: Session, comparison: Comparison, offset: int, limit: int) -> Diff:
    """Reads only the page's own items."""
    run_id, a, b, node, alone = comparison.subject
    overall = sum(comparison.counts.values(), Counter[str]())
    if alone and not overall["replay_differs"]:
        raise Refused(f"There is nothing to compare {run_id!r} with. Try: {command('rerun', run_id, shadow=True)}")
    usage_a, usage_b = (
        {name: used for name, used in generation_usage(session, run_id, number).items() if node in (None, name)}
        for number in (a, b)
    )
    return Diff(
        run_id=run_id,
        a=a,
        b=b,
        input=comparison.input,
        nodes={
            name: Tally(usage_a=usage_a.get(name, Usage()), usage_b=usage_b.get(name, Usage()), **counted)
            for name, counted in comparison.counts.items()
        },
        changes=list(_changes(session, islice(_spots(comparison.stretches, offset), page_size(limit)))),
        usage_a=total(usage_a.values()),
        usage_b=total(usage_b.values()),
        **overall,
    )


def _spots(stretches: Iterable[_Stretch], offset: int = 0) -> Iterator[_Spot]:
    if offset < 0:
        raise Refused("An offset cannot be negative.")
    skip = offset * _PLACE.size
    for stretch in stretches:
        for a, b in _PLACE.iter_unpack(memoryview(stretch.places)[skip:]):
            yield stretch, a, b
        skip = max(0, skip - len(stretch.places))


def _looked_at(session: Session, spots: Iterator[_Spot]) -> Iterator[tuple[_Spot, tuple[Any, ...]]]:
    for replayed, alike in groupby(spots, lambda spot: spot[0].replayed):
        while batch := list(islice(alike, _BATCH)):
            keys = [(at.b_id, b) if replayed else (at.a_id, at.b_id, at.b_whole, a, b) for at, a, b in batch]
            columns = [list(column) for column in zip(*keys, strict=True)]
            rows = session.rows(diff_sql.LOOK_AT_REPLAYS if replayed else diff_sql.LOOK, columns)
            yield from zip(batch, rows, strict=True)


def _same_after_all(session: Session, undecided: _Stretch) -> set[tuple[int, int]]:
    return {
        (a, b)
        for (_, a, b), (*_, before, after) in _looked_at(session, _spots([undecided]))
        if values.fingerprint(before) == values.fingerprint(after)
        or not any(field_changes(loaded(session, before), loaded(session, after)))
    }


def _changes(session: Session, spots: Iterator[_Spot]) -> Iterator[Change]:
    """An item that has come to be the same since it was compared, or is gone, is left out."""
    for (at, _, _), (key, kind, state_a, state_b, stored_a, stored_b) in _looked_at(session, spots):
        if key is None or kind == "same":
            continue
        before, after = loaded(session, stored_a), loaded(session, stored_b)
        fields = list(field_changes(before, after)) if state_a == state_b == "succeeded" else []
        if fields or kind != "unsure":
            name, kind = " ".join(filter(None, (at.lap, key))), "changed" if kind == "unsure" else kind
            yield Change(at.run_id, at.node, name, kind, state_a, state_b, before, after, fields)


def field_changes(before: Any, after: Any, path: str = "") -> Iterator[FieldChange]:
    if isinstance(before, list) and isinstance(after, list):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            inner = f"{path}.{name}" if path else str(name)
            if name in before and name in after:
                yield from field_changes(before[name], after[name], inner)
            else:
                yield FieldChange(inner, "added" if name in after else "removed", before.get(name), after.get(name))
    elif before != after or isinstance(before, bool) != isinstance(after, bool):
        yield FieldChange(path, "changed", before, after)
