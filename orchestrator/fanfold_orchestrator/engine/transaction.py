"""One transaction: load what the messages concern, decide, dispatch, save."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from fanfold_orchestrator.core.messages import (
    CommandMessage,
    Fault,
    Finding,
    LateEffects,
    Message,
    RefusalMessage,
    ResultMessage,
    Unusable,
)
from fanfold_orchestrator.core.model import Visit
from fanfold_orchestrator.core.rules import children, letters, progress, results, waits
from fanfold_orchestrator.core.rules.commands import apply_command
from fanfold_orchestrator.core.unit_of_work import World
from fanfold_orchestrator.engine.dispatcher import refill
from fanfold_orchestrator.store.protocol import Store
from fanfold_schemas import commands
from fanfold_schemas.errors import Refused
from fanfold_schemas.ids import parse_step_id


def process(store: Store, world: World, messages: Sequence[Message], dispatching: bool = True) -> None:
    _load(store, world, messages)
    for message in messages:
        _apply(store, world, message)
    progress.advance_all(world)
    if dispatching:
        refill(store, world)
    progress.conclude(world)
    _post_letters(store, world)
    store.save(world)


def _apply(store: Store, world: World, message: Message) -> None:
    if isinstance(message, ResultMessage):
        results.apply_result(world, message)
    elif isinstance(message, CommandMessage):
        if not isinstance(message.command.body, commands.ChildChanged):
            progress.advance_all(world)  # a command is judged by where its run now stands
        apply_command(world, message, store.carry_out)
    elif isinstance(message, Finding):
        results.apply_finding(world, message)
    elif isinstance(message, RefusalMessage):
        letters.for_refusal(world, message)
    elif isinstance(message, Unusable):
        letters.for_message(world, message, message.reason, message.error)
    elif isinstance(message, LateEffects | Fault) and (run := world.runs.get(message.run_id)):
        generation = run.generations[message.generation]
        if isinstance(message, Fault):
            generation.halt = message.error
            world.touch(generation)
        else:
            progress.undo_late_effects(world, generation)


def _load(store: Store, world: World, messages: Sequence[Message]) -> None:
    items: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
    run_ids: set[str] = set()
    received: list[commands.Command] = []
    for message in messages:
        if isinstance(message, ResultMessage):
            run_id = message.ids[0]
            run_ids.add(run_id)
            for step in message.steps:
                if step:
                    items[run_id, step[0]].add(step[1])
        elif isinstance(message, CommandMessage):
            received.append(message.command)
        elif isinstance(message, Finding):
            items[message.run_id, message.step[0]].add(message.step[1])
        elif isinstance(message, LateEffects | Fault):
            run_ids.add(message.run_id)

    bodies = [command.body for command in received]
    signalled: set[str] = set()
    for body in bodies:
        if isinstance(body, commands.Signal):
            with suppress(Refused):
                signalled.add(waits.grant_of(world.registry.token_secret, body).run_id)
        elif isinstance(body, commands.ChildChanged) and (step := parse_step_id(body.parent_step)):
            items[body.run_id, step[0]].add(step[1])
        elif not isinstance(body, commands.Triage | commands.ControlConsumer):
            run_ids.add(body.run_id)
    letter_ids = {identity for body in bodies if isinstance(body, commands.Triage) for identity in body.letters}
    for letter in store.letters(letter_ids, lock=False).values() if letter_ids else ():
        if letter.visit is not None:
            items[letter.run_id, letter.visit].add(letter.index or 0)

    run_ids.update(signalled, (run_id for run_id, _ in items))
    world.runs = store.lock_runs(run_ids, wait=True) if run_ids else {}
    world.deleted_runs = {run.id for run in world.runs.values() if run.deleting}
    if absent := run_ids - world.runs.keys():
        world.deleted_runs |= store.deleted(absent)
    wanted: dict[Visit, set[int]] = {}
    for (run_id, visit_id), indexes in items.items():
        if (run := world.runs.get(run_id)) and (visit := run.visits.get(visit_id)):
            wanted[visit] = indexes
    for run_id in signalled & world.runs.keys():
        wanted.update({visit: {0} for visit in world.runs[run_id].current.current.values() if visit.kind == "wait"})
    store.load_items(wanted)
    if received:
        _load_for_commands(store, world, received, letter_ids)


def _load_for_commands(store: Store, world: World, received: list[commands.Command], letter_ids: set[int]) -> None:
    command_ids, workflows, cancelled = set(), set(), set()
    for command in received:
        body = command.body
        if not isinstance(body, commands.ChildChanged):
            command_ids.add(command.id)
        if isinstance(body, commands.SteerChild):
            command_ids.add(children.start_command_id(body.parent_step))
        elif isinstance(body, commands.Trigger) and body.graph is None:
            workflows.add(body.workflow)
        elif isinstance(body, commands.Rerun) and body.run_id in world.runs:
            workflows.add(world.runs[body.run_id].workflow)
        elif isinstance(body, commands.Cancel) and body.undo is None:
            cancelled.add(body.run_id)
    world.known_commands = store.known_commands(command_ids) if command_ids else set()
    world.latest_graphs = store.latest_graphs(workflows) if workflows else {}
    world.undoable_runs = store.undoable(cancelled) if cancelled else set()
    world.letters = store.letters(letter_ids, lock=True) if letter_ids else {}


def _post_letters(store: Store, world: World) -> None:
    """A record that is read twice makes one letter."""
    written, world.changes.letters = world.changes.letters, []
    foreign = [letter for letter in written if letter.visit is None]
    seen = store.known_origins(foreign) if foreign else set()
    for letter in written:
        if (letter.consumer, letter.origin) not in seen:
            seen.add((letter.consumer, letter.origin))
            world.changes.letters.append(letter)
            world.records.append(letters.dlq_record(world, letter))
