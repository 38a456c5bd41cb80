"""A workflow's versions, with the runs that are on each and the workers that have each."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from fanfold.presentation.views import CauseView, cause_view
from fanfold.queries.workflows import find_workflow
from fanfold_foundation.catalog import graph_of_version
from fanfold_foundation.postgres import Session
from fanfold_schemas.causes.versions import RunsStranded, UnknownVersion, WorkersDiffer
from fanfold_schemas.contracts import unservable_nodes
from fanfold_schemas.errors import NotFound
from fanfold_schemas.graph import GraphSpec
from fanfold_schemas.statuses import LIVE

_EXAMPLES = 10

# The second part finds shadows, and the undoing of late effects, in runs that have ended.
_LIVE_GENERATIONS = """
    live AS (
        SELECT g.run_id, g.number, g.created_at, x.version FROM (
            SELECT id, generation FROM ns.runs WHERE workflow = %(workflow)s AND status = ANY (%(live)s)
            UNION SELECT run_id, generation FROM ns.visits WHERE state = 'open'
        ) r
        JOIN ns.generations g ON g.run_id = r.id AND g.number = r.generation
        JOIN ns.graphs x ON x.hash = g.graph AND x.workflow = %(workflow)s
    )"""
_STRANDED = f"""
    WITH {_LIVE_GENERATIONS}, stranded AS (
        SELECT run_id, min(created_at) AS since FROM live
        WHERE version = %(version)s AND NOT %(nodes)s::text[] <@ ARRAY(
            SELECT node FROM ns.visits v WHERE v.run_id = live.run_id AND v.generation = live.number
            AND v.state <> 'open' AND node <> ALL (%(looping)s::text[]))
        GROUP BY run_id
    )
    SELECT run_id, count(*) OVER () FROM stranded ORDER BY since, run_id LIMIT {_EXAMPLES}"""
_TOP = """
    SELECT top.id, top.workflow, x.version FROM ns.runs r JOIN ns.runs top ON top.id = coalesce(r.root, r.id)
    JOIN ns.generations g ON g.run_id = top.id AND g.number = top.generation JOIN ns.graphs x ON x.hash = g.graph
    WHERE r.id = %s"""
_WORKERS = """
    SELECT DISTINCT w.id, s.value -> 'versions' ->> %(workflow)s::text FROM ns.live_workers w, jsonb_each(w.serving) s
    WHERE s.value -> 'versions' ? %(workflow)s::text AND (%(trials)s OR s.value ->> 'trial' = '')"""
_EARLIER_SOURCES = """
    SELECT workflow, array_agg(DISTINCT id) FROM (
        SELECT w.id, v.key AS workflow, source_deployed_at,
               max(source_deployed_at) OVER (PARTITION BY s.key, v.key, v.value) AS latest
        FROM ns.live_workers w, jsonb_each(w.serving) s, jsonb_each_text(s.value -> 'versions') v
        WHERE s.value ->> 'trial' = ''
    ) serving WHERE source_deployed_at < latest GROUP BY workflow ORDER BY workflow"""


@dataclass(frozen=True)
class VersionView:
    """One version of a workflow: all that its code declares, apart from the bodies of its handlers."""

    version: str
    """Its id."""
    current: bool
    """Whether new runs and reruns use it."""
    created_at: float
    """When it was first seen, in seconds since the epoch."""
    deployed_at: float | None
    """When it last became current, if it ever has."""
    deployed_by: str | None
    """Who made it current then."""
    live_runs: int
    """How many of its runs have not ended, children and shadows included."""
    stranded_runs: int
    """How many of those, or else of their children, have a node ahead that the current code cannot serve."""
    workers: int
    """How many live workers have its code."""
    can_retire: bool
    """Whether it is not current, has no live runs, and has no workers that another version's runs depend on."""
    cause: CauseView | None
    """If runs are stranded: which, why, and what can be done."""

    @property
    def state(self) -> str:
        """In a few words, whether it is still needed."""
        if self.current or self.can_retire:
            return "current" if self.current else "can be retired"
        return "served by the current code" if self.live_runs and not self.stranded_runs else "still needed"


