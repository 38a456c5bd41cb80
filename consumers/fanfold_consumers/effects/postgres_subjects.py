"""The `SubjectHistory` of a worker."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fanfold_consumers.ports.subjects import EventPlace, KinEffect, Lineage, OwnSubject, Subject
from fanfold_foundation.catalog import current_graph, graph_by_hash
from fanfold_foundation.postgres import Database, Session
from fanfold_schemas.effects.places import places_in
from fanfold_schemas.effects.rows import is_for_one_event
from fanfold_schemas.graph import GraphSpec
from fanfold_schemas.subjects import Waypoint, graphs_below

_LINES = """
    WITH RECURSIVE line (start_run, start_generation, depth, run_id, generation, step, node, lap, key) AS (
        SELECT run_id, generation, 0, run_id COLLATE "C", generation, '', '', 0, '' COLLATE "C"
        FROM unnest(%s::text[], %s::int[]) wanted (run_id, generation)
        UNION ALL
        SELECT start_run, start_generation, depth + 1, v.run_id, v.generation, g.parent_step, v.node, v.number, i.key
        FROM line,
        LATERAL (SELECT parent_step FROM ns.generations
                 WHERE run_id = line.run_id AND number = line.generation LIMIT 1) g,
        LATERAL (SELECT * FROM ns.visits WHERE id = ns.step_visit(g.parent_step) LIMIT 1) v,
        LATERAL (SELECT key FROM ns.all_items WHERE visit = v.id AND index = ns.step_index(g.parent_step) LIMIT 1) i
    )
    SELECT start_run, start_generation, run_id, node, lap, key, step, graphs, rerun_at FROM line, LATERAL (
        SELECT array_agg(graph ORDER BY number), coalesce(max(created_at) FILTER (WHERE number > 1), 0)
        FROM ns.generations WHERE run_id = line.run_id AND number <= line.generation AND NOT shadow
    ) g (graphs, rerun_at)
    WHERE graphs IS NOT NULL ORDER BY depth DESC"""
_OWN = """
    SELECT s.id, s.tree, s.era, s.first_at, s.may_send, ns.has_other_eras(s), coalesce(r.delivery ->> 'event_step', '')
    FROM ns.runs r JOIN ns.subjects s ON s.id = r.delivery ->> 'subject' COLLATE "C" WHERE r.id = %s"""
_OF_OTHER_ERAS = """
    SELECT s.id, s.workflow, s.type, s.stops, s.nodes, s.first_at, s.replaced_at
    FROM ns.subjects own JOIN ns.subjects s ON s.tree = own.tree AND s.subscriber = own.subscriber
    WHERE own.id = %s AND (s.era < own.era OR s.era > own.era)"""
_STANDING = "name = %s AND state NOT IN ('not_made', 'undone')"
_OF_SUBJECTS = (
    f"SELECT id, asked_at, subject, key, event_id FROM ns.effects WHERE subject = ANY (%s::text[]) AND {_STANDING}"
)
_OF_TREE = f"""
    SELECT id, asked_at, node FROM ns.effects
    WHERE coalesce(subject, root, run_id) = %s AND node = ANY (%s::text[]) AND {_STANDING}"""
_OF_FORMER_MAKERS = f"""
    SELECT e.id, asked_at, e.workflow, key, event_id FROM ns.former_makers(%s, %s) maker
    JOIN ns.subjects s ON s.tree = %s AND s.subscriber = maker
    JOIN ns.effects e ON e.subject = s.id WHERE {_STANDING}"""


def lineages(session: Session, events: Sequence[EventPlace]) -> list[Lineage | None]:
    """None for an event whose run has been deleted."""
    lines = defaultdict[tuple[str, int], list[list[Any]]](list)
    wanted = {(event.run_id, event.generation) for event in events}
    for run_id, generation, *row in session.rows(_LINES, list(map(list, zip(*wanted, strict=True)))) if wanted else ():
        lines[run_id, generation].append(row)
    return [_lineage(session, event, lines[event.run_id, event.generation]) for event in events]


def _lineage(session: Session, event: EventPlace, rows: list[list[Any]]) -> Lineage | None:
    path: list[Waypoint] = []
    for run_id, node, lap, key, step_id, hashes, _ in rows:
        before = graphs_below(path[-1].graphs, path[-1].node) if path else ()
        path.append(Waypoint(run_id, (*before, *(_graph(session, each) for each in hashes)), node, lap, key, step_id))
    if not path:
        return None
    path[-1] = path[-1]._replace(node=event.node, lap=event.lap, key=event.key, step_id=event.step_id)
    return Lineage(tuple(path), max(row[-1] for row in rows))


def _graph(session: Session, graph_hash: str) -> GraphSpec:
    graph = graph_by_hash(session, graph_hash)
    assert graph, "no graph is ever deleted"
    return graph


class PostgresSubjects:
    def __init__(self, database: Database) -> None:
        self._query = database.patiently

    def own(self, run_id: str) -> OwnSubject | None:
        return next(map(OwnSubject._make, self._query(lambda session: session.rows(_OWN, [run_id]))), None)

    def lineage(self, event: EventPlace) -> Lineage | None:
        return self._query(lambda session: lineages(session, [event]))[0]

    def of_other_eras(self, own: OwnSubject) -> list[Subject]:
        def read(session: Session) -> list[Subject]:
            found = []
            for subject, workflow, kind, stops, nodes, *times in session.rows(_OF_OTHER_ERAS, [own.id]):
                named = tuple((name, _graph(session, graph)) for name, graph in nodes)
                found.append(Subject(subject, workflow, kind, tuple(map(tuple, stops)), named, *times))
            return found

        return self._query(read)

    def effects_of(self, subjects: Sequence[str], name: str) -> list[KinEffect]:
        return self._lasting(_OF_SUBJECTS, [list(subjects), name])

    def of_former_makers(self, tree: str, name: str) -> list[KinEffect]:
        return self._lasting(_OF_FORMER_MAKERS, [tree, name, tree, name])

    def _lasting(self, sql: str, params: Sequence[object]) -> list[KinEffect]:
        rows = self._query(lambda session: session.rows(sql, params))
        return [KinEffect._make(row[:3]) for row in rows if not is_for_one_event(*row[3:])]

    def dropped_effects(self, top: Waypoint, name: str) -> list[KinEffect]:
        def read(session: Session) -> list[KinEffect]:
            listed = places_in(current_graph(session, top.graph.workflow) or top.graph)
            dropped = {place for graph in top.graphs for place in places_in(graph)} - listed
            nodes = [place.node for place in dropped if place.name == name]
            return list(map(KinEffect._make, session.rows(_OF_TREE, [top.run_id, nodes, name]))) if nodes else []

        return self._query(read)

    def mark_replaced(self, subjects: Sequence[str]) -> None:
        sql = "UPDATE ns.subjects SET replaced_at = ns.now() WHERE id = ANY (%s::text[]) AND replaced_at IS NULL"
        self._query(lambda session: session.execute(sql, [list(subjects)]))

    def allow_sending(self, subject: str) -> None:
        self._query(lambda session: session.execute("UPDATE ns.subjects SET may_send = true WHERE id = %s", [subject]))
