"""Finds a run's generation and its visits, for the other queries."""

from dataclasses import dataclass
from typing import Any

from fanfold.queries.common import command, graph_of, not_found
from fanfold_foundation.postgres import Session
from fanfold_schemas import values
from fanfold_schemas.errors import NotFound
from fanfold_schemas.graph import GraphSpec, NodeSpec
from fanfold_schemas.ids import check_run_id


@dataclass(frozen=True)
class Generation:
    run_id: str
    number: int
    graph: GraphSpec
    status: str
    reason: str
    shadow: bool
    base: int | None
    undo: bool

    def node(self, name: str) -> NodeSpec:
        if name not in self.graph.by_name:
            raise not_found("node", name, (node.name for node in self.graph.nodes))
        return self.graph.by_name[name]


def find_generation(session: Session, run_id: str, number: int | None = None) -> Generation:
    """By default the current one; for a child that exists only in shadow, its latest."""
    rows = session.rows(
        """SELECT g.number, g.graph, g.status, g.reason, g.shadow, g.base, g.undo
           FROM ns.generations g JOIN ns.runs r ON r.id = g.run_id
           WHERE r.id = %s AND NOT r.deleting AND g.number = coalesce(%s::bigint, nullif(r.generation, 0), g.number)
           ORDER BY g.number DESC LIMIT 1""",
        [check_run_id(run_id), number],
    )
    if not rows:
        raise missing(session, run_id, number)
    found, graph_hash, *rest = rows[0]
    return Generation(run_id, found, graph_of(session, graph_hash), *rest)


def is_deleted(session: Session, run_id: str) -> bool:
    sql = "SELECT 1 FROM ns.tombstones WHERE run_id = %s UNION ALL SELECT 1 FROM ns.runs WHERE id = %s AND deleting"
    return bool(session.value(sql, [run_id, run_id]))


def latest_number(session: Session, run_id: str) -> int:
    """Shadows included; 0 if there is no such run."""
    return int(session.value("SELECT coalesce(max(number), 0) FROM ns.generations WHERE run_id = %s", [run_id]))


def missing(session: Session, run_id: str, number: int | None = None) -> NotFound:
    if is_deleted(session, run_id):
        return NotFound(f"The run {run_id!r} was deleted.")
    if latest := latest_number(session, run_id):
        return NotFound(f"The run {run_id!r} has no generation {number}. Its latest is {latest}.")
    return NotFound(f"There is no run {run_id!r}. See: {command('runs', 'list')}")


def find_visit(session: Session, generation: Generation, node: str, number: int | None = None) -> dict[str, Any] | None:
    """By default the node's latest visit."""
    generation.node(node)
    rows = session.dicts(
        """SELECT id, data, number, state, output, upstream FROM ns.visits
           WHERE run_id = %s AND generation = %s AND node = %s AND number = coalesce(%s::bigint, number)
           ORDER BY cleared, sequence DESC LIMIT 1""",
        [generation.run_id, generation.number, node, number],
    )
    return rows[0] if rows else None


def stored_input(session: Session, run_id: str, number: int) -> bytes:
    sql = "SELECT input FROM ns.generations WHERE run_id = %s AND number = %s"
    return bytes(session.value(sql, [run_id, number]))


def stored_output(session: Session, run_id: str, node: str | None = None, generation: int | None = None) -> bytes:
    """The output of a run or of one node, as a value."""
    if node is None:
        output = session.value("SELECT ns.run_output(%s, %s)", [check_run_id(run_id), generation])
        if output is not None:
            return bytes(output)
    found = find_generation(session, run_id, generation)
    see = f"See: {command('runs', 'show', run_id, generation=generation)}"
    if node is None:
        if found.status == "succeeded" and generation is None:
            return stored_output(session, run_id, None, found.number)
        raise NotFound(f"The run {run_id!r} has no output: it is {found.status}. {see}")
    visit = find_visit(session, found, node)
    if visit is None or visit["state"] != "succeeded":
        state = visit["state"] if visit else "not started"
        raise NotFound(f"The node {node!r} of {run_id!r} has no output: it is {state}. {see}")
    return bytes(visit["output"] or values.NULL)
