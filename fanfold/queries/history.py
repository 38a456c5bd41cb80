"""What happened in a run: where its time went, and who acted on it."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import median
from typing import Any

from fanfold.queries.stored_values import value_store
from fanfold.queries.visits import VisitView
from fanfold_foundation.postgres import Session
from fanfold_schemas import values

SAMPLED_ITEMS = 100
_PREVIEW_BYTES = 16 * 1024

Span = tuple[str, float, float | None]
"""queue, work, failed or flight (dispatched, with no result yet); its start; its end."""


@dataclass(frozen=True)
class Timing:
    queue: float | None
    """Seconds. For a fan-out, the median of items spread evenly over it."""
    work: float | None
    spans: list[Span]


@dataclass(frozen=True)
class Preview:
    value: Any
    """Unless it is whole, the start of its JSON."""
    is_whole: bool


@dataclass(frozen=True)
class ActionView:
    kind: str
    by: str
    why: str
    refusal: str | None
    at: float


@dataclass(frozen=True)
class LetterPlace:
    generation: int
    visit: int
    kind: str
    is_open: bool


def timings(session: Session, visits: list[VisitView]) -> dict[int, Timing]:
    """By visit id."""
    sql = f"""SELECT v.id, s.* FROM ns.visits v,
                   generate_series(0, v.made - 1, greatest(1, (v.made + {SAMPLED_ITEMS - 1}) / {SAMPLED_ITEMS})) n,
              LATERAL (SELECT state, queued_at, started_at, started_at + seconds FROM ns.items
                       WHERE visit = v.data AND index = n AND state IN ('succeeded', 'running')
                       UNION ALL
                       SELECT 'failed', queued_at, started_at, ended_at FROM ns.attempts
                       WHERE visit = v.data AND index = n OFFSET 0) s
              WHERE v.id = ANY(%s) AND v.kind <> 'wait'"""
    spans: dict[int, list[Span]] = defaultdict(list)
    for visit, state, queued_at, started_at, ended_at in session.rows(sql, [[visit.id for visit in visits]]):
        if state == "running":
            spans[visit].append(("flight", queued_at, None))
        elif started_at is not None and ended_at is not None:
            spans[visit] += (
                ("queue", queued_at, started_at),
                ("failed" if state == "failed" else "work", started_at, ended_at),
            )
    order = ("flight", "queue", "work", "failed")
    return {
        visit.id: Timing(
            _typical(spans[visit.id], "queue"),
            _typical(spans[visit.id], "work", "failed"),
            sorted(spans[visit.id], key=lambda span: order.index(span[0])),
        )
        for visit in visits
    }


def _typical(spans: list[Span], *kinds: str) -> float | None:
    lengths = [max(0, end - start) for kind, start, end in spans if kind in kinds and end is not None]
    return median(lengths) if lengths else None


def _preview(session: Session, value: bytes) -> Preview:
    """Reads no more of a large value than it gives."""
    data = bytearray()
    for piece in values.stream(value_store(session), value or values.NULL):
        data += piece
        if len(data) > _PREVIEW_BYTES:
            return Preview(data[:_PREVIEW_BYTES].decode(errors="ignore"), False)
    return Preview(values.parse(bytes(data)), True)


def run_previews(session: Session, run_id: str, generation: int) -> dict[str, Preview]:
    """A generation's input and, if it has one, its output."""
    sql = "SELECT input, output FROM ns.generations WHERE run_id = %s AND number = %s"
    stored = next(iter(session.dicts(sql, [run_id, generation])), {})
    return {name: _preview(session, value) for name, value in stored.items() if value is not None}


def wait_previews(session: Session, visits: list[int]) -> dict[int, Preview]:
    """What each of these waits shows."""
    rows = session.rows("SELECT visit, input FROM ns.items WHERE visit = ANY(%s) AND index = 0", [visits])
    return {visit: _preview(session, value) for visit, value in rows}


def actions(session: Session, run_id: str, limit: int = 20) -> list[ActionView]:
    """What people and other systems asked of a run and its dead letters, the latest first."""
    sql = f"""(SELECT kind, sender, why, refusal, at FROM ns.commands
               WHERE run_id = %s AND kind NOT LIKE '%%child%%' AND kind <> 'triage' ORDER BY at DESC LIMIT {limit:d})
              UNION ALL
              (SELECT DISTINCT action, closed_by, coalesce(why, ''), NULL, closed_at FROM ns.letters
               WHERE run_id = %s AND action IN ('redrive', 'retry', 'input', 'output', 'discard'))
              ORDER BY 5 DESC LIMIT {limit:d}"""
    return [ActionView(*row) for row in session.rows(sql, [run_id, run_id])]


def place_of_letter(session: Session, letter: int) -> LetterPlace | None:
    """The visit whose item failed, if the letter is an item's."""
    sql = """SELECT v.generation, v.number, v.kind, v.state = 'open'
             FROM ns.letters l JOIN ns.visits v ON v.id = l.visit WHERE l.id = %s"""
    return next((LetterPlace(*row) for row in session.rows(sql, [letter])), None)
