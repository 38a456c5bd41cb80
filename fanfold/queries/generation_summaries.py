"""A run's generations side by side: what each changed, how it scored, and what it took."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from fanfold.queries import projection_sql
from fanfold.queries.diff_views import FieldChange
from fanfold.queries.field_changes import input_changes
from fanfold.queries.filters import page_size
from fanfold.queries.generations import StoredGeneration, find_generation, reference_for
from fanfold.queries.projections import PROJECTABLE, projection
from fanfold.queries.scores import ScoreSummary, score_places, summary_of
from fanfold.queries.snapshots import snapshot
from fanfold.queries.usage import Usage, generation_usage, total
from fanfold_foundation.postgres import Session

_NodesOf = Callable[[int], list[dict[str, Any]]]
"""Gives the rows of `_BY_NODE` for a generation."""

_OPTIONS = "SELECT scope, defer > 0 FROM ns.generations WHERE run_id = %s AND number = %s"

_BY_NODE = f"""{projection_sql.PRICED}
    SELECT v.node, v.kind IN ('fanout', 'children') AS is_wide, count(*) AS items,
           count(*) FILTER (WHERE i.state IN ('failed', 'discarded')) AS failed,
           bool_or(i.state = 'succeeded' AND (i.attempt = 0 OR i.visit <> v.id) AND v.kind <> 'wait') AS has_carried,
           coalesce(sum(cost), 0) AS cost, coalesce(sum(unpriced), 0) AS unpriced,
           percentile_disc(0.95) WITHIN GROUP (ORDER BY i.seconds + coalesce(seconds_saved, 0))
               FILTER (WHERE i.visit = v.id) AS p95
    FROM ns.visits v JOIN ns.items i ON i.visit = CASE WHEN v.data = v.basis THEN v.data ELSE v.id END
    LEFT JOIN priced USING (visit, index)
    WHERE v.run_id = %(run)s AND v.generation = %(generation)s AND v.node NOT LIKE '@%%' GROUP BY 1, 2"""

_REUSED_WITH_CALLS = """
    SELECT made.generation, array_agg(made.node) FROM ns.visits v JOIN ns.visits made ON made.id = v.data
    WHERE v.run_id = %s AND v.generation = %s AND v.data <> v.id AND v.data IS DISTINCT FROM v.basis
      AND (v.kind = 'children'
           OR EXISTS (SELECT FROM ns.model_calls c WHERE (c.run_id, c.node) = (v.run_id, made.node)))
    GROUP BY 1"""


@dataclass(frozen=True)
class GenerationSummary:
    """One generation, to set beside the others of its run."""

    number: int
    """Its number, from 1."""
    status: str
    """running, waiting, paused, blocked, compensating, succeeded, failed or cancelled."""
    shadow: bool
    """Whether it is a shadow."""
    sample: int | None
    """If it is a sample: how many items it takes of each list."""
    compared_with: int | None
    """The generation that `input` and `options` tell it from: the one that it ran again, or the run's first sample."""
    input: list[FieldChange]
    """The fields of its input that differ."""
    options: list[str]
    """What else sets it apart, such as `from extract`, `fresh` or another version."""
    items: int
    """How many items the widest fan-out that it ran has."""
    failed: int
    """How many items of the nodes that it ran have failed, scores aside."""
    scores: dict[str, ScoreSummary]
    """Its scores, by name."""
    usage: Usage
    """The model calls that it made. Those answered from the record cost nothing."""
    whole_cost: float | None
    """What all its nodes, reused ones too, would cost if no answer were on record. For a sample that is projected.
    None if it is unknown."""
    p95_seconds: dict[str, float]
    """By fan-out: the time within which 95% of its items ran. A recorded answer counts for as long as it once took."""


def compare(session: Session, run_id: str, *, limit: int = 20) -> list[GenerationSummary]:
    """Set a run's latest `limit` generations side by side, oldest first: what differs, scores, cost and P95.

    Means over different samples are not of the same items; `diff` pairs them. What `retain` has dropped is left out.
    """
    sql = f"SELECT number FROM ns.generations WHERE run_id = %s ORDER BY number DESC LIMIT {page_size(limit):d}"
    with snapshot(session):
        find_generation(session, run_id)
        numbers = sorted(number for (number,) in session.rows(sql, [run_id]))
        generations = (find_generation(session, run_id, number) for number in numbers)
        by_node = cache(lambda number: session.dicts(_BY_NODE, {"run": run_id, "generation": number}))
        return [_summary(session, each, by_node) for each in generations if not each.is_dropped]


def _summary(session: Session, found: StoredGeneration, by_node: _NodesOf) -> GenerationSummary:
    run_id, number = found.run_id, found.number
    earlier = find_generation(session, run_id, reference_for(session, found))
    work = [row for row in by_node(number) if not found.graph.by_name[row["node"]].is_score]
    return GenerationSummary(
        number,
        found.status,
        found.shadow,
        found.sample,
        None if earlier.number == number else earlier.number,
        input_changes(session, run_id, earlier.number, number),
        _options(session, found, earlier),
        max((row["items"] for row in work if row["is_wide"]), default=0),
        sum(row["failed"] for row in work),
        {each.path + each.score: summary_of(session, run_id, number, each) for each in score_places(found.graph)},
        total(generation_usage(session, run_id, number).values()),
        _whole_cost(session, found, by_node),
        {row["node"]: row["p95"] for row in work if row["is_wide"] and row["p95"] is not None},
    )


def _whole_cost(session: Session, found: StoredGeneration, by_node: _NodesOf) -> float | None:
    run_id, projected, nodes = found.run_id, 0.0, by_node(found.number)
    if found.sample and found.status in PROJECTABLE:
        estimate = projection(session, run_id, found.number).cost
        if estimate is None or estimate.high is None:
            return None
        projected, nodes = estimate.expected, []
    elif found.status not in ("succeeded", "waiting"):
        return None
    for generation, reused in session.rows(_REUSED_WITH_CALLS, [run_id, found.number]):
        if find_generation(session, run_id, generation).is_dropped:
            return None
        nodes = [*nodes, *(row for row in by_node(generation) if row["node"] in reused)]
    if any(row["has_carried"] or row["unpriced"] for row in nodes):
        return None
    return projected + sum(float(row["cost"]) for row in nodes)


def _options(session: Session, found: StoredGeneration, earlier: StoredGeneration) -> list[str]:
    [(scope, defers)] = session.rows(_OPTIONS, [found.run_id, found.number])
    scope = scope or {}
    described = {
        f"version {found.graph.version}": found.graph.version != earlier.graph.version,
        f"from {scope.get('start')}": scope.get("start"),
        "named items": scope.get("items"),
        f"reusing {', '.join(scope.get('reuse', ()))}": scope.get("reuse"),
        "refresh": scope.get("refresh"),
        "fresh": scope.get("fresh"),
        "deferred": defers,
    }
    return [text for text, applies in described.items() if applies]
