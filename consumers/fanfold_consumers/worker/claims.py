"""The claims table: which worker holds which step. Each function is one statement, and safe to repeat."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic_core import to_json

from fanfold_foundation.postgres import Session, int_array, qualified
from fanfold_schemas.ids import StepRef

Verdict = Literal["skip", "replay", "orphan"]

_CLAIM = "SELECT * FROM ns.claim(%s, %s, %s::bigint[], %s::jsonb, %s::int[], %s::int[], %s::int[])"

# Subqueries by primary key in place of joins: these tables grow faster than their statistics.
_STEPS = "unnest(%(visits)s::bigint[], %(indexes)s::int[], %(attempts)s::int[]) s(visit, index, attempt)"
_IS_CURRENT = """coalesce((
    SELECT (SELECT v.state = 'open' FROM ns.visits v WHERE v.id = i.visit) FROM ns.items i
    WHERE i.visit = s.visit AND i.index = s.index AND i.attempt = s.attempt AND i.state || '' = 'running'), false)"""

_RELEASE = f"""
    WITH mine AS MATERIALIZED (
        SELECT {_IS_CURRENT} AS is_current, (
            SELECT ctid FROM ns.claims c
            WHERE c.visit = s.visit AND c.index = s.index AND c.attempt = s.attempt AND c.worker = %(worker)s) AS place
        FROM {_STEPS}
    ), deleted AS (
        DELETE FROM ns.claims WHERE ctid = ANY(ARRAY(SELECT place FROM mine WHERE NOT is_current))
            AND worker = %(worker)s
    )
    UPDATE ns.claims SET done = true WHERE ctid = ANY(ARRAY(SELECT place FROM mine WHERE is_current))
        AND worker = %(worker)s
    RETURNING visit, index, attempt"""


def _rows(session: Session, sql: str, params: dict[str, Any]) -> list[StepRef]:
    # Never prepared: a plan made while a table was empty would scan it when it is full.
    cursor = session.connection.execute(qualified(sql, session.namespace), params, binary=True, prepare=False)
    return list(map(StepRef._make, cursor.fetchall()))


def _arrays(steps: Sequence[StepRef]) -> dict[str, Any]:
    return dict(zip(("visits", "indexes", "attempts"), map(int_array, zip(*steps, strict=True)), strict=True))


def claim(session: Session, worker: str, batch: int, steps: Sequence[tuple[str, StepRef]]) -> dict[int, Verdict]:
    """Claim distinct steps, each given with its run's id. Returns, by position, those that are not ours to run."""
    named: dict[tuple[int, str], int] = {}
    places = [named.setdefault((step[0], run_id), len(named) + 1) for run_id, step in steps]
    visits, runs = zip(*named, strict=True)
    _, indexes, attempts = zip(*(step for _, step in steps), strict=True)
    numbers = map(int_array, (places, indexes, attempts))
    return dict(session.rows(_CLAIM, [worker, batch, int_array(visits), to_json(runs).decode(), *numbers]))


def superseded(session: Session, steps: Sequence[StepRef]) -> set[StepRef]:
    """Those of `steps` that are no longer current."""
    return set(_rows(session, f"SELECT * FROM {_STEPS} WHERE NOT {_IS_CURRENT}", _arrays(steps))) if steps else set()


def release(session: Session, worker: str, steps: Sequence[StepRef]) -> list[StepRef]:
    """Delete the claims of settled steps. Returns the others, which are now marked done, to be released again."""
    return _rows(session, _RELEASE, {**_arrays(steps), "worker": worker}) if steps else []
