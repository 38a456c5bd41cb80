"""What a visit is ready for and why a run stands still, read off the counters."""

from fanfold_orchestrator.core.model import Generation, Visit
from fanfold_schemas.graph import UNDO
from fanfold_schemas.statuses import Status

NO_WORKER_NEEDED = ""
"""The queue of child fan-outs and chores."""

CHILDREN_AT_A_TIME = 256
_EARLY_FAILURES = 100
_EARLY_SHARE = 0.95
_FAILING_STREAK = 1000


def queue_name(visit: Visit) -> str:
    return f"{visit.consumer}/{visit.owner.run.workflow}/{visit.node}"


def is_past_tolerance(visit: Visit) -> bool:
    if not visit.failed:
        return False
    spec, total = visit.spec, visit.total
    if total is None and spec.tolerate_share:
        return _is_failing_throughout(visit)  # a share of an unknown total cannot be judged before the end
    return visit.failed > max(spec.tolerate_count, spec.tolerate_share * (total or 0) + 1e-9)


def _is_failing_throughout(visit: Visit) -> bool:
    ended = visit.failed + visit.succeeded + visit.discarded
    return visit.failed >= _EARLY_FAILURES and (visit.failed >= _EARLY_SHARE * ended or visit.streak >= _FAILING_STREAK)


def is_stalled(visit: Visit) -> bool:
    """Nearly everything fails, so the items not yet begun are spared."""
    return not visit.drained and not visit.press_on and _is_failing_throughout(visit) and is_past_tolerance(visit)


def fails_in_lanes(visit: Visit) -> bool:
    """The same, with `per_key`: its items are all made at once to find their lanes, so it is too late to stall."""
    return bool(visit.parked and visit.spec.per_key) and not visit.press_on and _is_failing_throughout(visit)


def failure_report(visit: Visit, early: bool) -> str:
    share = f"{visit.failed:,} of {visit.total or visit.made:,} items"
    stopped = " It stopped early, because nearly everything fails." if early else ""
    return f"{share} failed in {visit.node!r}.{stopped} The last: {_first_line(visit.error)}"


def can_feed(visit: Visit) -> bool:
    if visit.drained or is_stalled(visit):
        return False
    if visit.streak >= _FAILING_STREAK and visit.delayed and not visit.press_on:
        return False  # see how these retries end before beginning more
    if visit.held and visit.halted:
        return False
    return not visit.streaming or visit.cursor < visit.owner.run.visits[visit.upstream or 0].succeeded


def free_calls(visit: Visit) -> int | None:
    """None if its concurrency has no limit."""
    limit = visit.owner.concurrency.get(visit.node) or visit.spec.concurrency
    if limit is None and visit.kind == "children":
        limit = CHILDREN_AT_A_TIME
    return None if limit is None else max(0, limit - visit.calls)


def awaits_fuller_batch(visit: Visit) -> bool:
    """More items are coming, and a call is in flight whose end will bring us back here."""
    return bool(visit.calls) and not visit.drained


def queue_for(visit: Visit) -> str | None:
    if visit.chore:
        return NO_WORKER_NEEDED
    generation = visit.owner
    if visit.state != "open" or generation.paused or generation.halt or free_calls(visit) == 0:
        return None
    has_call = visit.ready >= visit.spec.batch or (visit.ready and not awaits_fuller_batch(visit))
    if not has_call and not can_feed(visit):
        return None
    return NO_WORKER_NEEDED if visit.kind == "children" else queue_name(visit)


def standing(generation: Generation) -> tuple[Status, str]:
    """The status of a generation that has not ended, and the reason for it."""
    visits = [visit for visit in generation.visits if visit.state == "open" or visit.chore or visit.waiting]
    moving: Status = "compensating" if generation.ending and generation.undo else "running"
    if generation.paused:
        return "paused", "Paused."
    for visit in visits:
        if visit.running or visit.queue is not None or (visit.delayed and not generation.halt):
            return moving, ""
    for visit in visits:
        if visit.waiting and visit.state != "open":
            return moving, f"Waiting for {visit.waiting:,} cancelled child runs of {visit.node!r} to end."
        if visit.parked and not generation.halt:
            return moving, f"{visit.node!r} is in line behind other runs' items with the same concurrency key."
    if generation.halt:
        return "blocked", _first_line(generation.halt)
    for visit in visits:
        name = "Undoing its effects" if visit.node == UNDO else repr(visit.node)
        if is_past_tolerance(visit):
            if not visit.spec.is_wide:
                return "blocked", f"{name} failed: {_first_line(visit.error)}"
            return "blocked", failure_report(visit, is_stalled(visit))
        if visit.held:
            count = f"{visit.held:,} held in {name}: " if visit.spec.is_wide else ""
            return "blocked", f"{count}{_first_line(visit.error)}"
    return "waiting", " ".join(_waiting_for(visit) for visit in visits if visit.waiting)


def _waiting_for(visit: Visit) -> str:
    spec = visit.spec
    if spec.kind == "children":
        return f"{visit.waiting:,} child runs of {visit.node!r} are waiting."
    if spec.output_schema is None and spec.timeout is not None and not spec.edges:
        return f"Waiting for the timer {visit.node!r}."
    missing = spec.count - len(visit.signals)
    return f"Waiting for {'a signal' if missing == 1 else f'{missing} signals'} to {visit.node!r}."


def _first_line(text: str | None) -> str:
    return (text or "").partition("\n")[0][:600]
