"""The changes that steps make to an effect. Each function returns the row's next version.

A `holder` is a random name for one call. While that call is under way, it holds the row.
"""

from typing import NamedTuple

from fanfold_schemas.effects.rows import NOW, Caller, CallReport, EffectAction, EffectRequest, EffectRow, GenerationRef
from fanfold_schemas.effects.states import EFFECT_TRANSITIONS, EffectEvent


class Redo(NamedTuple):
    """The rerun that undoes an effect in order to make it again, and the arguments that it will use."""

    generation: int
    arguments: bytes


def move(row: EffectRow, event: EffectEvent) -> EffectRow:
    """Every change of state goes through here. It ends any call's hold on the row, and any wait for a person."""
    state = EFFECT_TRANSITIONS.after(row.state, event)
    if state in ("not_made", "manual", "undone", "kept"):  # compensation has nothing more to do for it
        row = row._replace(owed_run=None, owed_generation=None)
    return row._replace(state=state, worker=None, needs_person_since=None)


def _held(row: EffectRow, caller: Caller, holder: str) -> EffectRow:
    return row._replace(holder=holder, worker=caller.worker, holder_step=caller.step_id, held_since=NOW)


def _owned(row: EffectRow, caller: Caller, request: EffectRequest) -> EffectRow:
    """The caller's item becomes its owner. If it was still to be undone, the caller's generation takes that over."""
    return row._replace(
        made_in=row.made_in if row.owed_run is None else caller.generation,
        seen_in=caller.generation,
        owed_run=None,
        owed_generation=None,
        lap=caller.lap,
        step_id=caller.step_id,
        traceparent=caller.traceparent,
        item_key=request.item_key,
        batch=request.batch,
        repeatable=request.repeatable,
        transactional=request.transactional,
        remedy=request.remedy,
        instructions=request.instructions,
        era=caller.era,
        handler_code=request.handler_code,
        effect_code=request.effect_code,
        asked_at=NOW,
    )


# Beginning a call. An effect's very first claim is the ledger's insert.


def claim_again(row: EffectRow, caller: Caller, holder: str, request: EffectRequest) -> EffectRow:
    """Make an effect that was not made, or was undone."""
    # A redo replaces what an earlier generation made, so it stays if its own generation is compensated.
    if row.redo_in != caller.generation:
        row = row._replace(made_in=caller.generation)
    return _held(_owned(move(row, "claim"), caller, request), caller, holder)._replace(
        arguments=request.arguments,
        claimed_at=NOW,
        result=None,
        made_at=None,
        new_arguments=None,
        differing_arguments=None,
        kept_arguments=None,
    )


def repeat(row: EffectRow, caller: Caller, holder: str) -> EffectRow:
    """Call an idempotent effect or update again, to learn how its last call ended."""
    return _held(move(row, "repeat" if row.uncertain_action == "make" else "repeat_update"), caller, holder)


def begin_update(row: EffectRow, caller: Caller, holder: str, request: EffectRequest) -> EffectRow:
    return _held(move(row, "update"), caller, holder)._replace(
        new_arguments=request.arguments, repeatable=request.repeatable, transactional=request.transactional
    )


def begin_undo(row: EffectRow, caller: Caller, holder: str, redo: Redo | None = None) -> EffectRow:
    return _held(_for_redo(move(row, "undo"), redo), caller, holder)


def _for_redo(row: EffectRow, redo: Redo | None) -> EffectRow:
    # If a person then keeps the effect, the rerun accepts it for these arguments.
    generation, arguments = redo or (None, None)
    return row._replace(redo_in=generation, kept_arguments=arguments)


# Changes that call nothing.


def adopt(row: EffectRow, caller: Caller, request: EffectRequest) -> EffectRow:
    """A rerun, or a retry after a fix, asks for an earlier effect with the same arguments."""
    return _owned(move(row, "adopt"), caller, request)


