"""The pages that look across runs: what awaits a person, and how the nodes and consumers are doing."""

import base64

from fastapi import APIRouter
from starlette.responses import Response

from fanfold.console import charts, forms
from fanfold.console.renderer import page
from fanfold.console.run_pages import PAGE
from fanfold.http_api.queries import WhichLetters
from fanfold.http_api.request_scope import Desk, Id, Text, paged
from fanfold.queries import fleet, history, letter_sets, series, stats
from fanfold.queries.letters import CLASSES, LetterGroup
from fanfold_topics.names import ORCHESTRATOR

router = APIRouter()

_CARDS = 20
_GROUPS = 100


@router.get("/letters")
def letters(
    desk: Desk, filters: WhichLetters, like: Id | None = None, after: Id | None = None, closed: bool = False
) -> Response:
    seen_at = desk.read(lambda session: session.value("SELECT ns.now()"))

    def selection(example: int | None) -> letter_sets.Selection:
        return letter_sets.Selection.model_validate({"filters": filters, "like": example, "seen_at": seen_at})

    groups: dict[str, list[LetterGroup]] = {}
    found = [] if closed else desk.client.letter_groups(limit=_GROUPS, **filters)
    for group in found:
        groups.setdefault(group.consumer, []).append(group)
    rows = desk.read(lambda session: letter_sets.selected(session, selection(like), closed, after, PAGE + 1))
    return page(
        desk,
        "letters",
        groups=groups,
        more_groups=len(found) == _GROUPS,
        letters=paged(rows, PAGE),
        selection=selection,
        duties=desk.read(fleet.duties),
        classes=CLASSES,
        closed=closed,
        like=like,
        filtered=any(filters.values()),
    )


@router.get("/letter")
def letter(desk: Desk, id: Id) -> Response:
    found = desk.client.letter(id)
    record = base64.b64decode(found.record_base64).decode(errors="backslashreplace")
    ways = desk.read(lambda session: history.place_of_letter(session, id))
    printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in record[:20_000])
    return page(desk, "letter", letter=found, record=printable, place=ways)


@router.get("/effects")
def effects(desk: Desk, run_id: Text = None, after: Id | None = None) -> Response:
    found = desk.client.effects(run_id, needs_person=run_id is None, after=after, limit=_CARDS + 1)
    return page(desk, "effects", effects=paged(found, _CARDS), run_id=run_id, duties=desk.read(fleet.duties))


@router.get("/approvals")
def approvals(desk: Desk, run_id: Text = None, workflow: Text = None, after: Id | None = None) -> Response:
    found = desk.client.waits(run_id, workflow=workflow, after=after, limit=_CARDS + 1)
    return page(
        desk,
        "approvals",
        waits=paged(found, _CARDS),
        previews=desk.read(lambda session: history.wait_previews(session, [wait.id for wait in found])),
        fields_of=forms.fields_of,
        workflows=desk.read(fleet.workflows),
    )


@router.get("/nodes")
def nodes(desk: Desk, workflow: Text = None, window: series.Window = "1h") -> Response:
    known = desk.read(fleet.workflows)
    chosen = workflow or next(iter(known), None)
    found = desk.read(lambda session: series.node_series(session, chosen, window)) if chosen else []
    return page(
        desk,
        "nodes",
        workflows=known,
        workflow=chosen,
        window=window,
        windows=series.WINDOWS,
        nodes=[(each, charts.node_charts(each)) for each in found],
    )


@router.get("/consumers")
def consumers(desk: Desk) -> Response:
    return page(
        desk,
        "consumers",
        consumers=[each for each in desk.read(stats.consumer_stats) if each.name != ORCHESTRATOR],
        workers=desk.read(fleet.workers),
        with_letters={each.consumer for each in desk.client.dlq_status() if each.letter_class in CLASSES},
        duties=desk.read(fleet.duties),
    )
