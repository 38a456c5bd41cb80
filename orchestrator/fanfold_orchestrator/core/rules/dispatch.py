"""Issues steps for ready items: work records for consumers, and commands that start child runs."""

from collections.abc import Sequence

from fanfold_orchestrator.core.model import Item, Visit
from fanfold_orchestrator.core.rules import children, items, queues
from fanfold_orchestrator.core.rules.work import LOSSES_BEFORE_ISOLATION, empty_work, step_ids, work_for
from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_topics.records import Record


def form_calls(visit: Visit, ready: Sequence[Item], limit: int) -> list[list[Item]]:
    size = visit.spec.batch
    if size == 1:
        return [[item] for item in ready[:limit]]
    calls = [[item] for item in ready if item.losses >= LOSSES_BEFORE_ISOLATION]
    rest = [item for item in ready if item.losses < LOSSES_BEFORE_ISOLATION]
    calls += (rest[start : start + size] for start in range(0, len(rest), size))
    if len(rest) % size and not visit.source.drained and (len(calls) > 1 or queues.awaits_fuller_batch(visit)):
        calls.pop()
    return calls[:limit]


def _issue(unit: UnitOfWork, visit: Visit, call: Sequence[Item], partition: int) -> None:
    # A child run's own nodes have deadlines, so its item needs none.
    deadline = None if visit.kind == "children" else visit.spec.deadline
    for item in call:
        item.partition, item.queued_at, item.leads_call = partition, unit.now, item is call[0]
        item.attempt += 1
        items.move(unit, visit, item, "dispatch")
        if deadline is not None:
            unit.set_timer(item, deadline)


def send_work(unit: UnitOfWork, visit: Visit, calls: Sequence[Sequence[Item]], partitions: Sequence[int]) -> None:
    topic, shared, send = unit.names.work(visit.consumer), empty_work(visit, False), unit.work.append
    for call, partition in zip(calls, partitions, strict=True):
        _issue(unit, visit, call, partition)
        send(Record(topic, visit.run_id, work_for(visit, call, shared), step_ids(visit, call[0]).headers(), partition))


def start_children(unit: UnitOfWork, visit: Visit, ready: Sequence[Item]) -> None:
    for item in ready:
        _issue(unit, visit, [item], -1)
        item.child_version = None
        children.start(unit, visit, item)
