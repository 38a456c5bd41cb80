"""One transaction: load what the messages concern, apply the rules, dispatch, and save."""

from collections.abc import Iterable, Sequence

from fanfold_orchestrator.core import messages as kinds
from fanfold_orchestrator.core.rules import controls, dispatch, letters, progress, results, timers
from fanfold_orchestrator.core.rules.commands import apply_command
from fanfold_orchestrator.core.unit_of_work import Prefetched, UnitOfWork
from fanfold_orchestrator.engine.deferrals import Deferrals
from fanfold_orchestrator.engine.dispatcher import refill
from fanfold_orchestrator.engine.file_references import hold_files
from fanfold_orchestrator.engine.loader import load_state
from fanfold_orchestrator.engine.prefetch import prefetch
from fanfold_orchestrator.store.protocol import Store
from fanfold_schemas.causes.standing import CannotAdvance
from fanfold_schemas.commands import ChildChanged


def process(store: Store, unit: UnitOfWork, messages: Sequence[kinds.Message], dispatching: bool = True) -> None:
    deferrals = Deferrals(store.deferred, unit, messages)
    load_state(store, unit, [*deferrals.stored, *messages])
    _apply_all(store, unit, deferrals.in_order(messages))
    _apply_admitted(store, unit)
    if dispatching:
        refill(store, unit)
        unit.more_to_do |= bool(unit.admitted)
        _apply_admitted(store, unit)
    progress.conclude(unit)
    _post_letters(store, unit)
    deferrals.save()
    store.save(unit)


def _apply_all(store: Store, unit: UnitOfWork, messages: Iterable[kinds.Message]) -> None:
    for message in messages:
        if isinstance(message, kinds.CommandMessage) and not isinstance(message.command.body, ChildChanged):
            progress.advance_all(unit)  # a command is judged by where its run now stands
        unit.prefetched = prefetch(store, unit, message)
        if isinstance(message, kinds.CommandMessage):
            hold_files(store, unit, message.command.body)
        _apply(unit, message)
    unit.prefetched = Prefetched()
    progress.advance_all(unit)


def _apply_admitted(store: Store, unit: UnitOfWork) -> None:
    """In the transaction that has their verdicts, so that no timeout comes between."""
    while unit.admitted:
        messages, unit.admitted = unit.admitted, []
        load_state(store, unit, messages)
        _apply_all(store, unit, messages)


def _apply(unit: UnitOfWork, message: kinds.Message) -> None:
    match message:
        case kinds.ResultMessage():
            results.apply_result(unit, message)
        case kinds.CommandMessage():
            apply_command(unit, message)
        case kinds.TimerDue():
            timers.apply_timer(unit, message)
        case kinds.StepLost():
            timers.apply_loss(unit, message)
        case kinds.CredentialsWanted():
            dispatch.ask_for_credentials(unit, message)
        case kinds.RefusalMessage():
            letters.for_refusal(unit, message)
        case kinds.Unusable():
            letters.for_message(unit, message, message.reason, message.error)
        case kinds.LateEffects() if run := unit.runs.get(message.run_id):
            progress.undo_late_effects(unit, run.generations[message.generation])
        case kinds.DoubtSettled() if run := unit.runs.get(message.run_id):
            controls.release_held(unit, run.generations[message.generation])
        case kinds.Fault() if run := unit.runs.get(message.run_id):
            generation = run.generations[message.generation]
            generation.halt = CannotAdvance(run.id, message.error)
            unit.touch(generation)


def _post_letters(store: Store, unit: UnitOfWork) -> None:
    """A record that is read twice makes one letter."""
    written, unit.changes.letters = unit.changes.letters, []
    foreign = [letter for letter in written if letter.visit is None]
    seen = store.known_origins(foreign) if foreign else set()
    for letter in written:
        if (letter.consumer, letter.origin) not in seen:
            seen.add((letter.consumer, letter.origin))
            unit.changes.letters.append(letter)
            unit.records.append(letters.dlq_record(unit, letter))
