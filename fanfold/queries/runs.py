"""Runs: lists and counts, one in full, its input and its output."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypedDict, Unpack

from psycopg.types.json import Jsonb

from fanfold.presentation.views import CauseView, RemedyView, remedies_of
from fanfold.queries.diagnosis import diagnose, why_text
from fanfold.queries.filters import Moment, Where, epoch, one_of, page_size
from fanfold.queries.generations import find_generation, run_not_found, stored_input, stored_output
from fanfold.queries.stored_values import load_value
from fanfold.queries.usage import Usage, run_usage
from fanfold.queries.visits import VisitView, visits_of
from fanfold_foundation.postgres import Session
from fanfold_schemas.statuses import STATUSES


class RunFilters(TypedDict, total=False):
    workflow: str | None
    """Or a subscriber. Without it, no delivery matches."""
    status: str | Iterable[str] | None
    since: Moment | None
    labels: Mapping[str, str] | None
    parent: str | None
    """The children of this run. Without it, only top-level runs match."""


@dataclass(frozen=True)
class RunSummary:
    id: str
    workflow: str
    status: str
    reason: str
    generation: int
    priority: int
    labels: dict[str, str]
    parent: str | None
    created_at: float
    updated_at: float
    ended_at: float | None


@dataclass(frozen=True)
class GenerationView:
    number: int
    status: str
    reason: str
    shadow: bool
    base: int | None
    graph: str
    started_by: str
    created_at: float
    ended_at: float | None


@dataclass(frozen=True)
class RunView(RunSummary):
    """One generation of a run. Letters and usage include its children's."""

    root: str | None
    traceparent: str
    budget_dollars: float | None
    budget_tokens: int | None
    shadow: bool
    generations: list[GenerationView]
    nodes: list[VisitView]
    open_letters: int
    usage: Usage
    """Of every generation, as the budget counts it."""
    why: str
    """Why it is not moving, a line for each cause."""
    next_commands: list[str]
    causes: list[CauseView]
    remedies: list[RemedyView]

    def node(self, name: str) -> VisitView:
        """The latest visit to a node. Raises `KeyError` if there has been none."""
        return {visit.node: visit for visit in self.nodes}[name]


_SUMMARY = ", ".join(field.name for field in fields(RunSummary))
_GENERATION = ", ".join(field.name for field in fields(GenerationView))


def _matching(filters: RunFilters) -> Where:
    if unknown := filters.keys() - RunFilters.__annotations__.keys():
        raise TypeError(f"{min(unknown)!r} is not a filter for runs")
    parent, labels = filters.get("parent"), filters.get("labels")
    started = "delivery IS NULL" if filters.get("workflow") is None else "true"
    return (
        Where("generation > 0", "NOT deleting", "parent IS NULL" if parent is None else "true", started)
        .given("parent = %s", parent)
        .given("workflow = %s", filters.get("workflow"))
        .given("status = ANY(%s)", one_of(filters.get("status"), STATUSES, "status"))
        .given("created_at >= %s", epoch(filters.get("since")))
        .given("labels <> '{}' AND labels @> %s", Jsonb(dict(labels)) if labels else None)
    )


def runs(
    session: Session, *, after: str | None = None, limit: int = 100, **filters: Unpack[RunFilters]
) -> list[RunSummary]:
    """Newest first."""
    if after is not None and not session.value("SELECT 1 FROM ns.runs WHERE id = %s", [after]):
        raise run_not_found(session, after)
    where = _matching(filters).given("(created_at, id) < ((SELECT created_at FROM ns.runs WHERE id = %s), %s)", after)
    sql = f"SELECT {_SUMMARY} FROM ns.runs WHERE {where} ORDER BY created_at DESC, id DESC LIMIT {page_size(limit):d}"
    return [RunSummary(*row) for row in session.rows(sql, where.params)]


def run_counts(session: Session, **filters: Unpack[RunFilters]) -> dict[str, int]:
    """How many runs match, by status."""
    where = _matching(filters)
    counts = dict(session.rows(f"SELECT status, count(*) FROM ns.runs WHERE {where} GROUP BY 1", where.params))
    return {status: counts[status] for status in STATUSES if status in counts}


def run_ids(session: Session, **filters: Unpack[RunFilters]) -> list[str]:
    where = _matching(filters)
    return [row[0] for row in session.rows(f"SELECT id FROM ns.runs WHERE {where} ORDER BY created_at", where.params)]


def get(session: Session, run_id: str, generation: int | None = None) -> RunView:
    """A run's state and progress, and why it is not moving."""
    found = find_generation(session, run_id, generation)
    sql = f"""SELECT {_SUMMARY}, root, traceparent, budget_dollars, budget_tokens,
                     (SELECT count(*) FROM ns.letters l
                      WHERE (l.run_id = r.id OR l.root = r.id) AND l.closed_at IS NULL) AS open_letters
              FROM ns.runs r WHERE id = %s"""
    if not (rows := session.dicts(sql, [run_id])):
        raise run_not_found(session, run_id)
    run = rows[0]
    sql = f"SELECT {_GENERATION} FROM ns.generations WHERE run_id = %s ORDER BY number"
    generations = [GenerationView(*row) for row in session.rows(sql, [run_id])]
    ended_at = next((each.ended_at for each in generations if each.number == found.number), None)
    visits = visits_of(session, found)
    causes = diagnose(session, found, visits, run["root"], run["open_letters"])
    remedies = remedies_of(causes)
    run.update(status=found.status, reason=found.reason, generation=found.number, ended_at=ended_at)
    return RunView(
        **run,
        shadow=found.shadow,
        generations=generations,
        nodes=visits,
        usage=run_usage(session, run_id, run["parent"] is not None),
        why=why_text(causes),
        next_commands=[remedy.command for remedy in remedies],
        causes=causes,
        remedies=remedies,
    )


def run_input(session: Session, run_id: str, generation: int | None = None) -> Any:
    """What a generation was given."""
    return load_value(session, stored_input(session, run_id, find_generation(session, run_id, generation).number))


def output(session: Session, run_id: str, node: str | None = None, generation: int | None = None) -> Any:
    """The outputs of a run's last nodes, by name, or the output of one node."""
    return load_value(session, stored_output(session, run_id, node, generation))
