"""What a rerun would do, without doing it."""

from dataclasses import dataclass
from typing import Unpack

from fanfold.client.reruns import RerunOptions, prepare, scope_of
from fanfold.queries.generations import Generation, find_visit
from fanfold.queries.usage import Usage, generation_usage, last_paid, total
from fanfold.queries.visits import VisitView, visits_of
from fanfold_foundation.postgres import Session
from fanfold_schemas.commands import Rerun, build
from fanfold_schemas.errors import Refused
from fanfold_schemas.ids import child_run_id


@dataclass(frozen=True)
class PlannedNode:
    node: str
    items: int | None
    """How many it had last time, or how many were named. None if it did not run."""
    usage: Usage
    """What those cost last time. A request that has not changed costs nothing now."""


@dataclass(frozen=True)
class RerunPlan:
    run_id: str
    base: int
    input_changed: bool
    nodes: list[PlannedNode]
    reused: list[str]
    usage: Usage


def plan_rerun(session: Session, run_id: str, **options: Unpack[RerunOptions]) -> RerunPlan:
    """Which nodes and items a rerun would run, and what they cost last time."""
    from fanfold_orchestrator.core.rules.generations import nodes_to_run

    prepared, body = prepare(session, run_id, options), build("rerun", run_id=run_id, scope=scope_of(options))
    assert isinstance(body, Rerun)
    base, graph, scope = prepared.base, prepared.graph, body.scope
    visits = {visit.node: visit for visit in visits_of(session, base) if not visit.cleared}
    start = visits.get((scope.start or "").partition(".")[0])
    in_place = start and start.kind == "children" and start.state == "open" and scope.items and prepared.input is None
    if base.status == "running" and not (options.get("shadow") or in_place):
        raise Refused(f"Run {run_id!r} is running. Pause or cancel it first, or run it again in shadow.")
    settled = {name for name, visit in visits.items() if visit.state in ("succeeded", "skipped", "routed")}
    chosen = nodes_to_run(graph, base.graph, settled, scope, prepared.input is not None, base.undo)
    first = generation_usage(session, run_id, 1) if base.number == 1 else None
    planned = []
    for name in (node.name for node in graph.nodes if node.name in chosen):
        visit = visits.get(name)
        if visit is None or visit.state == "skipped":
            planned.append(PlannedNode(name, None, Usage()))
        elif scope.items and name == (scope.start or "").partition(".")[0]:
            keys = list(dict.fromkeys(scope.items))
            planned.append(PlannedNode(name, len(keys), _paid(session, base, visit, keys)))
        elif first is not None:
            usage = total(used for path, used in first.items() if path.partition(".")[0] == name)
            planned.append(PlannedNode(name, visit.total or visit.made, usage))
        else:
            planned.append(PlannedNode(name, visit.total or visit.made, _paid(session, base, visit, None)))
    reused = [node.name for node in graph.nodes if node.name not in chosen]
    return RerunPlan(run_id, base.number, prepared.input is not None, planned, reused, total(n.usage for n in planned))


def _paid(session: Session, base: Generation, visit: VisitView, keys: list[str] | None) -> Usage:
    if visit.kind == "children":
        held = find_visit(session, base, visit.node)
        sql = "SELECT key FROM ns.items WHERE visit = %s AND (%s::text[] IS NULL OR key = ANY(%s))"
        found = [key for (key,) in session.rows(sql, [held and held["data"], keys, keys])]
        return last_paid(session, [child_run_id(base.run_id, visit.node, visit.number, k) for k in found], None, None)
    return last_paid(session, [base.run_id], visit.node, keys)
