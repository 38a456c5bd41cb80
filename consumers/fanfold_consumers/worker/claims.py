"""The claims table: which worker holds which range of steps. Each function is safe to repeat."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic_core import to_json

from fanfold_foundation.postgres import Session, int_array, qualified
from fanfold_schemas.ids import StepRef

Verdict = Literal["skip", "replay", "orphan"]
Verdicts = dict[tuple[str, StepRef], Verdict]
"""By run and step."""


class StepRange(NamedTuple):
    """Steps of one visit, at one attempt, with consecutive indexes."""

    visit: int
    first: int
    length: int
    attempt: int
    batch: int
    """The number of the statement that claims it."""


@dataclass(slots=True, eq=False)
class RecordClaim:
    """The ranges of one work record. They are released together, once Kafka has the result of each of its calls."""

    ranges: list[StepRange]
    packed: bool
    open_calls: int = 1


_CLAIMING = "ns.claim(%s, %s, %s::bigint[], %s::jsonb, %s::int[], %s::int[], %s::int[], %s::int[])"
_CLAIM = f"SELECT * FROM {_CLAIMING}"
_CLAIM_UNSYNCED = f"SELECT verdicts.* FROM set_config('synchronous_commit', 'off', true), {_CLAIMING} verdicts"

# Subqueries by primary key in place of joins: these tables grow faster than their statistics.
_MADE_IF_OPEN = "(SELECT made FROM ns.visits WHERE id = s.visit AND state || '' = 'open')"

_SUPERSEDED = f"""
    SELECT s.* FROM unnest(%s::bigint[], %s::int[], %s::int[]) s (visit, index, attempt)
    LEFT JOIN ns.item_step(s.visit, s.index, {_MADE_IF_OPEN}) i ON true
    WHERE (i.state = 'running' AND i.attempt = s.attempt) IS NOT TRUE"""

_RELEASE = f"""
    WITH mine AS MATERIALIZED (
        SELECT s.*, r.steps > 0 AS is_current, (
            SELECT ctid FROM ns.claims c WHERE c.visit = s.visit AND c.index = s.first AND c.attempt = s.attempt
            AND c.worker = %s AND c.batch = s.batch) AS place
        FROM unnest(%s::bigint[], %s::int[], %s::int[], %s::int[], %s::bigint[])
            s (visit, first, count, attempt, batch),
        LATERAL (SELECT {_MADE_IF_OPEN} AS made OFFSET 0) v,
        ns.running_in_range(s.visit, s.first, s.count, s.attempt, v.made) r
    ), deleted AS (
        DELETE FROM ns.claims WHERE ctid = ANY(ARRAY(SELECT place FROM mine WHERE NOT is_current))
    ), marked AS (
        UPDATE ns.claims SET done = true WHERE ctid = ANY(ARRAY(SELECT place FROM mine WHERE is_current)) AND NOT done
    )
    SELECT visit, first, count, attempt, batch FROM mine WHERE is_current AND place IS NOT NULL"""

_STEPS = "SELECT * FROM unnest(%s::bigint[], %s::int[], %s::int[])"
_NOTE_RELIEVED = f"INSERT INTO ns.relieved_steps {_STEPS} ON CONFLICT DO NOTHING RETURNING visit"
_FORGET_RELIEVED = (
    f"DELETE FROM ns.relieved_steps WHERE (visit, index, attempt) IN ({_STEPS}) RETURNING visit, index, attempt"
)


def ranges_of(steps: Sequence[StepRef], batch: int) -> list[StepRange]:
    """Copies of a record give the same ranges, so only one of them is claimed."""
    ranges = []
    visit, first, attempt = steps[0]
    end = first
    for step in steps:
        if step != (visit, end, attempt):
            ranges.append(StepRange(visit, first, end - first, attempt, batch))
            visit, first, attempt = step
            end = first
        end += 1
    return [*ranges, StepRange(visit, first, end - first, attempt, batch)]


def claim(session: Session, worker: str, asked: Sequence[tuple[str, StepRange]], end_soon: bool = False) -> Verdicts:
    """Claim distinct ranges of one batch, each given with its run's id. Returns the steps that are not ours to run.

    Steps that `end_soon` do not wait for their claims to reach the disk. Should Postgres crash and forget those, their
    results arrive long before they could be found lost.
    """
    verdicts = _claim(session, worker, asked, end_soon)
    relieved = set(_rows(session, _FORGET_RELIEVED, [], [step for _, step in verdicts if step.attempt > 1]))
    return verdicts | {key: "skip" for key in verdicts if key[1] in relieved}


def claim_in_relief(session: Session, worker: str, asked: Sequence[tuple[str, StepRange]]) -> Verdicts:
    """For steps that were read outside their group. Replays and orphans are left to the group's reader."""
    with session.transaction():
        verdicts = _claim(session, worker, asked, end_soon=False)
        steps = {StepRef(it.visit, it.first + n, it.attempt) for _, it in asked for n in range(it.length)}
        _rows(session, _NOTE_RELIEVED, [], sorted(steps - {step for _, step in verdicts}))
    return dict.fromkeys(verdicts, "skip")


def _claim(session: Session, worker: str, asked: Sequence[tuple[str, StepRange]], end_soon: bool) -> Verdicts:
    named: dict[tuple[int, str], int] = {}
    places = [named.setdefault((steps.visit, run_id), len(named) + 1) for run_id, steps in asked]
    visits, runs = zip(*named, strict=True)
    _, firsts, lengths, attempts, batches = zip(*(steps for _, steps in asked), strict=True)
    numbers = map(int_array, (places, firsts, lengths, attempts))
    sql = _CLAIM_UNSYNCED if end_soon else _CLAIM
    rows = session.rows(sql, [worker, batches[0], int_array(visits), to_json(runs).decode(), *numbers])
    return {
        (asked[place][0], StepRef(asked[place][1].visit, index, attempts[place])): verdict
        for place, index, verdict in rows
    }


def superseded(session: Session, steps: Sequence[StepRef]) -> set[StepRef]:
    """Those of `steps` that are no longer current."""
    return set(map(StepRef._make, _rows(session, _SUPERSEDED, [], steps)))


def release(session: Session, worker: str, ranges: Sequence[StepRange]) -> list[StepRange]:
    """Delete the claims whose steps are all settled. Returns the others, now marked done, to be released again."""
    return list(map(StepRange._make, _rows(session, _RELEASE, [worker], ranges)))


def _rows(session: Session, sql: str, first: list[str], rows: Sequence[tuple[int, ...]]) -> list[tuple[Any, ...]]:
    """The columns of `rows` follow the `first` parameters, as arrays."""
    if not rows:
        return []
    params = [*first, *map(int_array, zip(*rows, strict=True))]
    # Never prepared: a plan made while a table was empty would scan it when it is full.
    return session.connection.execute(qualified(sql, session.namespace), params, binary=True, prepare=False).fetchall()
