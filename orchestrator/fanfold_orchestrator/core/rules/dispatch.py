"""Issuing steps for ready items, and doing a visit's chore to its items."""

from collections.abc import Sequence

from fanfold_orchestrator.core.model import LIVE_STATES, Item, ItemState, Visit
from fanfold_orchestrator.core.rules import children, items, status
from fanfold_orchestrator.core.rules.work import LOSSES_BEFORE_ISOLATION, empty_work, step_ids, work_for
from fanfold_orchestrator.core.unit_of_work import World
from fanfold_topics.producer import Record


def form_calls(visit: Visit, ready: Sequence[Item], limit: int) -> list[list[Item]]:
    size = visit.spec.batch
    if size == 1:
        return [[item] for item in ready[:limit]]
    calls = [[item] for item in ready if item.losses >= LOSSES_BEFORE_ISOLATION]
    rest = [item for item in ready if item.losses < LOSSES_BEFORE_ISOLATION]
    calls += (rest[start : start + size] for start in range(0, len(rest), size))
    if len(rest) % size and not visit.drained and (len(calls) > 1 or status.awaits_fuller_batch(visit)):
        calls.pop()
    return calls[:limit]


def _issue(world: World, visit: Visit, call: Sequence[Item], partition: int) -> None:
    now, changed, deadline = world.now, world.changes.items, visit.spec.deadline
    for item in call:
        item.state, item.partition, item.queued_at, item.leads = "running", partition, now, False
        item.attempt += 1
        changed[item] = None
        if deadline is not None:
            world.set_timer(item, deadline)
    call[0].leads = True
    visit.ready -= len(call)
    visit.running += len(call)
    visit.calls += 1


def send_work(world: World, visit: Visit, calls: Sequence[Sequence[Item]], partitions: Sequence[int]) -> None:
    topic, shared, send = world.names.work(visit.consumer), empty_work(visit, False), world.work.append
    for call, partition in zip(calls, partitions, strict=True):
        _issue(world, visit, call, partition)
        send(Record(topic, visit.run_id, work_for(visit, call, shared), step_ids(visit, call[0]).headers(), partition))
    for partition in set(partitions):
        world.changes.loads[visit.consumer, partition] += partitions.count(partition)


def start_children(world: World, visit: Visit, ready: Sequence[Item]) -> None:
    for item in ready:
        _issue(world, visit, [item], -1)
        item.heard = item.due_at = None
        children.start(world, visit, item)


def chore_states(visit: Visit) -> tuple[ItemState, ...]:
    """Those of the items that its chore concerns."""
    if visit.kind == "children":
        return (*LIVE_STATES, "failed")
    if visit.chore == "pause":
        return "parked", "ready"
    return LIVE_STATES if visit.chore == "cancel" else ("held",)


def do_chore(world: World, visit: Visit, some: Sequence[Item], last: bool) -> None:
    chore = visit.chore or "resume"
    for item in some:
        visit.chore_cursor = item.index
        if visit.kind == "children" and children.has_live_child(item):
            children.steer(world, visit, item, chore)
            if chore == "cancel" and visit.state != "succeeded":
                items.move(world, visit, item, "waiting")  # until the child says that it has ended
            elif chore == "resume" and item.state == "held":
                items.move(world, visit, item, "running")
                visit.calls += 1
        elif chore == "cancel" and item.state != "failed":
            if item.state == "running":
                items.supersede(item)
            # One that awaited an automatic redrive is a dead letter, and stays one.
            items.move(world, visit, item, "cancelled" if item.letter is None else "failed")
        elif chore == "resume" and item.state == "held":
            items.requeue(world, visit, item)
        elif chore == "pause" and item.state in ("parked", "ready") and items.must_leave_lanes(visit):
            items.leave_lane(world, visit, item)
    if last:
        visit.chore = None
    world.touch_visit(visit)
