"""Two generations of a run, compared node by node and item by item. Items are matched by key, in Postgres."""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

from pydantic_core import to_json

from fanfold.queries.common import command, loaded, page_size
from fanfold.queries.generations import find_generation, latest_number, stored_input
from fanfold.queries.usage import Usage, generation_usage, total
from fanfold_foundation.postgres import Session, qualified
from fanfold_schemas import values
from fanfold_schemas.errors import Refused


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


def _visits(side: str) -> str:
    """Every lap's visit to each node. A skipped one has no number, and stands in only for a node that never ran."""
    return f"""(SELECT DISTINCT ON (node, lap) *, greatest(number, 1) AS lap FROM ns.visits
                WHERE run_id = p.run_id AND generation = p.{side} AND NOT (cleared AND state = 'skipped')
                ORDER BY node, lap, state = 'skipped') {side}"""


# A pair is one run's two generations; its children's pairs follow from the steps that started them.
_COMPARED = rf"""
WITH RECURSIVE pairs AS (
    SELECT %(run)s::text COLLATE "C" AS run_id, %(a)s::int AS a, %(b)s::int AS b, '' AS path
    UNION ALL
    SELECT c.id, ga.number, gb.number, p.path || vb.node || '.'
    FROM pairs p JOIN ns.runs c ON c.parent = p.run_id
    JOIN ns.generations ga ON ga.run_id = c.id
    JOIN ns.generations gb ON gb.run_id = c.id
    JOIN ns.visits va ON va.run_id = p.run_id AND va.generation = p.a AND NOT va.cleared
                     AND va.data = split_part(ga.parent_step, '.', 1)::bigint
    JOIN ns.visits vb ON vb.run_id = p.run_id AND vb.generation = p.b AND NOT vb.cleared
                     AND vb.data = split_part(gb.parent_step, '.', 1)::bigint
    WHERE NOT EXISTS (SELECT FROM ns.generations later WHERE later.run_id = c.id AND (
        later.number > ga.number AND later.parent_step LIKE va.data || '.%%'
        OR later.number > gb.number AND later.parent_step LIKE vb.data || '.%%'))
), nodes AS (
    SELECT p.run_id, p.path || coalesce(v.bn, v.an) AS node, v.*,
           coalesce(v.b_state IN ('succeeded', 'skipped', 'routed'),
                    (SELECT status = 'succeeded' FROM ns.generations WHERE run_id = p.run_id AND number = p.b)
                    AND NOT EXISTS (SELECT FROM ns.visits WHERE run_id = p.run_id AND generation = p.b
                                    AND state = 'unevaluated')) AS b_whole
    FROM pairs p, LATERAL (
        SELECT a.node AS an, b.node AS bn, coalesce(b.sequence, a.sequence) AS sequence, b.made,
               CASE WHEN lap > 1 THEN '#' || lap END AS lap,
               a.data AS a_data, a.state AS a_state, a.output AS a_output, a.kind IN ('fanout', 'children') AS a_wide,
               b.data AS b_data, b.state AS b_state, b.output AS b_output, b.kind IN ('fanout', 'children') AS b_wide,
               coalesce(a.data = b.data AND b.state = 'succeeded', false) AS reused
        FROM {_visits("a")} FULL JOIN {_visits("b")} USING (node, lap)
        WHERE node NOT LIKE '@%%') v
    WHERE %(node)s::text IS NULL OR p.path || coalesce(v.bn, v.an) = %(node)s
), compared AS (
    SELECT n.run_id, n.node, n.sequence, i.* FROM nodes n, LATERAL (
        SELECT concat_ws(' ', n.lap, nullif(key, '')) AS key, coalesce(b.index, a.index) AS index,
               a.state AS a_state, b.state AS b_state, a.output AS a_output, b.output AS b_output, CASE
            WHEN a.state NOT IN ('succeeded', 'failed', 'discarded', 'routed')
              OR b.state NOT IN ('succeeded', 'failed', 'discarded', 'routed')
              OR b.state IS NULL AND NOT n.b_whole THEN 'not_evaluated'
            WHEN a.state IS NULL THEN 'added'
            WHEN b.state IS NULL THEN 'removed'
            WHEN a.state <> 'succeeded' AND b.state <> 'succeeded' THEN 'same'
            WHEN a.state <> b.state THEN 'changed'
            WHEN a.output IS NOT DISTINCT FROM b.output THEN 'same'
            WHEN 64 IN (get_byte(a.output, 0), get_byte(b.output, 0))  -- '@': a reference
              OR position('\\u0000'::bytea IN a.output || b.output) > 0 THEN 'unsure'  -- or what jsonb refuses
            WHEN convert_from(a.output, 'UTF8')::jsonb = convert_from(b.output, 'UTF8')::jsonb THEN 'same'
            ELSE 'changed' END AS kind
        FROM (SELECT key, index, state, output FROM ns.items WHERE visit = n.a_data AND n.a_wide
              UNION ALL SELECT '', 0, n.a_state, n.a_output WHERE NOT n.a_wide AND n.a_state <> 'skipped') a
        FULL JOIN (SELECT key, index, state, output FROM ns.items WHERE visit = n.b_data AND n.b_wide
              UNION ALL SELECT '', 0, n.b_state, n.b_output WHERE NOT n.b_wide AND n.b_state <> 'skipped') b USING (key)
    ) i WHERE NOT n.reused
    UNION ALL
    SELECT n.run_id, n.node, n.sequence, concat_ws(' ', n.lap, nullif(i.key, '')), i.index,
           i.state, i.state, i.output, r.output, 'replay_differs'
    FROM nodes n JOIN ns.repeats r ON r.visit = n.b_data JOIN ns.items i USING (visit, index)
)
"""
_TALLY = f"""{_COMPARED}
    SELECT node, kind, count(*), min(sequence), CASE kind WHEN 'unsure' THEN a_output END,
           CASE kind WHEN 'unsure' THEN b_output END FROM compared GROUP BY 1, 2, 5, 6
    UNION ALL SELECT node, 'same', sum(made), min(sequence), NULL, NULL FROM nodes WHERE reused GROUP BY 1
    ORDER BY 4, 1"""