def adopt_as_it_is(row: EffectRow, caller: Caller, request: EffectRequest) -> EffectRow:
    """A rerun asks for it with other arguments, and a person has said to leave it."""
    return adopt(row, caller, request)._replace(kept_arguments=request.arguments)


def note_other_arguments(row: EffectRow, request: EffectRequest) -> EffectRow:
    """A plain retry asked for something else, and gets the recorded result."""
    return row._replace(differing_arguments=request.arguments)


def keep(row: EffectRow) -> EffectRow:
    return move(row, "keep")


def leave_to_person(row: EffectRow, error: str | None = None, redo: Redo | None = None) -> EffectRow:
    """Fanfold cannot undo it."""
    return _for_redo(move(row, "leave_to_person"), redo)._replace(needs_person_since=NOW, error=error or row.error)


def roll_back(row: EffectRow) -> EffectRow:
    """A transactional call never reported, so it never committed."""
    return failed(row, row.uncertain_action)


def escalate(row: EffectRow, error: str | None = None) -> EffectRow:
    """Only a person can find out how its last call ended."""
    return move(row, "doubt")._replace(needs_person_since=NOW, error=error or row.error)


# Ending a call.


def succeeded(row: EffectRow, action: EffectAction, result: bytes | None) -> EffectRow:
    """Each update and undo begins a new round, which changes the idempotency keys."""
    if action == "make":
        return move(row, "succeed")._replace(result=result, made_at=NOW)
    if action == "undo":
        return move(row, "undo_succeeds")._replace(round=row.round + 1, undone_at=NOW)
    assert row.new_arguments is not None
    return move(row, "end_update")._replace(
        round=row.round + 1,
        arguments=row.new_arguments,
        result=row.result if result is None else result,
        new_arguments=None,
        kept_arguments=None,
    )


def failed(row: EffectRow, action: EffectAction) -> EffectRow:
    if action == "update":
        return move(row, "end_update")._replace(new_arguments=None)
    return move(row, "fail" if action == "make" else "undo_fails")


def complete(row: EffectRow, report: CallReport) -> EffectRow | None:
    """The row with the end of a call recorded. None if the report changes nothing."""
    if not row.is_held_by(report.holder):
        after = _complete_late(row, report)
    elif report.outcome == "succeeded":
        after = succeeded(row, report.action, report.result)
    elif report.outcome == "failed" or report.action == "undo":  # an undo is always safe to repeat
        after = failed(row, report.action)
    else:
        after = move(row, "doubt")._replace(needs_person_since=None if row.repeatable else NOW)
    if after is None:
        return None
    made = report.outcome == "succeeded" and report.action != "undo"
    return after._replace(error=report.error, made_by=report.holder if made else row.made_by)


def _complete_late(row: EffectRow, report: CallReport) -> EffectRow | None:
    """The call had been given up for lost. It counts only if it took effect after all, and that is news."""
    if report.outcome != "succeeded" or report.transactional or row.made_by == report.holder:
        return None
    if report.action == "update" and row.holder == report.holder and row.state == "in_doubt":
        return succeeded(row, "update", report.result)
    if report.action != "make" or row.new_arguments is not None:
        return None
    its_round = row.round - 1 if row.state == "undone" else row.round
    if its_round != report.round or not EFFECT_TRANSITIONS.allows(row.state, "succeed_late"):
        return None
    # Going back to its round repeats an undo that came too early, under the idempotency key that it had.
    return move(row, "succeed_late")._replace(round=report.round, result=report.result, made_at=NOW)


# Compensation.


def may_be_owed(row: EffectRow, action: EffectAction) -> bool:
    """After a call has ended: whether a compensation that began in the meantime must undo the effect."""
    return (
        action == "make"
        and row.state != "not_made"
        and row.remedy != "keep"
        and row.owed_run is None
        and row.made_in == row.seen_in
    )


def owed_to(row: EffectRow, compensating: GenerationRef) -> EffectRow:
    return row._replace(owed_run=compensating.run_id, owed_generation=compensating.number)
