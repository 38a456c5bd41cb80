"""Beginning and ending the visit to one node."""

from fanfold_orchestrator.core.model import Chore, Generation, Visit, VisitState
from fanfold_orchestrator.core.rules import arguments, events, fanouts, items, routes, waits
from fanfold_orchestrator.core.rules.status import fails_in_lanes, failure_report, is_past_tolerance, is_stalled
from fanfold_orchestrator.core.unit_of_work import Closing, World
from fanfold_schemas import values
from fanfold_schemas.envelopes import FACTS
from fanfold_schemas.graph import FAIL, INPUT, NodeSpec
from fanfold_topics.names import ORCHESTRATOR


def _new(world: World, generation: Generation, spec: NodeSpec, number: int) -> Visit:
    identity, run = next(world.ids), generation.run
    visit = Visit(
        identity, run.id, generation.number, spec.name, number, len(generation.visits), spec.kind, spec.consumer,
        data=identity, priority=run.priority, turn=generation.created_at, started_at=world.now,
    )  # fmt: skip
    generation.add(visit)
    world.touch_visit(visit)
    return visit


def can_begin(generation: Generation, spec: NodeSpec) -> bool:
    current = generation.current
    for name in spec.waits_for:
        if name not in current or current[name].state == "open":
            return False
    return spec.over is None or spec.over == INPUT or spec.over in current


def begin(world: World, generation: Generation, spec: NodeSpec) -> None:
    current = generation.current
    source = current.get(spec.over or "")
    if generation.shadow and (
        any(current[name].state == "unevaluated" for name in spec.waits_for)
        or (source and source.state == "unevaluated" and not source.succeeded)
    ):
        close(world, _new(world, generation, spec, 0), "unevaluated")
        return
    given = arguments.gather(world, generation, spec) if _is_reached(generation, spec, source) else None
    if given is None:
        close(world, _new(world, generation, spec, 0), "skipped")
        return
    visit = _new(world, generation, spec, len(generation.visits_to(spec.name)) + 1)
    visit.arguments = given
    if spec.is_wide:
        visit.carry = _carried_from(visit)
        fanouts.connect(world, visit, source)
        return
    visit.total = 1
    if spec.kind == "wait":
        waits.begin(world, visit)
    else:
        fanouts.join_lane(world, visit, items.add(world, visit, "ready"), None)


def _is_reached(generation: Generation, spec: NodeSpec, source: Visit | None) -> bool:
    current = generation.current
    if source and source.state not in ("open", "succeeded", "unevaluated"):
        return False
    if spec.gates:
        return any(current[name].route == spec.name for name in spec.gates)
    return True


def _carried_from(visit: Visit) -> int | None:
    """In a rerun of single items: the earlier visit whose other items stand."""
    generation = visit.owner
    scope = generation.scope or {}
    if not scope.get("items") or generation.base is None:
        return None
    base = generation.run.generations[generation.base]
    if base.undo and (visit.spec.effects or visit.spec.child):
        return None
    for earlier in base.visits_to(visit.node):
        if earlier.number == visit.number and earlier.kind == visit.kind:
            named = scope["start"].partition(".")[0] == visit.node
            return earlier.data if named or _fingerprints(earlier) == _fingerprints(visit) else None
    return None


def _fingerprints(visit: Visit) -> dict[str, str]:
    return {name: values.fingerprint(value.encode()) for name, value in visit.arguments.items() if name != FACTS}


def settle(world: World, visit: Visit) -> str | None:
    """End an open visit if its items allow. Returns why the generation fails, if it must."""
    spec, generation = visit.spec, visit.owner
    upstream = generation.run.visits[visit.upstream] if visit.upstream else None
    if upstream and upstream.state in ("routed", "skipped", "cancelled"):
        close_letters(world, visit, "routed", ORCHESTRATOR, f"It is skipped, because {upstream.node!r} gave way.")
        close(world, visit, "skipped")
        return None
    if upstream and visit.streaming and upstream.state != "open" and visit.cursor >= upstream.succeeded:
        fanouts.finish(world, visit)
    finished = not visit.live and (visit.drained or is_stalled(visit))
    if is_past_tolerance(visit):
        return _settle_failure(world, visit, finished)
    if not finished:
        return None
    if visit.unevaluated or (upstream and upstream.state == "unevaluated"):
        close(world, visit, "unevaluated")
    elif not spec.is_wide:
        close(world, visit, "skipped" if visit.discarded else "routed" if visit.output is None else "succeeded")
    else:
        try:
            visit.route = routes.follow(visit, spec.then)
        except routes.Unfit as unfit:
            return str(unfit)
        close(world, visit, "succeeded")
    return None


def cause_of_failure(visit: Visit) -> str:
    summary = (visit.error or "").partition("\n")[0]
    return f"{visit.node!r} failed: {summary}"


def _settle_failure(world: World, visit: Visit, finished: bool) -> str | None:
    on_error = visit.spec.on_error
    if on_error == FAIL and not visit.owner.shadow:
        return cause_of_failure(visit)
    if on_error is None and fails_in_lanes(visit):
        visit.owner.halt, visit.press_on = f"Resume it to go on: {failure_report(visit, early=True)}", True
        stand_still(world, visit.owner)
    if not finished:
        return None
    if on_error not in (None, FAIL):
        try:
            visit.route = routes.follow(visit, on_error)
        except routes.Unfit:
            pass  # the loop has no visit left, so the error stays for a person
        else:
            why = f"The graph handles this error: {visit.node!r} routes to {on_error!r}."
            close_letters(world, visit, "routed", ORCHESTRATOR, why)
            close(world, visit, "routed")
            return None
    if visit.owner.shadow:
        close(world, visit, "unevaluated")
    return None


def close(world: World, visit: Visit, state: VisitState) -> None:
    visit.state, visit.ended_at, visit.read_ahead = state, world.now, None
    if visit.spec.is_wide and visit.number:
        chained = visit.upstream is not None
        visit.output = values.refer(outputs=visit.data, flatten=visit.spec.many, chained=chained, digest=visit.digest)
    if visit.live or (visit.kind == "children" and visit.failed and state != "succeeded"):
        assign_chore(world, visit, "cancel")
    world.touch_visit(visit)
    if state in ("succeeded", "skipped", "routed"):
        events.node_event(world, visit, f"node.{state}", visit.output if state == "succeeded" else None)


def close_letters(world: World, visit: Visit, action: str, by: str, why: str) -> None:
    if (visit.failed or visit.delayed) and not visit.owner.shadow:
        world.changes.closings.append(Closing(None, visit.data, action, by, why))


def cancel_tolerated_children(world: World, visit: Visit) -> None:
    """A blocked child outlives the join that tolerated it, but not the generation's failure or replacement."""
    if visit.kind == "children" and visit.state == "succeeded" and visit.failed and not visit.owner.shadow:
        assign_chore(world, visit.owner.run.visits[visit.data], "cancel")


def stands_still(visit: Visit) -> bool:
    """Whether its children are paused, or its items are out of their lanes, until a resume."""
    return items.must_leave_lanes(visit) or (visit.owner.paused and visit.kind == "children")


def stand_still(world: World, generation: Generation) -> None:
    """For a generation that has just been paused or halted."""
    for visit in generation.current.values():
        if visit.state == "open" and stands_still(visit):
            assign_chore(world, visit, "pause")


def assign_chore(world: World, visit: Visit, chore: Chore) -> None:
    visit.chore, visit.chore_cursor = chore, -1
    world.touch_visit(visit)
