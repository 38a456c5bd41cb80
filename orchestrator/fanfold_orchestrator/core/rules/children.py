"""A parent's items and the child runs that they stand for. The two only ever exchange commands."""

from typing import Literal

from fanfold_orchestrator.core.model import Generation, Item, Run, Visit
from fanfold_orchestrator.core.rules import items
from fanfold_orchestrator.core.rules.work import step_ids
from fanfold_orchestrator.core.unit_of_work import World
from fanfold_schemas import limits, values
from fanfold_schemas.commands import ChildChanged, ChildState, RerunScope, StartChild, SteerChild
from fanfold_schemas.ids import Ids, child_run_id, parse_step_id

_LOST = "discarded"
"""The `reason` of an item whose child run ended with no output, because a step of it was discarded."""
SUPERSEDED = "superseded"
"""As `Generation.reported`: a later generation now answers to the same parent step."""


def child_id(visit: Visit, key: str) -> str:
    return child_run_id(visit.run_id, visit.node, visit.number, key)


def start_command_id(parent_step: str) -> str:
    return f"child:{parent_step}"


def scope_within(visit: Visit, start: str | None) -> RerunScope:
    node, _, inner = (start or "").partition(".")
    return RerunScope(start=inner if inner and node == visit.node else None, undone=undone_generations(visit.owner.run))


def undone_generations(run: Run) -> tuple[int, ...]:
    """Those whose effects were undone, by themselves or by an ancestor."""
    generations = run.generations.values()
    above = {number for one in generations for number in (one.scope or {}).get("undone", ())}
    return tuple(one.number for one in generations if one.undo or one.parent_generation in above)


def start(world: World, visit: Visit, item: Item) -> None:
    generation, run = visit.owner, visit.owner.run
    ids = step_ids(visit, item)._replace(run_id=child_id(visit, item.key))
    body = StartChild(
        run_id=ids.run_id,
        graph=visit.spec.child or "",
        input=item.input.decode(),
        parent=run.id,
        root=run.root or run.id,
        parent_step=ids.step_id,
        parent_generation=generation.number,
        priority=run.priority,
        labels=run.labels,
        shadow=generation.shadow,
        scope=scope_within(visit, (generation.scope or {}).get("start")),
        effects=generation.effects,
    )
    world.send(start_command_id(ids.step_id), body, ids)


def has_live_child(item: Item) -> bool:
    if item.state == "held":
        return item.reason != items.SET_ASIDE
    return item.state in ("running", "waiting") or (item.state == "failed" and item.reason == "blocked")


def steer(world: World, visit: Visit, item: Item, action: Literal["cancel", "pause", "resume"]) -> None:
    ids = step_ids(visit, item)._replace(run_id=child_id(visit, item.key))
    body = SteerChild(
        run_id=ids.run_id, parent=visit.run_id, parent_step=ids.step_id, action=action, effects=visit.owner.effects
    )
    world.send(f"steer:{next(world.ids)}", body, ids)


def _state_of(generation: Generation) -> ChildState:
    visits = generation.current.values()
    match generation.status:
        case "running" | "compensating":
            return "running"
        case "waiting" | "paused":
            return "waiting"
        case "succeeded" if generation.output == b"{}" and any(visit.discarded for visit in visits):
            return "discarded"
        case "succeeded":
            return "unevaluated" if any(visit.state == "unevaluated" for visit in visits) else "succeeded"
        case "blocked" if generation.halt or any(visit.held and visit.halted for visit in visits):
            return "halted"
        case "blocked":
            return "held" if any(visit.held for visit in visits) else "blocked"
        case _:
            return "failed"


def report(world: World, generation: Generation) -> None:
    state, run = _state_of(generation), generation.run
    if generation.reported not in (state, SUPERSEDED):
        generation.reported = state
        output = generation.output.decode() if generation.output and state == "succeeded" else None
        ids = Ids(run.parent or "", generation.parent_step or "", run.traceparent)
        tell_parent(world, ids, run.version, state, generation.reason, output)


def tell_parent(
    world: World, ids: Ids, version: int, state: ChildState, reason: str, output: str | None = None
) -> None:
    body = ChildChanged(
        run_id=ids.run_id, parent_step=ids.step_id, version=version, state=state, output=output, reason=reason
    )
    world.send(f"report:{ids.step_id}:{version}", body, ids)


def hear(world: World, change: ChildChanged) -> None:
    step, run = parse_step_id(change.parent_step), world.runs.get(change.run_id)
    visit = run.visits.get(step[0]) if run and step else None
    item = visit.items.get(step[1]) if visit and step else None
    if not (step and visit and item) or item.attempt != step[2] or change.version <= (item.heard or 0):
        return
    state = change.state
    if visit.state != "open":
        ended = state in ("succeeded", "failed", "discarded", "unevaluated")
        if ended and has_live_child(item) and visit.state != "succeeded":
            items.move(world, visit, item, "cancelled")
        return
    unstarted = item.state in ("ready", "parked", "held") and not has_live_child(item)
    if (item.state == "discarded" and item.reason != _LOST) or unstarted or item.serial is not None:
        return  # given up, about to start afresh, or already passed on to a chained fan-out
    item.heard = change.version
    if item.state == "succeeded" and visit.node in visit.owner.spec.shown:
        items.add_to_digest(visit, item, -1)
    if item.letter is not None:
        items.close_letter(world, visit, item, "rerun", "orchestrator", "The child run was run again.")
    reason = limits.bounded(f"Child run {child_id(visit, item.key)!r}: {change.reason}")
    if state == "succeeded":
        item.seconds = world.now - item.queued_at
        items.succeed(world, visit, item, (change.output or "").encode() or values.NULL)
        stats = world.stats(visit)
        stats.succeeded += 1
        stats.time(0, item.seconds, 1)
    elif state == "failed":
        items.fail(world, visit, item, "child", reason)
    elif state == "discarded":
        items.move(world, visit, item, state)
        item.reason, item.error = _LOST, f"Child run {child_id(visit, item.key)!r}: a step of it was discarded."
    elif state == "running":
        items.move(world, visit, item, "running")
        item.reason = item.error = None
        visit.calls += 1
    elif state in ("waiting", "unevaluated"):
        items.move(world, visit, item, state)
    else:
        # A blocked child counts against `tolerate`. Its own letters say why, so its item needs none.
        items.move(world, visit, item, "failed" if state == "blocked" else "held")
        item.reason, item.error, visit.error = state, reason, reason
        visit.streak += state == "blocked"
        visit.halted |= state == "halted"
