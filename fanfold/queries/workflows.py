"""The registered workflows and their graphs."""

from fanfold_foundation.catalog import current_graph, graph_by_hash
from fanfold_foundation.postgres import Session
from fanfold_schemas.causes.setup import UnknownWorkflow
from fanfold_schemas.errors import NotFound
from fanfold_schemas.graph import GraphSpec
from fanfold_schemas.sentences import no_such


def workflow_names(session: Session) -> list[str]:
    return [name for (name,) in session.rows("SELECT name FROM ns.workflows ORDER BY name")]


def find_workflow(session: Session, name: str) -> GraphSpec:
    """The graph with which new runs of a workflow start. Raises `NotFound`."""
    if graph := current_graph(session, name):
        return graph
    raise NotFound(UnknownWorkflow(name), message=no_such("workflow", name, workflow_names(session)))


def find_graph(session: Session, graph_hash: str) -> GraphSpec:
    """Raises `NotFound`."""
    if graph := graph_by_hash(session, graph_hash):
        return graph
    raise NotFound(f"The graph {graph_hash} is not registered. Start a worker that serves it.")
