"""What a result, a timer or a loss does to its step. A step's first result settles it, whatever it says."""

from fanfold_orchestrator.core.messages import Finding, ResultMessage
from fanfold_orchestrator.core.model import Item, Visit
from fanfold_orchestrator.core.rules import items, letters, visits, waits
from fanfold_orchestrator.core.rules.routes import Unfit
from fanfold_orchestrator.core.rules.status import queue_name
from fanfold_orchestrator.core.unit_of_work import World
from fanfold_schemas import limits, values
from fanfold_schemas.durations import spoken
from fanfold_schemas.envelopes import Outcome
from fanfold_schemas.errors import Refused
from fanfold_schemas.ids import StepRef

_RETURNED_DELAY = 1.0
_LONGEST_CALL = 10 * 365 * 86400.0


def locate(world: World, run_id: str, step: StepRef | None) -> tuple[Visit, Item] | None:
    run = world.runs.get(run_id)
    visit = run.visits.get(step[0]) if run and step else None
    item = visit.items.get(step[1]) if visit and step else None
    return (visit, item) if visit and item else None


def apply_result(world: World, message: ResultMessage) -> None:
    run_id, result = message.ids[0], message.result
    if run_id in world.deleted_runs:
        return
    # These come from another machine, and may be anything, NaN included.
    seconds = result["seconds"] if 0 <= result["seconds"] < _LONGEST_CALL else 0.0
    started_at = result["started_at"] if 0 < result["started_at"] < world.now + _LONGEST_CALL else world.now - seconds
    worker = result["worker"]
    if len(worker) > 200 or "\0" in worker:
        worker = limits.bounded(worker, 200)
    applied: list[tuple[Visit, Item]] = []
    dead_lettered = False
    for outcome, step in zip(result["outcomes"], message.steps, strict=True):
        found = locate(world, run_id, step)
        if not (found and step and 0 < step[2] <= found[1].attempt and found[1].partition >= 0):
            if not dead_lettered:
                error = f"The result names no known step: {outcome['step_id'][:100]!r} of run {run_id!r}."
                letters.for_message(world, message, "orphan", error)
            dead_lettered = True
            continue
        visit, item = found
        if item.state == "running" and step[2] == item.attempt and not result["replay"]:
            if visit.state == "open":
                item.worker, item.started_at, item.seconds = worker, started_at, seconds
                _settle(world, visit, item, outcome)
                if outcome["kind"] != "returned":
                    applied.append(found)
                continue
            items.supersede(item)
            items.move(world, visit, item, "cancelled")
        if item.unanswered and step[2] in item.unanswered and not result["replay"]:
            item.unanswered = [attempt for attempt in item.unanswered if attempt != step[2]] or None
            world.changes.items[item] = None
            world.touch(visit.owner)
            if outcome["kind"] != "returned" and not dead_lettered:
                _stale(world, message, visit, item, outcome)
                dead_lettered = True
        else:
            _repeat(world, visit, item, outcome, result["replay"])
    if applied:
        _time(world, applied, started_at, seconds)


def _settle(world: World, visit: Visit, item: Item, outcome: Outcome) -> None:
    kind, error = outcome["kind"], outcome["error"]
    if kind == "succeeded":
        untouched = item.reason is None and item not in world.changes.items
        try:
            items.accept(world, visit, item, _own(world, visit, outcome["output"]))
            item.only_succeeded = item.attempt == 1 and untouched
        except Unfit as unfit:
            shown = limits.bounded(outcome["output"][:2000].decode(errors="replace"))
            items.fail(world, visit, item, unfit.reason, f"{unfit}\nThe output began: {shown}")
    elif kind in ("error", "timeout", "crash"):
        items.retry_or_fail(world, visit, item, kind, error)
    elif kind == "returned":
        item.reason, item.error = kind, limits.bounded(error)
        items.delay(world, visit, item, _RETURNED_DELAY)
    elif kind in ("held", "halted"):
        items.note_failure(world, visit, item, kind, error)
        if item.queued_at < visit.owner.released_at:
            # A person has acted since its dispatch, perhaps on this very cause, so it must look again.
            items.requeue(world, visit, item)
            return
        items.move(world, visit, item, "held")
        visit.error = item.error
        if kind == "halted":
            already, visit.owner.halt = visit.owner.halt, item.error
            if not already:
                visits.stand_still(world, visit.owner)
    elif kind == "stopped" and visit.owner.shadow:
        item.reason, item.error = kind, limits.bounded(error)
        items.move(world, visit, item, "unevaluated")
    else:
        items.fail(world, visit, item, "rejected" if kind == "rejected" else "schema", error)


