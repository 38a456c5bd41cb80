"""Moving a generation through its graph, to its end."""

from collections.abc import Collection

from fanfold_orchestrator.core.messages import Received
from fanfold_orchestrator.core.model import Generation
from fanfold_orchestrator.core.rules import children, events, letters, status, visits
from fanfold_orchestrator.core.rules.arguments import pack
from fanfold_orchestrator.core.unit_of_work import World
from fanfold_schemas import values
from fanfold_schemas.graph import END, RECONCILE, UNDO
from fanfold_schemas.ids import Ids
from fanfold_schemas.statuses import Status


class Faulted(Exception):
    """Deciding for this generation raised the error that is this one's cause."""

    def __init__(self, generation: Generation) -> None:
        self.run_id, self.generation, self.stored = generation.run_id, generation.number, generation.stored


def advance_all(world: World) -> None:
    while world.unsettled:
        generation = next(iter(world.unsettled))
        try:
            _advance(world, generation)
        except Exception as error:
            raise Faulted(generation) from error
        del world.unsettled[generation]


def _advance(world: World, generation: Generation) -> None:
    while generation.ended_at is None and not generation.ending and not generation.halt and _step(world, generation):
        pass
    if generation.ending:
        _wind_down(world, generation)
    for visit in generation.visits:
        if visit.queue is not None or visit.state == "open" or visit.chore:
            queue = status.queue_for(visit)
            if queue != visit.queue:
                visit.queue = queue
                world.changes.visits[visit] = None
    if generation.ended_at is None:
        generation.status, reason = status.standing(generation)
        # An ending's cause stays on the first line.
        cause = generation.reason.partition("\n")[0] if generation.ending else ""
        generation.reason = f"{cause}\n{reason}".strip()


def _step(world: World, generation: Generation) -> bool:
    """Make the next change that the graph calls for. False if there is none."""
    graph, current = generation.spec, generation.current
    all_settled = True
    for visit in current.values():
        if visit.state == "open":
            if failure := visits.settle(world, visit):
                end(world, generation, "failed", failure, undo=True)
                return False
            if visit.state != "open":
                return True
            all_settled = False
    if _begin_lap(world, generation):
        return True
    for node in graph.nodes:
        if node.name not in current and visits.can_begin(generation, node):
            visits.begin(world, generation, node)
            return True
    if not all_settled or generation.paused:
        return False
    if generation.base is not None and not generation.shadow and RECONCILE not in current and has_effects(generation):
        visits.begin(world, generation, graph.by_name[RECONCILE])
        return True
    _succeed(world, generation)
    return False


def has_effects(generation: Generation) -> bool:
    return any(other.spec.has_effects for other in generation.run.generations.values())


def _begin_lap(world: World, generation: Generation) -> bool:
    current = generation.current
    for head in generation.spec.loop_heads:
        body = [current[name] for name in head.loop if name in current and current[name].state != "open"]
        if len(body) == len(head.loop) and any(
            visit.route == head.name and head.name in visit.spec.back_to for visit in body
        ):
            for visit in body:
                visit.cleared = True
                del current[visit.node]
                world.touch_visit(visit)
            return True
    return False


def _succeed(world: World, generation: Generation) -> None:
    graph, current = generation.spec, generation.current
    last = [
        visit
        for visit in (current[node.name] for node in graph.nodes)
        if visit.state == "succeeded" and (visit.node in graph.last_nodes or visit.route == END)
    ]
    outputs = pack(world, generation.run_id, [visit.output or values.NULL for visit in last])
    generation.output = values.object_of({visit.node: output for visit, output in zip(last, outputs, strict=True)})
    stopped = [visit for visit in current.values() if visit.state == "unevaluated"]
    failed = next((visit for visit in stopped if visit.failed), None)
    if failed:
        generation.reason = visits.cause_of_failure(failed)
    else:
        generation.reason = f"Not evaluated: {', '.join(visit.node for visit in stopped)}." if stopped else ""
    _finish(world, generation, "failed" if failed else "succeeded")


def end(
    world: World, generation: Generation, ending: Status, reason: str, undo: bool, reused: Collection[int] = ()
) -> None:
    """Stop all that is under way, but in the visits that a rerun has `reused`.

    The generation ends once that is done, and undone if `undo`.
    """
    generation.ending = "failed" if ending == "failed" else "cancelled"
    generation.reason, generation.paused, generation.halt = reason, False, None
    generation.undo = undo and not generation.shadow and has_effects(generation)
    for visit in generation.visits:
        if visit.state == "open":
            visits.close(world, visit, "cancelled")
        elif visit.data not in reused:
            visits.cancel_tolerated_children(world, visit)
    world.touch(generation)


def _wind_down(world: World, generation: Generation) -> None:
    undoing = generation.current.get(UNDO)
    if undoing and undoing.state == "open":
        visits.settle(world, undoing)
    if generation.ended_at is not None or any(visit.chore or visit.live for visit in generation.visits):
        return
    if generation.undo and undoing is None:
        visits.begin(world, generation, generation.spec.by_name[UNDO])
    elif undoing is None or undoing.state != "open":
        _finish(world, generation, generation.ending or "failed")


def undo_late_effects(world: World, generation: Generation) -> None:
    undoing = generation.current.get(UNDO)
    if generation.ended_at is not None and generation.ending and not (undoing and undoing.state == "open"):
        if undoing:
            undoing.cleared = True
            world.touch_visit(undoing)
        visits.begin(world, generation, generation.spec.by_name[UNDO])


def _finish(world: World, generation: Generation, outcome: Status) -> None:
    generation.status, generation.ended_at = outcome, world.now
    generation.reason = generation.reason.partition("\n")[0]
    for signal in generation.early:
        ids = Ids(generation.run_id, f"signal-{next(world.ids)}", generation.run.traceparent)
        kept = Received(ids, ids.step_id, signal["payload"].encode())
        error = f"The run ended without using the signal that {signal['by'] or 'someone'} sent to {signal['node']!r}."
        letters.for_message(world, kept, "stale", error, "cancelled" if outcome == "cancelled" else None)
    generation.early = []


def conclude(world: World) -> None:
    """Once in each transaction: tell subscribers and parents what has changed."""
    for run in dict.fromkeys(generation.run for generation in world.changes.generations):
        current = run.current
        run.status, run.reason, run.ended_at = current.status, current.reason, current.ended_at
        run.version += 1
        run.updated_at = world.now
    for generation in world.changes.generations:
        if generation.status != generation.announced and generation is generation.run.current:
            events.run_event(world, generation, f"run.{generation.status}", generation.output)
            world.changes.announced.append(generation)
        generation.announced = generation.status
        if generation.parent_step:
            children.report(world, generation)
