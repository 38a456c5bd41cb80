"""Reads all that the rules will need, because they read nothing themselves."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress

from fanfold_orchestrator.core.messages import (
    CommandMessage,
    CredentialsWanted,
    DoubtSettled,
    Fault,
    LateEffects,
    Message,
    ResultMessage,
    StepLost,
    TimerDue,
)
from fanfold_orchestrator.core.model import Visit
from fanfold_orchestrator.core.rules import children, concurrency_keys, signals
from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_orchestrator.store.protocol import Store
from fanfold_schemas import commands, values
from fanfold_schemas.errors import Refused
from fanfold_schemas.ids import parse_step_id


def lock_runs(store: Store, unit: UnitOfWork, run_ids: Collection[str], wait: bool) -> None:
    if not (absent := set(run_ids) - unit.runs.keys()):
        return
    for run in store.lock_runs(absent, wait).values():
        unit.runs[run.id] = run
        for generation in run.live_generations():
            if generation.input_keys is None:
                generation.input_keys = {}
                if concurrency_keys.needs_input(generation.spec):
                    data = values.resolve(store.values(unit), generation.input)
                    generation.input_keys = concurrency_keys.keys_in_input(generation.spec, data)
    unit.registry = store.registry()


def load_state(store: Store, unit: UnitOfWork, messages: Sequence[Message]) -> None:
    """Lock the runs that `messages` concern, and load the items and letters that they name."""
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
        elif isinstance(message, TimerDue | StepLost | CredentialsWanted):
            items[message.run_id, message.step[0]].add(message.step[1])
        elif isinstance(message, LateEffects | DoubtSettled | Fault):
            run_ids.add(message.run_id)

    bodies = [command.body for command in received]
    signalled: set[str] = set()
    for body in bodies:
        if isinstance(body, commands.Signal):
            with suppress(Refused):
                signalled.add(signals.grant_of(unit.registry.token_secret, body).run_id)
        elif isinstance(body, commands.ChildChanged) and (step := parse_step_id(body.parent_step)):
            items[body.run_id, step.visit].add(step.item)
        elif not isinstance(body, commands.Triage | commands.ControlConsumer):
            run_ids.add(body.run_id)
    letter_ids = {identity for body in bodies if isinstance(body, commands.Triage) for identity in body.letters}
    for letter in store.letters(letter_ids, lock=False).values() if letter_ids else ():
        if letter.visit is not None:
            items[letter.run_id, letter.visit].add(letter.index or 0)

    run_ids.update(signalled, (run_id for run_id, _ in items))
    lock_runs(store, unit, run_ids, wait=True)
    unit.deleted_runs = {run.id: run.updated_at for run in unit.runs.values() if run.deleting}
    # A child goes with the top of its tree, but is marked only later.
    ended_children = {run.id for run in unit.runs.values() if run.root and not run.live_generations()}
    if doubtful := (run_ids - unit.runs.keys()) | ended_children:
        unit.deleted_runs |= store.deleted(doubtful)
    wanted: dict[Visit, set[int]] = {}
    for (run_id, visit_id), indexes in items.items():
        if (run := unit.runs.get(run_id)) and (visit := run.visits.get(visit_id)):
            wanted[visit] = indexes
    for run_id in signalled & unit.runs.keys():
        wanted.update({visit: {0} for visit in unit.runs[run_id].current.current.values() if visit.kind == "wait"})
    store.load_items(wanted)
    if received:
        _load_for_commands(store, unit, received, letter_ids)


def _load_for_commands(store: Store, unit: UnitOfWork, received: list[commands.Command], letter_ids: set[int]) -> None:
    command_ids, workflows, hashes, cancelled = set(), set(), set(), set()
    for command in received:
        body = command.body
        if not isinstance(body, commands.ChildChanged):
            command_ids.add(command.id)
        if isinstance(body, commands.SteerChild):
            command_ids.add(children.start_command_id(body.parent_step))
        elif isinstance(body, commands.Trigger | commands.StartChild) and body.graph:
            hashes.add(body.graph)
        elif isinstance(body, commands.Trigger):
            workflows.add(body.workflow)
        elif isinstance(body, commands.Cancel) and body.undo is None:
            cancelled.add(body.run_id)
    unit.graphs = {graph_hash: graph for graph_hash in hashes if (graph := store.graph(graph_hash))}
    if any(isinstance(command.body, commands.Rerun) for command in received):
        workflows.update(run.workflow for run in unit.runs.values())
        workflows.update(graph.workflow for graph in unit.graphs.values())
    unit.current_graphs = store.current_graphs(workflows) if workflows else {}
    unit.known_commands = store.known_commands(command_ids) if command_ids else set()
    unit.undoable_runs = store.undoable(cancelled) if cancelled else set()
    unit.letters = store.letters(letter_ids, lock=True) if letter_ids else {}
    unit.registry = store.registry()