def _own(world: World, visit: Visit, output: bytes) -> bytes:
    """`output` as it is stored. A reference must point into its own run."""
    try:
        if values.is_reference(output):
            if values.check_reference(output).get("run") != visit.run_id:
                raise Unfit("schema", f"The output of {visit.node!r} refers to a value outside its run.")
            return output
        return values.stow(world.values, visit.run_id, output)
    except (ValueError, AttributeError, Refused) as error:
        raise Unfit("schema", f"The output of {visit.node!r} cannot be used: {error}") from None


def _time(world: World, applied: list[tuple[Visit, Item]], started_at: float, seconds: float) -> None:
    visit, first = applied[0]
    stats = world.stats(visit)
    stats.time(max(0.0, started_at - first.queued_at), seconds, len(applied))
    for _, item in applied:
        stats.succeeded += item.state == "succeeded"
    averages, queue = world.registry.call_seconds, queue_name(visit)
    averages[queue] = averages.get(queue, seconds) * 0.95 + seconds * 0.05


def _stale(world: World, message: ResultMessage, visit: Visit, item: Item, outcome: Outcome) -> None:
    ending = visit.owner.ending
    what = f"its run had {ending}" if ending else "it was superseded"
    error = f"The result of step {outcome['step_id']} came after {what}."
    letter = letters.for_message(world, message, "stale", error, "cancelled" if ending == "cancelled" else None)
    letters.describe(letter, visit, item)


def _repeat(world: World, visit: Visit, item: Item, outcome: Outcome, replay: bool) -> None:
    stats = world.stats(visit)
    stats.repeats += 1
    if outcome["kind"] != "succeeded":
        stats.replay_stopped += replay and outcome["kind"] == "stopped"
        stats.replay_failed += replay and outcome["kind"] != "stopped"
        return
    try:
        output = _own(world, visit, outcome["output"])
        if item.output is not None and values.fingerprint(output) != values.fingerprint(item.output):
            world.registry.check(visit.owner.spec, visit.node)(world.values, output)
            world.changes.repeats[visit.id, item.index] = output
    except Refused:
        stats.replay_failed += replay


def apply_finding(world: World, finding: Finding) -> None:
    """A finding is older than this transaction, so it counts only if the step still stands as it was found."""
    found = locate(world, finding.run_id, finding.step)
    if not found or found[0].state != "open" or found[1].attempt != finding.step[2]:
        return
    visit, item = found
    if finding.kind != "due":
        if item.state == "running":
            died = finding.kind == "worker_died"
            cause = "Its worker died." if died else "Its work record or its result was skipped, deleted or never sent."
            item.losses += died
            item.worker = item.started_at = None
            items.supersede(item)
            items.note_failure(world, visit, item, "lost", cause)
            items.requeue(world, visit, item)
    elif item.due_at is None or item.due_at > world.now or item.state != finding.state:
        return
    elif item.state == "delayed":
        if item.letter is not None:
            items.close_letter(world, visit, item, "redrive", "policy", "The consumer's redrive policy.")
        restart(world, visit, item)
    elif item.state == "waiting":
        waits.time_out(world, visit, item)
    else:
        error = f"No result within the deadline of {spoken(visit.spec.deadline or 0)}."
        item.worker = item.started_at = None
        items.supersede(item)
        items.retry_or_fail(world, visit, item, "deadline", error)


def restart(world: World, visit: Visit, item: Item) -> None:
    if visit.kind == "wait":
        waits.ask(world, visit, item)
    else:
        items.requeue(world, visit, item)
