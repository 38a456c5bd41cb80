"""Results that wait for their long lists to be checked. Their steps count as neither lost nor late meanwhile."""

from collections.abc import Sequence
from typing import NamedTuple

from fanfold_foundation import catalog
from fanfold_foundation.postgres import Session
from fanfold_orchestrator.core.messages import ResultMessage
from fanfold_orchestrator.store.tables import as_json, selecting
from fanfold_schemas.graph import GraphSpec
from fanfold_schemas.ids import Ids

LEASE_SECONDS = 10

_ADD = f"""INSERT INTO ns.unchecked_results (visit, run_id, step_id, traceparent, origin, record)
           {selecting(["int8", "text", "text", "text", "text", "bytea"])}"""
_TAKE = f"""
    UPDATE ns.unchecked_results SET taken_until = ns.now() + {LEASE_SECONDS}
    WHERE id = (SELECT id FROM ns.unchecked_results WHERE taken_until < ns.now()
                ORDER BY taken_until, id LIMIT 1 FOR UPDATE SKIP LOCKED)
    RETURNING id, visit, origin, record, run_id, step_id, traceparent"""
_NODE = """SELECT g.graph, v.node FROM ns.visits v
           JOIN ns.generations g ON g.run_id = v.run_id AND g.number = v.generation WHERE v.id = %s AND v.run_id = %s"""


class UncheckedResult(NamedTuple):
    id: int
    visit: int
    origin: str
    record: bytes
    ids: Ids


def add(session: Session, results: Sequence[ResultMessage]) -> None:
    rows = ((one.steps[0].visit if one.steps[0] else 0, *one.ids, one.origin, one.record) for one in results)
    session.execute(_ADD, [as_json(rows)])


def take(session: Session) -> UncheckedResult | None:
    """No other orchestrator takes it while its lease is renewed."""
    for row, visit, origin, record, *ids in session.rows(_TAKE):
        return UncheckedResult(row, visit, origin, record, Ids(*ids))
    return None


def renew(session: Session, row: int) -> None:
    session.execute(f"UPDATE ns.unchecked_results SET taken_until = ns.now() + {LEASE_SECONDS} WHERE id = %s", [row])


def remove(session: Session, row: int) -> None:
    session.execute("DELETE FROM ns.unchecked_results WHERE id = %s", [row])


def node_of(session: Session, result: UncheckedResult) -> tuple[GraphSpec, str] | None:
    for graph_hash, node in session.rows(_NODE, [result.visit, result.ids.run_id]):
        if graph := catalog.graph_by_hash(session, graph_hash):
            return graph, node
    return None
