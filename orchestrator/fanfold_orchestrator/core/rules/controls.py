"""The commands that pause, resume, tune and cancel."""

from fanfold_orchestrator.core.messages import CommandMessage
from fanfold_orchestrator.core.model import Answer, Generation, Run
from fanfold_orchestrator.core.rules import children, progress, visits
from fanfold_orchestrator.core.rules.runs import run_named
from fanfold_orchestrator.core.unit_of_work import World
from fanfold_schemas.commands import Cancel, Command, ControlConsumer, EffectPolicy, Resume, SteerChild, Tune
from fanfold_schemas.errors import Refused
from fanfold_topics.names import ORCHESTRATOR


def _live(run: Run) -> list[Generation]:
    if generations := run.live_generations():
        return generations
    raise Refused(f"Run {run.id!r} has already {run.current.status}.")


def _pause(world: World, generation: Generation) -> None:
    if not generation.ending:
        generation.paused = True
        world.touch(generation)
        visits.stand_still(world, generation)


def pause(world: World, run_id: str) -> None:
    for generation in _live(run_named(world, run_id)):
        _pause(world, generation)


def release_held(world: World, generation: Generation) -> None:
    if generation.ended_at is None:
        generation.released_at = world.now
        world.touch(generation)
    for visit in generation.current.values():
        if visit.state == "open" and visit.held and not visits.stands_still(visit):
            visits.assign_chore(world, visit, "resume")


def _resume(world: World, generation: Generation, effects: EffectPolicy | None) -> None:
    lifts_early_block = generation.status == "blocked" and not generation.halt
    generation.paused, generation.halt = False, None
    generation.effects = effects or generation.effects
    for visit in generation.current.values():
        if visit.state == "open" and visit.spec.is_wide:
            visit.press_on = visit.press_on or (lifts_early_block and bool(visit.failed) and not visit.held)
            visit.halted = False
            world.touch_visit(visit)
            if visit.kind == "children" or visit.chore:
                visits.assign_chore(world, visit, "resume")
    release_held(world, generation)
    world.touch(generation)


def resume(world: World, body: Resume) -> None:
    run = run_named(world, body.run_id)
    generations = _live(run)
    if body.budget:
        if run.root:
            raise Refused(f"The budget belongs to the whole tree of runs. Raise it on {run.root!r}.")
        run.budget_dollars = run.budget_dollars if body.budget.dollars is None else body.budget.dollars
        run.budget_tokens = run.budget_tokens if body.budget.tokens is None else body.budget.tokens
    for generation in generations:
        _resume(world, generation, body.effects)


def tune(world: World, body: Tune) -> None:
    run = run_named(world, body.run_id)
    generations = _live(run)
    fanouts = [node.name for node in run.current.spec.nodes if node.is_wide]
    if unknown := body.concurrency.keys() - set(fanouts):
        raise Refused(
            f"{run.workflow!r} has no fan-out {min(unknown)!r}. Its fan-outs: {', '.join(fanouts) or 'none'}."
        )
    run.priority = run.priority if body.priority is None else body.priority
    for generation in generations:
        generation.concurrency = generation.concurrency | body.concurrency
        world.touch(generation)
        for visit in generation.current.values():
            if visit.state == "open":
                visit.priority = run.priority
                world.touch_visit(visit)


def _cancel(world: World, generation: Generation, by: str, why: str, undo: bool) -> None:
    if not generation.ending:
        reason = f"Cancelled by {by or 'a command'}{f': {why}' if why else '.'}".replace("\n", " ")
        progress.end(world, generation, "cancelled", reason, undo)
        for visit in generation.visits:
            visits.close_letters(world, visit, "cancelled", by, why)


def cancel(world: World, command: Command, body: Cancel) -> None:
    run = run_named(world, body.run_id)
    if run.current.status == "cancelled" and not run.live_generations():
        return
    generations = [generation for generation in _live(run) if body.generation in (None, generation.number)]
    if not generations:
        raise Refused(f"Run {run.id!r} has no live generation {body.generation}.")
    if body.undo is None and run.id in world.undoable_runs and not all(one.shadow or one.ending for one in generations):
        raise Refused(f"Run {run.id!r} has made effects. Cancel it with --undo to undo them, or --keep to leave them.")
    for generation in generations:
        _cancel(world, generation, command.by, command.why, bool(body.undo))


def steer_child(world: World, message: CommandMessage, body: SteerChild) -> None:
    run = world.runs.get(body.run_id)
    started = [one for one in run.generations.values() if one.parent_step == body.parent_step] if run else []
    start_id = children.start_command_id(body.parent_step)
    if body.action == "cancel" and not started and start_id not in world.known_commands:
        # It overtook the start, which must now do nothing.
        world.known_commands.add(start_id)
        world.changes.answers.append(Answer(start_id, "start_child", body.run_id, ORCHESTRATOR, "", world.now))
        ids = message.ids._replace(run_id=body.parent, step_id=body.parent_step)
        children.tell_parent(world, ids, 2**62, "failed", "Cancelled before it began.")
    for generation in started:
        if generation.ended_at is not None:
            continue
        if body.action == "cancel":
            _cancel(world, generation, "its parent", "", undo=False)
        elif body.action == "pause":
            _pause(world, generation)
        else:
            _resume(world, generation, body.effects)
            generation.reported = None  # the parent now takes it to be running, so it must hear if it is not


def control_consumer(world: World, body: ControlConsumer) -> None:
    consumers = world.registry.consumers
    if body.consumer not in consumers or body.consumer == ORCHESTRATOR:
        known = ", ".join(sorted(consumers.keys() - {ORCHESTRATOR})) or "none"
        raise Refused(f"There is no consumer {body.consumer!r} to control. The consumers: {known}.")
    until = None if body.step_out_seconds is None else world.now + body.step_out_seconds
    world.changes.controls.append((body.consumer, body.paused, until))
    if body.paused is not None:
        consumers[body.consumer] = consumers[body.consumer]._replace(paused=body.paused)
