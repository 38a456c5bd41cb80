"""Reads run state into the core's objects. It takes no locks unless asked, so a client's dry run may use it too."""

from collections.abc import Callable, Collection
from typing import Any

from fanfold_foundation.postgres import Session, int_array
from fanfold_orchestrator.core.model import Letter, Run
from fanfold_orchestrator.store.tables import GENERATIONS, LETTERS, RUNS, VISITS, as_json
from fanfold_schemas.errors import NotFound
from fanfold_schemas.graph import GraphSpec

_OUTDATED = """
    WITH RECURSIVE tree (id, generation, child) AS (
        SELECT id, generation, id FROM ns.runs WHERE parent = %s
        UNION ALL
        SELECT r.id, r.generation, tree.child FROM tree JOIN ns.runs r ON r.parent = tree.id
    )
    SELECT DISTINCT v.node FROM tree
    JOIN ns.generations g ON g.run_id = tree.id AND g.number = tree.generation AND tree.generation > 1
    JOIN ns.generations base ON base.run_id = g.run_id AND base.number = g.base AND base.parent_step = g.parent_step
    JOIN ns.items i ON i.visit = ns.step_visit(g.parent_step) AND i.index = ns.step_index(g.parent_step)
    JOIN ns.runs c ON c.id = tree.child
    JOIN ns.generations own ON own.run_id = c.id AND own.number = c.generation
    JOIN ns.visits v ON v.id = ns.step_visit(own.parent_step)
    WHERE i.output IS DISTINCT FROM g.output"""


def rows_among(session: Session, sql: str, names: Collection[str]) -> list[tuple[Any, ...]]:
    """`{}` in `sql` stands for the array of `names`."""
    return session.rows(sql.format("ARRAY(SELECT jsonb_array_elements_text(%s::jsonb))"), [as_json(names)])


def read_runs(session: Session, run_ids: Collection[str], graph: Callable[[str], GraphSpec | None]) -> dict[str, Run]:
    """With their generations and visits, but no items. Its three queries must see one state of each run."""
    rows = rows_among(session, f"SELECT {RUNS.columns} FROM ns.runs WHERE id = ANY ({{}})", run_ids)
    runs = {run.id: run for run in map(RUNS.read, rows)}
    sql = f"SELECT {GENERATIONS.columns} FROM ns.generations WHERE run_id = ANY ({{}}) ORDER BY number"
    for generation in map(GENERATIONS.read, rows_among(session, sql, run_ids)):
        if (spec := graph(generation.graph)) is None:
            raise NotFound(f"No graph {generation.graph!r} is registered. Start a worker that has it.")
        generation.announced = generation.status
        runs[generation.run_id].add(generation, spec)
    sql = f"SELECT {VISITS.columns} FROM ns.visits WHERE run_id = ANY ({{}}) ORDER BY generation, sequence"
    for visit in map(VISITS.read, rows_among(session, sql, run_ids)):
        runs[visit.run_id].generations[visit.generation].add(visit)
    return runs


def read_outdated_nodes(session: Session, run_id: str) -> frozenset[str]:
    return frozenset(node for (node,) in session.rows(_OUTDATED, [run_id]))


def read_letters(session: Session, ids: Collection[int], lock: bool = False) -> dict[int, Letter]:
    # Only a trigger's or a signal's record is ever read again.
    columns = LETTERS.columns.replace("record", "CASE WHEN visit IS NULL THEN record ELSE '' END")
    rows = session.rows(
        f"SELECT {columns} FROM ns.letters WHERE id = ANY (%s::int8[]) ORDER BY id {'FOR UPDATE' if lock else ''}",
        [int_array(list(ids))],
    )
    return {letter.id: letter for letter in map(LETTERS.read, rows)}
