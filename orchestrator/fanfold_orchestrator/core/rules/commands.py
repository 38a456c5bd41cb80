"""Applies each command once, and records the answer for its sender."""

from collections.abc import Callable
from typing import Any

from fanfold_orchestrator.core.messages import CommandMessage
from fanfold_orchestrator.core.model import Answer
from fanfold_orchestrator.core.rules import children, controls, letters, runs, triage, waits
from fanfold_orchestrator.core.unit_of_work import World
from fanfold_schemas import commands
from fanfold_schemas.errors import NotFound, Refused
from fanfold_schemas.limits import bounded

Delegate = Callable[[commands.Command], None]
"""Carries out a command on what the decisions do not hold, such as the effect ledger. Raises `Refused`."""


def apply_command(world: World, message: CommandMessage, delegate: Delegate) -> None:
    command = message.command
    if isinstance(command.body, commands.ChildChanged):
        children.hear(world, command.body)  # its version already makes a repeat harmless
        return
    if command.id in world.known_commands:
        return
    world.known_commands.add(command.id)
    run_id = getattr(command.body, "run_id", None)
    answer = Answer(command.id, command.body.kind, run_id, command.by, command.why, world.now)
    try:
        answer.answer = _carry_out(world, message, delegate) or {}
        answer.run_id = answer.answer.get("run_id", run_id)
    except (Refused, NotFound) as error:
        answer.refusal = bounded(str(error))
        if isinstance(error, waits.Stale):
            letters.for_message(world, message, "stale", answer.refusal)
        elif run_id not in world.deleted_runs and (
            not command.awaited or isinstance(command.body, commands.Trigger | commands.Signal)
        ):
            reason = "orphan" if isinstance(error, waits.Orphan) else "refused"
            letters.for_message(world, message, reason, answer.refusal, "answered" if command.awaited else None)
    if answer.run_id not in world.deleted_runs or command.awaited:
        world.changes.answers.append(answer)


def _carry_out(world: World, message: CommandMessage, delegate: Delegate) -> dict[str, Any] | None:
    command = message.command
    match body := command.body:
        case commands.Trigger():
            return runs.trigger(world, message, body)
        case commands.StartChild():
            runs.start_child(world, message, body)
        case commands.Rerun():
            return runs.rerun(world, message, body)
        case commands.Signal():
            return waits.apply_signal(world, command, body)
        case commands.Triage():
            return triage.apply_triage(world, command, body)
        case commands.Pause():
            controls.pause(world, body.run_id)
        case commands.Resume():
            controls.resume(world, body)
        case commands.Cancel():
            controls.cancel(world, command, body)
        case commands.Tune():
            controls.tune(world, body)
        case commands.SteerChild():
            controls.steer_child(world, message, body)
        case commands.ControlConsumer():
            controls.control_consumer(world, body)
        case commands.ResolveEffect():
            run = runs.run_named(world, body.run_id)
            delegate(command)
            for generation in run.generations.values():
                controls.release_held(world, generation)
        case commands.Delete():
            run = runs.run_named(world, body.run_id)
            if run.live_generations():
                raise Refused(f"Run {run.id!r} has not ended. Wait for it, or cancel it.")
            delegate(command)
            run.deleting = True
            world.deleted_runs.add(run.id)
            world.touch(run.current)
    return None