_CHANGES = f"""{_COMPARED}
    SELECT run_id, node, key, kind, a_state, b_state, a_output, b_output FROM compared WHERE kind <> 'same'
    ORDER BY kind = 'not_evaluated', run_id, sequence, node, index, key, kind"""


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
    params = _chosen(session, run_id, a, b, node)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name, kind, count, _, before, after in _streamed(session, _TALLY, params):
        counts[name][_settled(session, before, after) if kind == "unsure" else kind] += count
    overall = sum(counts.values(), Counter[str]())
    if params["a"] == params["b"] and a is None and not overall["replay_differs"]:
        raise Refused(f"There is nothing to compare {run_id!r} with. Try: {command('rerun', run_id, shadow=True)}")
    usage_a, usage_b = (
        {name: used for name, used in generation_usage(session, run_id, params[side]).items() if node in (None, name)}
        for side in "ab"
    )
    with closing(_changes(session, params)) as changes:
        page = list(islice(changes, offset, offset + page_size(limit)))
    before, after = (stored_input(session, run_id, params[side]) for side in "ab")
    return Diff(
        run_id=run_id,
        a=params["a"],
        b=params["b"],
        input=[] if before == after else list(field_changes(loaded(session, before), loaded(session, after))),
        nodes={
            name: Tally(usage_a=usage_a.get(name, Usage()), usage_b=usage_b.get(name, Usage()), **counted)
            for name, counted in counts.items()
        },
        changes=page,
        usage_a=total(usage_a.values()),
        usage_b=total(usage_b.values()),
        **overall,
    )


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
    with closing(_changes(session, _chosen(session, run_id, a, b, node))) as changes:
        for change in changes:
            file.write(to_json(change) + b"\n")
            written += 1
    return written


def _chosen(session: Session, run_id: str, a: int | None, b: int | None, node: str | None) -> dict[str, Any]:
    after = find_generation(session, run_id, latest_number(session, run_id) if b is None else b)
    before = find_generation(session, run_id, (after.base or after.number) if a is None else a)
    if node is not None and node.partition(".")[0] not in before.graph.by_name:
        after.node(node.partition(".")[0])
    return {"run": run_id, "a": before.number, "b": after.number, "node": node}


def _streamed(session: Session, sql: str, params: dict[str, Any]) -> Generator[tuple[Any, ...]]:
    with session.transaction(), session.connection.cursor("diff", binary=True) as cursor:
        session.execute("SET LOCAL jit = off; SET LOCAL cursor_tuple_fraction = 1; SET LOCAL work_mem = '64MB'")
        yield from cursor.execute(qualified(sql, session.namespace), params)


def _settled(session: Session, before: bytes, after: bytes) -> str:
    if values.fingerprint(before) == values.fingerprint(after):
        return "same"
    return "changed" if any(field_changes(loaded(session, before), loaded(session, after))) else "same"


def _changes(session: Session, params: dict[str, Any]) -> Generator[Change]:
    with closing(_streamed(session, _CHANGES, params)) as rows:
        for run_id, node, key, kind, state_a, state_b, stored_a, stored_b in rows:
            if kind == "unsure" and values.fingerprint(stored_a) == values.fingerprint(stored_b):
                continue
            before, after = loaded(session, stored_a), loaded(session, stored_b)
            fields = list(field_changes(before, after)) if state_a == state_b == "succeeded" else []
            if fields or kind != "unsure":
                kind = "changed" if kind == "unsure" else kind
                yield Change(run_id, node, key, kind, state_a, state_b, before, after, fields)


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
