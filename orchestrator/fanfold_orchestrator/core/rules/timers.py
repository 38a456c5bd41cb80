"""What a timer or a lost step does to its item. The sweeper saw it earlier, so the step must be unchanged since."""

from fanfold_orchestrator.core.messages import StepLost, TimerDue
from fanfold_orchestrator.core.model import Item, Visit
from fanfold_orchestrator.core.rules import admissions, free_retries, items, queues, waits
from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_schemas.durations import spoken

_GRACE_SECONDS = 5.0
"""How long a timeout is put off, each time, for an answer that came in time and is still being checked."""


def _unchanged(unit: UnitOfWork, message: TimerDue | StepLost, state: str) -> tuple[Visit, Item] | None:
    found = unit.locate(message.run_id, message.step)
    if found and found[0].state == "open" and (found[1].attempt, found[1].state) == (message.step[2], state):
        return found
    return None


def _give_up_step(item: Item) -> None:
    item.worker = item.started_at = None
    items.supersede(item)


def apply_loss(unit: UnitOfWork, loss: StepLost) -> None:
    """The item is dispatched again, and uses no attempt."""
    if found := _unchanged(unit, loss, "running"):
        visit, item = found
        vanished = "Its work record or its result was skipped, deleted or never sent."
        # Isolation is slow, and a machine that goes once says little about the hundreds of items that it held.
        item.losses += loss.crashed or (loss.worker_died and item.attempt > 1)
        _give_up_step(item)
        items.note_failure(unit, visit, item, "lost", "Its worker died." if loss.worker_died else vanished)
        visit.dispatch.turn = queues.FIRST_TURN
        free_retries.retry(unit, visit, item)


def apply_timer(unit: UnitOfWork, timer: TimerDue) -> None:
    found = _unchanged(unit, timer, timer.state)
    if found and timer.state == "deferred":
        items.requeue(unit, *found)
        return
    if not found or found[1].due_at is None or found[1].due_at > unit.now:
        return
    visit, item = found
    if item.state == "delayed":
        if item.letter is not None:
            items.close_letter(unit, visit, item, "redrive", "policy", "The consumer's redrive policy.")
        restart(unit, visit, item)
    elif item.state == "waiting" and admissions.may_answer(unit, visit):
        unit.set_timer(item, _GRACE_SECONDS)
        unit.changes.items[item] = None
        unit.touch_visit(visit)
    elif item.state == "waiting":
        waits.time_out(unit, visit, item)
    else:
        _give_up_step(item)
        error = f"No result within the deadline of {spoken(visit.spec.deadline or 0)}."
        items.retry_or_fail(unit, visit, item, "deadline", error)


def restart(unit: UnitOfWork, visit: Visit, item: Item) -> None:
    if visit.kind == "wait":
        waits.ask(unit, visit, item)
    else:
        items.requeue(unit, visit, item)
