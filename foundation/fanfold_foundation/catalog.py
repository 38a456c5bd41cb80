"""Look-ups that the orchestrator, the workers and the clients all make."""

from fanfold_foundation.postgres import Session
from fanfold_schemas.graph import GraphSpec, parse_graph

_graphs: dict[tuple[str, str], GraphSpec] = {}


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


def current_graph(session: Session, workflow: str) -> GraphSpec | None:
    """The graph with which new runs of `workflow` start."""
    graph_hash = session.value("SELECT graph FROM ns.workflows WHERE name = %s", [workflow])
    return graph_by_hash(session, graph_hash) if graph_hash else None


def token_secret(session: Session) -> bytes:
    """What signal tokens are signed with."""
    return bytes(session.value("SELECT value FROM ns.secrets WHERE name = 'signal_tokens'"))


def is_deleted(session: Session, run_id: str) -> bool:
    return bool(session.value("SELECT ns.is_deleted(%s)", [run_id]))
