"""Dead letters: lists, groups, one in full, and each DLQ's lag."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict, Unpack

from fanfold.presentation.views import CauseView, RemedyView, cause_view, remedies_of
from fanfold.queries.filters import Moment, Where, epoch, one_of, page_size
from fanfold.queries.stored_values import load_value
from fanfold_foundation.postgres import Session
from fanfold_schemas.causes import decode_cause
from fanfold_schemas.causes.letters import UnknownLetter
from fanfold_schemas.causes.stalls import LetterOpen
from fanfold_schemas.errors import NotFound

CLASSES = ("poison", "invalid", "exhausted")


class LetterFilters(TypedDict, total=False):
    run_id: str | None
    """Includes the run's children."""
    consumer: str | None
    workflow: str | None
    node: str | None
    letter_class: str | None
    error: str | None
    """Text that the error or its summary holds, in any letter case."""
    since: Moment | None


@dataclass(frozen=True)
class LetterView:
    id: int
    consumer: str
    letter_class: str
    reason: str
    summary: str
    error: str
    run_id: str
    step_id: str
    traceparent: str
    workflow: str
    node: str
    key: str
    index: int | None
    redrives: int
    origin: str
    created_at: float
    closed_at: float | None
    action: str | None
    closed_by: str | None
    why: str | None


@dataclass(frozen=True)
class LetterDetail(LetterView):
    input: Any
    """Of its item."""
    record_base64: str
    owner: str | None
    respond_by: float | None
    history: list[LetterView]
    """The other letters of its item, with what was done about each."""
    next_commands: list[str]
    cause: CauseView
    remedies: list[RemedyView]


@dataclass(frozen=True)
class LetterGroup:
    consumer: str
    letter_class: str
    workflow: str
    node: str
    summary: str
    count: int
    oldest_at: float
    example: int


@dataclass(frozen=True)
class DlqStatus:
    consumer: str
    letter_class: str
    """A class of dead letter, or `in_doubt` or `manual` for effects that await a person."""
    open: int
    oldest_age: float
    owner: str | None
    respond_within: float | None
    breached: bool


COLUMNS = ", ".join(field.name for field in fields(LetterView)).replace("letter_class", "class")


def matching(filters: LetterFilters, closed: bool | None) -> Where:
    if unknown := filters.keys() - LetterFilters.__annotations__.keys():
        raise TypeError(f"{min(unknown)!r} is not a filter for dead letters")
    return (
        Where({False: "closed_at IS NULL", True: "closed_at IS NOT NULL", None: "true"}[closed])
        .given("run_id = %s OR root = %s", filters.get("run_id"))
        .given("consumer = %s", filters.get("consumer"))
        .given("workflow = %s", filters.get("workflow"))
        .given("node = %s", filters.get("node"))
        .given("class = ANY(%s)", one_of(filters.get("letter_class"), CLASSES, "class of dead letter"))
        .given("strpos(lower(error), lower(%s)) > 0 OR strpos(lower(summary), lower(%s)) > 0", filters.get("error"))
        .given("created_at >= %s", epoch(filters.get("since")))
    )


def letters(
    session: Session,
    *,
    closed: bool | None = False,
    after: int | None = None,
    limit: int = 1000,
    **filters: Unpack[LetterFilters],
) -> list[LetterView]:
    """Open letters by default; `closed=True` gives the closed ones, and None both."""
    where = matching(filters, closed).given("id > %s", after)
    sql = f"SELECT {COLUMNS} FROM ns.letters WHERE {where} ORDER BY id LIMIT {page_size(limit):d}"
    return [LetterView(*row) for row in session.rows(sql, where.params)]


def letter_groups(
    session: Session, *, closed: bool | None = False, limit: int = 100, **filters: Unpack[LetterFilters]
) -> list[LetterGroup]:
    """Letters grouped by error, the largest group first."""
    where = matching(filters, closed)
    sql = f"""SELECT consumer, class, workflow, node, summary, count(*), min(created_at), min(id) FROM ns.letters
              WHERE {where} GROUP BY 1, 2, 3, 4, 5 ORDER BY 6 DESC, 8 LIMIT {page_size(limit):d}"""
    return [LetterGroup(*row) for row in session.rows(sql, where.params)]


def letters_to_triage(session: Session, ids: Sequence[int] | None, filters: LetterFilters) -> dict[int, str]:
    """The top-level run of each match. Closed letters match only by their ids."""
    where = matching(filters, False if ids is None else None).given("id = ANY(%s)", ids and list(ids))
    sql = f"SELECT id, coalesce(root, run_id) FROM ns.letters l WHERE {where} ORDER BY id"
    return dict(session.rows(sql, where.params))


def letter(session: Session, id: int) -> LetterDetail:
    """One letter, with its item's input, its original record and its ways out."""
    rows = session.rows(f"SELECT record, visit, cause, {COLUMNS} FROM ns.letters WHERE id = %s", [id])
    if not rows:
        raise NotFound(UnknownLetter(id), message=f"There is no dead letter {id}.")
    record, visit, stored_cause, *columns = rows[0]
    view = LetterView(*columns)
    index = view.index
    sql = "SELECT owner, %s + respond_within FROM ns.consumers WHERE name = %s"
    owner, respond_by = next(iter(session.rows(sql, [view.created_at, view.consumer])), (None, None))
    sql = f"SELECT {COLUMNS} FROM ns.letters WHERE visit = %s AND index = %s AND id <> %s ORDER BY created_at"
    history = [LetterView(*row) for row in session.rows(sql, [visit, index, id])]
    stored = session.value("SELECT input FROM ns.items WHERE visit = %s AND index = %s", [visit, index])
    open_kind = session.value("SELECT kind FROM ns.visits WHERE id = %s AND state = 'open'", [visit])
    cause = cause_view(decode_cause(stored_cause, view.error.partition("\n")[0]))
    remedies = [] if view.closed_at else remedies_of([cause, _ways_out(view, open_kind, visit is not None)])
    return LetterDetail(
        **vars(view),
        input=load_value(session, stored),
        record_base64=base64.b64encode(record).decode(),
        owner=owner,
        respond_by=respond_by,
        history=history,
        next_commands=[remedy.command for remedy in remedies],
        cause=cause,
        remedies=remedies,
    )


def _ways_out(view: LetterView, open_kind: str | None, has_item: bool) -> CauseView:
    """`open_kind` is the kind of the letter's visit, if that is still open."""
    return cause_view(
        LetterOpen(
            view.id,
            view.run_id,
            view.node,
            view.key,
            can_redrive=bool(open_kind) and view.letter_class == "exhausted",
            can_retry=bool(open_kind) or view.reason == "refused",
            takes_input=open_kind in ("fanout", "children"),
            takes_output=bool(open_kind),
            has_item=has_item,
        )
    )


def dlq_status(session: Session) -> list[DlqStatus]:
    """What awaits a person, by consumer and class. Those with nothing open are left out."""
    sql = """SELECT o.consumer, o.class, o.open, o.age, c.owner, c.respond_within,
                    coalesce(o.age > c.respond_within, false)
             FROM (SELECT consumer, class, count(*) AS open, ns.now() - min(created_at) AS age
                   FROM ns.letters WHERE closed_at IS NULL GROUP BY 1, 2
                   UNION ALL
                   SELECT consumer, state, count(*), ns.now() - min(since) FROM ns.effects_to_triage GROUP BY 1, 2) o
             LEFT JOIN ns.consumers c ON c.name = o.consumer ORDER BY 1, 2"""
    return [DlqStatus(*row) for row in session.rows(sql)]
