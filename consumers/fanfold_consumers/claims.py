"""The claims table: which worker holds which step. Each function is one statement, and safe to repeat."""

from collections.abc import Sequence
from typing import Any, Literal

from fanfold_foundation.postgres import Session, int_array, qualified
from fanfold_schemas.ids import StepRef

Verdict = Literal["skip", "replay", "orphan"]

# Subqueries by primary key in place of joins: these tables grow faster than their statistics.
_CLAIM = """
    WITH named AS MATERIALIZED (
        SELECT p.n, p.visit, p.run_id,
               (SELECT state FROM ns.visits WHERE id = p.visit AND run_id = p.run_id) AS visit_state
        FROM unnest(%(visits)s::bigint[], %(runs)s::text[]) WITH ORDINALITY p(visit, run_id, n)
    ), judged AS MATERIALIZED (
        SELECT n, visit, visit_state = 'open' AS is_open,
               visit_state IS NULL AND (SELECT 1 FROM ns.tombstones t WHERE t.run_id = p.run_id) IS NULL AS orphan,
               (SELECT true FROM ns.runs r
                JOIN ns.generations g ON g.run_id = r.id AND g.number = r.generation
                JOIN ns.visits v ON v.run_id = r.id AND v.generation = r.generation AND v.data = p.visit
                WHERE r.id = p.run_id AND NOT r.deleting AND g.ending IS NULL
                  AND g.status NOT IN ('failed', 'cancelled', 'compensating') LIMIT 1) AS in_use
        FROM named p
    ), asked AS MATERIALIZED (
        SELECT s.n, p.visit, s.index, s.attempt, p.is_open, p.orphan, p.in_use,
               (SELECT state FROM ns.items i
                WHERE i.visit = p.visit AND i.index = s.index AND i.attempt = s.attempt) AS state
        FROM unnest(%(named)s::int[], %(indexes)s::int[], %(attempts)s::int[]) WITH ORDINALITY s(p, index, attempt, n)
        JOIN judged p ON p.n = s.p
    ), won AS (
        INSERT INTO ns.claims AS c (visit, index, attempt, batch, worker)
        SELECT visit, index, attempt, %(batch)s, %(worker)s FROM asked WHERE is_open AND state = 'running'
        ON CONFLICT (visit, index, attempt) DO UPDATE SET batch = c.batch
        WHERE c.worker = excluded.worker AND c.batch = excluded.batch
        RETURNING visit, index, attempt
    )
    SELECT n - 1, CASE WHEN orphan THEN 'orphan' WHEN in_use AND state = 'succeeded' THEN 'replay' ELSE 'skip' END
    FROM asked WHERE is_open IS NOT TRUE OR (visit, index, attempt) NOT IN (SELECT * FROM won)"""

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


def _rows(session: Session, sql: str, params: dict[str, Any]) -> list[tuple[Any, ...]]:
    # Never prepared: a plan made while a table was empty would scan it when it is full.
    cursor = session.connection.execute(qualified(sql, session.namespace), params, binary=True, prepare=False)
    return cursor.fetchall()


def _arrays(steps: Sequence[StepRef]) -> dict[str, Any]:
    return dict(zip(("visits", "indexes", "attempts"), map(int_array, zip(*steps, strict=True)), strict=True))


def claim(session: Session, worker: str, batch: int, steps: Sequence[tuple[str, StepRef]]) -> dict[int, Verdict]:
    """Claim distinct steps, each given with its run's id. Returns, by position, those that are not ours to run."""
    named: dict[tuple[int, str], int] = {}
    places = [named.setdefault((step[0], run_id), len(named) + 1) for run_id, step in steps]
    params = {
        "visits": int_array([visit for visit, _ in named]),
        "runs": [run_id for _, run_id in named],
        "named": int_array(places),
        "indexes": int_array([step[1] for _, step in steps]),
        "attempts": int_array([step[2] for _, step in steps]),
        "worker": worker,
        "batch": batch,
    }
    return {row[0]: row[1] for row in _rows(session, _CLAIM, params)}


def superseded(session: Session, steps: Sequence[StepRef]) -> set[StepRef]:
    """Those of `steps` that are no longer current."""
    return set(_rows(session, f"SELECT * FROM {_STEPS} WHERE NOT {_IS_CURRENT}", _arrays(steps))) if steps else set()


def release(session: Session, worker: str, steps: Sequence[StepRef]) -> list[StepRef]:
    """Delete the claims of settled steps. Returns the others, which are now marked done, to be released again."""
    return _rows(session, _RELEASE, {**_arrays(steps), "worker": worker}) if steps else []
