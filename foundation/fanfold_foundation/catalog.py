"""Look-ups that the orchestrator, the workers and the clients all make."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fanfold_foundation.postgres import Session
from fanfold_schemas.errors import NotFound
from fanfold_schemas.former_names import Renaming, renamings
from fanfold_schemas.graph import GraphSpec, parse_graph
from fanfold_schemas.routing import Offer, WorkerShare

WORKERS_FRESH_SECONDS = 0.25
"""How old an orchestrator's picture of the live workers may be."""

CURRENT_VERSIONS = "ARRAY(SELECT g.version FROM ns.workflows w JOIN ns.graphs g ON g.hash = w.graph)"
_UP_TO = f"""
    SELECT DISTINCT v.id FROM ns.versions own JOIN ns.versions v USING (workflow)
    WHERE own.id = ANY (%s) AND v.created_at <= own.created_at AND v.id <> ALL ({CURRENT_VERSIONS})"""

_graphs: dict[tuple[str, str], GraphSpec] = {}
_versions: dict[tuple[str, str], GraphSpec] = {}

_RENAMINGS_FRESH_SECONDS = 10
"""A version's renamings change only when a later one is deployed."""
_renamings: dict[tuple[str, str, str], tuple[float, list[Renaming]]] = {}
_OTHER_VERSIONS = """
    SELECT graph FROM ns.versions WHERE workflow = %s AND id <> %s AND deployed_at IS NOT NULL
    ORDER BY deployed_at DESC LIMIT 20"""


def graph_by_hash(session: Session, graph_hash: str) -> GraphSpec | None:
    place = session.namespace, graph_hash
    if place not in _graphs:
        spec = session.value("SELECT spec FROM ns.graphs WHERE hash = %s", [graph_hash])
        if spec is None:
            return None
        graph = parse_graph(spec)
        # Its hash is that of the text as stored, whatever defaults this release would write.
        vars(graph)["hash"] = graph_hash
        for node in graph.nodes:
            if node.child and (child := graph_by_hash(session, node.child)):
                graph.children[node.name] = child
        _graphs[place] = graph
    return _graphs[place]


def graph_of_version(session: Session, version: str) -> GraphSpec | None:
    """One of the version's graphs. They all mean the same."""
    place = session.namespace, version
    if place not in _versions:
        graph = graph_by_hash(session, session.value("SELECT graph FROM ns.versions WHERE id = %s", [version]) or "")
        if graph is None:
            return None
        _versions[place] = graph
    return _versions[place]


def graphs_of_versions(session: Session, versions: Sequence[str]) -> list[GraphSpec]:
    """With those of their children. Raises `NotFound`."""
    found: list[GraphSpec] = []
    for version in versions:
        if (graph := graph_of_version(session, version)) is None:
            raise NotFound(f"No workflow has the version {version!r}.")
        found += graph.tree()
    return found


def older_versions(session: Session, named: Sequence[str]) -> frozenset[str]:
    """Those whose runs a worker is there for, if it is kept for the `named` ones. Raises `NotFound`.

    They take in the children's and the earlier ones, but a current version only by name.
    """
    if not named:
        return frozenset()
    own = [graph.version for graph in graphs_of_versions(session, named)]
    return frozenset([*named, *(version for (version,) in session.rows(_UP_TO, [own]))])


def share_of(
    session: Session, worker_id: str, served: Mapping[str, Any], deployed_at: float | None, current: Collection[str]
) -> WorkerShare:
    """`served` is what a heartbeat says of one consumer, and `current` holds the current versions."""
    versions = served.get("versions", {})
    found = (graph_of_version(session, version) for version in versions.values())
    graphs = {graph.workflow: graph for graph in found if graph}
    offer = Offer(graphs, served.get("trial", ""), served.get("code", ""), frozenset(served.get("only", ())))
    outdated = frozenset(workflow for workflow, version in versions.items() if version not in current)
    in_relief = served.get("in_relief", False)
    return WorkerShare(served["slots"], served["partitions"], offer, outdated, deployed_at, in_relief, worker_id)


def worker_shares(session: Session, consumer: str) -> list[WorkerShare]:
    sql = f"""SELECT id, serving -> %(name)s::text, source_deployed_at, {CURRENT_VERSIONS} FROM ns.live_workers
              WHERE serving ? %(name)s::text ORDER BY id"""
    return [share_of(session, *row) for row in session.rows(sql, {"name": consumer})]


def current_graph(session: Session, workflow: str) -> GraphSpec | None:
    """The graph with which new runs of `workflow` start."""
    graph_hash = session.value("SELECT graph FROM ns.workflows WHERE name = %s", [workflow])
    return graph_by_hash(session, graph_hash) if graph_hash else None


def renamings_of(session: Session, graph: GraphSpec, source: str) -> list[Renaming]:
    """Between `graph` and the workflow's other recent versions, in the input or in a wait's payload."""
    place, now = (session.namespace, graph.hash, source), time.monotonic()
    if place not in _renamings or now - _renamings[place][0] > _RENAMINGS_FRESH_SECONDS:
        hashes = session.rows(_OTHER_VERSIONS, [graph.workflow, graph.version])
        others = [other for (each,) in hashes if (other := graph_by_hash(session, each))]
        _renamings[place] = now, renamings(graph, source, others) if others else []
    return _renamings[place][1]


def token_secret(session: Session) -> bytes:
    """What signal tokens are signed with."""
    return bytes(session.value("SELECT value FROM ns.secrets WHERE name = 'signal_tokens'"))


def is_deleted(session: Session, run_id: str) -> bool:
    return bool(session.value("SELECT ns.is_deleted(%s)", [run_id]))
