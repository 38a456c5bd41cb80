"""The places that a fan-out's `concurrency` gives its child runs.

A child starts with a place, and gives it up when it reports that it has stopped moving. Whatever wakes it, it then
dispatches nothing: it reports `woken`, and waits in its parent's line until that admits it. An admission names the
report that it answers, so one that has crossed a later report does nothing.

A place is taken before any concurrency key. In the other order, two children could each wait for what the other holds.
"""

from fanfold_orchestrator.core.model import Generation, Item, Visit
from fanfold_orchestrator.core.rules import items
from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_schemas.commands import ChildState, SteerChild
from fanfold_schemas.ids import Ids


def is_busy(generation: Generation) -> bool:
    """Even a paused child needs its place until the calls and children that it began have stopped."""
    return generation.status in ("running", "compensating") or any(
        visit.state == "open"
        and (
            visit.counts.calls
            or visit.dispatch.bulk_action
            or (visit.kind == "children" and visit.counts.woken + visit.counts.parked)
        )
        for visit in generation.current.values()
    )


def note_report(generation: Generation, state: ChildState) -> None:
    # A deferred step keeps its concurrency key, for which every child with a place may be waiting.
    holds_keys = state == "deferred" and any(
        visit.counts.deferred and visit.spec.per_key for visit in generation.current.values()
    )
    if holds_keys:
        generation.place_request = None
    elif state != "running":
        generation.place_request = generation.run.version if state == "woken" else 0


def take(unit: UnitOfWork, generation: Generation, request: int | None) -> None:
    if generation.reported == "woken" and generation.place_request == request:
        generation.place_request, generation.reported = None, "running"
        unit.touch(generation)


def join_line(unit: UnitOfWork, visit: Visit, item: Item) -> None:
    item.woken_at = unit.now
    visit.counts.woken += 1
    _save(unit, visit, item)


def give_up(unit: UnitOfWork, visit: Visit, item: Item) -> None:
    """Its child has reported again, so what it asked for or was given before no longer counts."""
    if item.woken_at is not None:
        visit.counts.woken -= item.state != "parked"
        item.woken_at = None
    if item.borrows_place:
        visit.counts.calls -= 1
        item.borrows_place = False
    _save(unit, visit, item)


def give(unit: UnitOfWork, visit: Visit, item: Item, child: Ids) -> None:
    """To an item at the head of the line."""
    if visit.state == "open" and item.state == "waiting" and item.concurrency_key:
        items.move(unit, visit, item, "park")  # it comes back into the line once it has its key
        return
    give_up(unit, visit, item)
    if item.state == "ready":
        items.move(unit, visit, item, "dispatch")
    else:
        # The graph has gone on without this child, so the item keeps the state that it had then.
        item.borrows_place = True
        visit.counts.calls += 1
    admit(unit, child, visit.run_id, item.child_version)


def admit(unit: UnitOfWork, child: Ids, parent: str, request: int | None) -> None:
    body = SteerChild(run_id=child.run_id, parent=parent, parent_step=child.step_id, action="admit", request=request)
    unit.send(f"steer:{next(unit.ids)}", body, child)


def _save(unit: UnitOfWork, visit: Visit, item: Item) -> None:
    unit.changes.items[item] = None
    unit.touch_visit(visit)
