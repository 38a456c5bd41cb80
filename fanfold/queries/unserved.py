"""Steps that wait because no live worker has code that fits their run's version."""

from collections.abc import Iterator, Sequence

from fanfold.queries.versions import top_of
from fanfold_foundation import catalog
from fanfold_foundation.postgres import Session
from fanfold_schemas.causes.versions import NoWorkerForVersion
from fanfold_schemas.graph import GraphSpec
from fanfold_schemas.routing import WorkerShare, queue_parts, takers

_QUEUES = """
    SELECT DISTINCT ON (v.queue) v.queue, v.run_id, v.consumer FROM ns.visits v
    JOIN ns.consumers c ON c.name = v.consumer AND c.external_slots IS NULL
    WHERE v.queue <> '' ORDER BY v.queue, v.turn"""


def version_mismatch(
    session: Session, run_id: str, graph: GraphSpec, node: str, trial: str, shares: Sequence[WorkerShare]
) -> NoWorkerForVersion | None:
    """For a node that none of `shares` takes. None if the versions are not why: any new worker would do."""
    if (top := top_of(session, run_id)) is None:
        return None
    top_run, top_workflow, top_version = top
    current = catalog.current_graph(session, top_workflow)
    is_current = current is None or current.version == top_version
    offers = [each.offer for each in shares if graph.workflow in each.offer.graphs and each.offer.trial in ("", trial)]
    if is_current and not offers:
        return None
    theirs = offers[0].graphs[graph.workflow].version if offers else None
    obstacle = (offers[0].obstacle(graph, node, trial) or "") if offers else ""
    consumer = graph.by_name[node].consumer
    return NoWorkerForVersion(
        run_id, graph.workflow, graph.version, node, consumer, theirs, obstacle, top_run, top_version, is_current
    )


def unserved_queues(session: Session) -> Iterator[NoWorkerForVersion]:
    """For each version and node, the run that is first in line."""
    for queue, run_id, consumer in session.rows(_QUEUES):
        version, node, trial = queue_parts(queue)
        graph, shares = catalog.graph_of_version(session, version), catalog.worker_shares(session, consumer)
        if graph and not takers(shares, graph, node, trial):
            yield from filter(None, [version_mismatch(session, run_id, graph, node, trial, shares)])
