"""Whether a visit has anything to dispatch, and in which queue it waits for that."""

from fanfold_orchestrator.core.model import Visit
from fanfold_orchestrator.core.rules import breaker
from fanfold_schemas import routing

NO_WORKER_NEEDED = ""
"""The queue of child fan-outs and bulk actions."""

CHILDREN_AT_A_TIME = 256

FIRST_TURN = 0.0
"""Ahead of every visit of the same priority. A step that was lost has waited in line once already."""


def queue_name(visit: Visit) -> str:
    generation = visit.owner
    return routing.queue_name(visit.consumer, generation.spec, visit.node, routing.trial_of(generation.run.labels))


def can_make_items(visit: Visit) -> bool:
    source = visit.source
    if source.drained or breaker.is_tripped(visit) or breaker.awaits_retries(visit):
        return False
    if visit.counts.held and visit.breaker.child_halted:
        return False
    return not source.streaming or source.cursor < visit.owner.run.visits[source.upstream or 0].counts.succeeded


def free_calls(visit: Visit) -> int | None:
    """None if its concurrency has no limit."""
    limit = visit.owner.concurrency.get(visit.node) or visit.spec.concurrency
    if limit is None and visit.kind == "children":
        limit = CHILDREN_AT_A_TIME
    return None if limit is None else max(0, limit - visit.counts.calls)


def awaits_fuller_batch(visit: Visit) -> bool:
    """More items are coming, and a call is in flight whose end will bring us back here."""
    return bool(visit.counts.calls) and not visit.source.drained


def queue_for(visit: Visit) -> str | None:
    if visit.dispatch.bulk_action:
        return NO_WORKER_NEEDED
    return None if visit.owner.needs_place and visit.state == "open" else wanted_queue(visit)


def may_begin_items(visit: Visit) -> bool:
    return visit.state == "open" and (visit.is_admission or not (visit.owner.paused or visit.owner.halt))


def wanted_queue(visit: Visit) -> str | None:
    """Where it would wait if its run had a place."""
    if free_calls(visit) == 0:
        return None
    if visit.counts.woken:
        return NO_WORKER_NEEDED
    if not may_begin_items(visit):
        return None
    if visit.dispatch.stands_aside:
        return NO_WORKER_NEEDED if visit.kind == "children" else queue_name(visit) + routing.ASIDE
    ready = visit.counts.ready
    has_call = ready >= visit.spec.batch or (ready and not awaits_fuller_batch(visit))
    if not has_call and not can_make_items(visit):
        return None
    return NO_WORKER_NEEDED if visit.kind == "children" else queue_name(visit)