def versions(session: Session, workflow: str) -> list[VersionView]:
    """List a workflow's versions, newest first, with their live runs and workers. Raises `NotFound`."""
    current, runs, workers = (
        find_workflow(session, workflow),
        live_runs(session, workflow),
        workers_of(session, workflow),
    )
    stranded = {cause.version: cause for cause in stranded_runs(session, current)}
    for child in list(current.tree())[1:]:
        for of_children in stranded_runs(session, child):
            if of_children.top_workflow == workflow:
                stranded.setdefault(of_children.top_version, of_children)
    sql = "SELECT id, created_at, deployed_at, deployed_by FROM ns.versions WHERE workflow = %s ORDER BY 2 DESC, 1"
    views = []
    for version, created, deployed, by in session.rows(sql, [workflow]):
        cause, is_current = stranded.get(version), version == current.version
        stands_in = workers[version] and any(
            not workers[other] and _serves_more(session, other, version, current) for other in stranded
        )
        counts = runs[version], cause.count if cause else 0, workers[version]
        can_retire = not (is_current or runs[version] or stands_in)
        view = cause_view(cause) if cause else None
        views.append(VersionView(version, is_current, created, deployed, by, *counts, can_retire, view))
    return views


def find_version(session: Session, workflow: str, version: str) -> GraphSpec:
    """Raises `NotFound`."""
    graph = graph_of_version(session, version)
    if graph is None or graph.workflow != workflow:
        find_workflow(session, workflow)
        raise NotFound(UnknownVersion(workflow, version))
    return graph


def live_runs(session: Session, workflow: str) -> Counter[str]:
    """By version."""
    sql = f"WITH {_LIVE_GENERATIONS} SELECT version, count(DISTINCT run_id) FROM live GROUP BY 1"
    return Counter(dict(session.rows(sql, {"workflow": workflow, "live": LIVE})))


def workers_of(session: Session, workflow: str, trials: bool = True) -> Counter[str]:
    """By version."""
    return Counter(version for _, version in session.rows(_WORKERS, {"workflow": workflow, "trials": trials}))


def differing_workers(session: Session) -> list[WorkersDiffer]:
    """Where one consumer's workers differ in what is no part of a version, such as a prompt."""
    return [WorkersDiffer(*row) for row in session.rows(_EARLIER_SOURCES)]


def stranded_runs(session: Session, code: GraphSpec) -> Iterator[RunsStranded]:
    """For each version, the live runs that have a node ahead which no worker of `code` would serve."""
    for version in sorted(live_runs(session, code.workflow)):
        graph = find_version(session, code.workflow, version)
        if not (obstacles := unservable_nodes(graph, code)):
            continue
        looping = [name for head in graph.loop_heads for name in head.loop]
        asked = {"workflow": code.workflow, "live": LIVE, "version": version, "nodes": [*obstacles], "looping": looping}
        if rows := session.rows(_STRANDED, asked):
            examples = tuple(run_id for run_id, _ in rows)
            lines = tuple(f"{node}: {reason}" for node, reason in obstacles.items())
            _, *top = top_of(session, examples[0]) or ("", code.workflow, version)
            yield RunsStranded(code.workflow, version, rows[0][1], examples, lines, *top)


def top_of(session: Session, run_id: str) -> tuple[str, str, str] | None:
    """The id, workflow and version of the run at the top of its tree."""
    return next(iter(session.rows(_TOP, [run_id])), None)


def top_of_a_live_child(session: Session, workflow: str, version: str) -> tuple[str, str, str] | None:
    sql = f"""WITH {_LIVE_GENERATIONS} SELECT id FROM live JOIN ns.runs ON id = run_id
              WHERE live.version = %(version)s AND parent IS NOT NULL LIMIT 1"""
    child = session.value(sql, {"workflow": workflow, "live": LIVE, "version": version})
    return top_of(session, child) if child else None


def _serves_more(session: Session, run_version: str, code_version: str, current: GraphSpec) -> bool:
    run, code = (find_version(session, current.workflow, each) for each in (run_version, code_version))
    return bool(_unservable(run, current) - _unservable(run, code))


def _unservable(run: GraphSpec, code: GraphSpec) -> set[tuple[str, str]]:
    """By workflow and node, children included."""
    offered = {graph.workflow: graph for graph in code.tree()}
    shared = (graph for graph in run.tree() if graph.workflow in offered)
    return {(graph.workflow, node) for graph in shared for node in unservable_nodes(graph, offered[graph.workflow])}
