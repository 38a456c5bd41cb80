"""Cancels, pauses or resumes all of a visit's items. There may be a million, so each transaction takes a page."""

from collections.abc import Sequence

from fanfold_orchestrator.core.model import Item, Visit
from fanfold_orchestrator.core.rules import children, items
from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_orchestrator.core.visit_parts import BulkAction
from fanfold_schemas.states import LIVE_STATES, ItemState


def start(unit: UnitOfWork, visit: Visit, action: BulkAction) -> None:
    visit.dispatch.bulk_action, visit.dispatch.bulk_cursor = action, -1
    unit.touch_visit(visit)


def states_concerned(visit: Visit) -> tuple[ItemState, ...]:
    if visit.kind == "children":
        return (*LIVE_STATES, "failed")
    if visit.dispatch.bulk_action == "pause":
        return "parked", "ready"
    return LIVE_STATES if visit.dispatch.bulk_action == "cancel" else ("held",)


def apply(unit: UnitOfWork, visit: Visit, page: Sequence[Item], is_last: bool) -> None:
    action = visit.dispatch.bulk_action or "resume"
    for item in page:
        visit.dispatch.bulk_cursor = item.index
        if visit.kind == "children" and children.has_live_child(item):
            children.steer(unit, visit, item, action)
            if action == "cancel" and visit.state != "succeeded":
                items.move(unit, visit, item, "await_child")
            elif action == "resume" and item.state == "held":
                items.move(unit, visit, item, "follow_child")
        elif action == "cancel" and item.state != "failed":
            if item.state == "running":
                items.supersede(item)
            # One that awaited an automatic redrive is a dead letter, and stays one.
            items.move(unit, visit, item, "cancel" if item.letter is None else "fail")
        elif action == "resume" and item.state == "held":
            items.requeue(unit, visit, item)
        elif action == "pause" and item.state in ("parked", "ready") and items.must_release_keys(visit):
            items.set_aside(unit, visit, item)
    if is_last:
        visit.dispatch.bulk_action = None
    unit.touch_visit(visit)
