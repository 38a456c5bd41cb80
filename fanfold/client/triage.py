"""Dealing with dead letters, one or many at a time, and with effects that await a person."""

from collections.abc import Iterable
from dataclasses import dataclass
from types import EllipsisType
from typing import Literal, Unpack

from fanfold.client.admissions import warn_if_pending, written
from fanfold.client.backend import Backend
from fanfold.client.control import send_command
from fanfold.client.operation import Operation
from fanfold.presentation.views import CauseView, cause_view
from fanfold.queries.letters import LetterFilters, letters_to_triage
from fanfold_foundation.postgres import Session
from fanfold_orchestrator.core.rules.triage import objection
from fanfold_orchestrator.store.reader import read_letters
from fanfold_schemas.causes import decode_cause
from fanfold_schemas.causes.effects import UnknownEffect
from fanfold_schemas.causes.lookups import NoLettersChosen
from fanfold_schemas.commands import build
from fanfold_schemas.errors import Cause, NotFound, Refused, Stated
from fanfold_schemas.limits import LETTERS_PER_COMMAND
from fanfold_schemas.sentences import counted

Letters = int | Iterable[int] | None


@dataclass(frozen=True)
class TriageReport:
    """What became of the dead letters that an action was asked for."""

    action: str
    """redrive, retry, input, output or discard."""
    dry_run: bool
    """Whether nothing was really done."""
    done: list[int]
    """The ids of the letters that were dealt with, or in a dry run would be."""
    refused: dict[int, str]
    """Why each of the others was refused, by its id."""
    runs: list[str]
    """The top-level runs of the letters that were done."""
    causes: dict[int, CauseView]
    """The same refusals as data, with their remedies."""


def redrive(
    backend: Backend,
    ids: Letters = None,
    *,
    all: bool = False,
    dry_run: bool = False,
    by: str | None = None,
    why: str = "",
    **filters: Unpack[LetterFilters],
) -> Operation[TriageReport]:
    """Give the items of `exhausted` dead letters new attempts.

    Choose the letters by `ids`, by filters, or with `all=True`. `dry_run` only reports. Raises `Refused` if every
    letter is refused.
    """
    return (yield from _triage(backend, "redrive", None, ids, filters, all, dry_run, by, why))


def resolve(
    backend: Backend,
    ids: Letters = None,
    *,
    retry: bool = False,
    input: object = ...,
    output: object = ...,
    all: bool = False,
    dry_run: bool = False,
    by: str | None = None,
    why: str = "",
    **filters: Unpack[LetterFilters],
) -> Operation[TriageReport]:
    """Close dead letters in one of three ways: `retry` after a fix, a corrected `input`, or the `output` to use.

    Choose the letters by `ids`, by filters, or with `all=True`. `dry_run` only reports. Raises `Refused` if every
    letter is refused.
    """
    ways = {"retry": None if retry else ..., "input": input, "output": output}
    chosen = [(action, value) for action, value in ways.items() if not isinstance(value, EllipsisType)]
    if len(chosen) != 1:
        raise Refused("Resolve a letter in exactly one way: retry, input or output.")
    action, value = chosen[0]
    data = None if retry else written(value, action)
    return (yield from _triage(backend, action, data, ids, filters, all, dry_run, by, why))


def discard(
    backend: Backend,
    ids: Letters = None,
    *,
    all: bool = False,
    dry_run: bool = False,
    by: str | None = None,
    why: str = "",
    **filters: Unpack[LetterFilters],
) -> Operation[TriageReport]:
    """Accept the loss of dead letters, and let their runs go on without them.

    Choose the letters by `ids`, by filters, or with `all=True`. `dry_run` only reports. Raises `Refused` if every
    letter is refused.
    """
    return (yield from _triage(backend, "discard", None, ids, filters, all, dry_run, by, why))


def resolve_effect(
    backend: Backend,
    id: int,
    verdict: Literal["made", "not_made", "undone", "kept"],
    result: object = None,
    *,
    by: str | None = None,
    why: str = "",
) -> Operation[str]:
    """Record what became of an effect that awaits a person, and return the id of its run.

    An effect in doubt was `"made"`, with its `result` if it has one, or `"not_made"`. One that awaits a manual undo was
    `"undone"`, or is to be `"kept"`.
    """
    sql = "SELECT run_id FROM ns.effects WHERE id = %s"
    run_id: str | None = yield from backend.read(lambda session: session.value(sql, [id]))
    if run_id is None:
        raise NotFound(UnknownEffect(id))
    value = None if result is None else (yield from backend.stow(run_id, written(result, "result")))
    fields = {"run_id": run_id, "effect": id, "verdict": verdict, "result": value}
    warn_if_pending((yield from send_command(backend, "resolve_effect", by, why, **fields)), "verdict")
    return run_id


def _triage(
    backend: Backend,
    action: str,
    data: bytes | None,
    ids: Letters,
    filters: LetterFilters,
    everything: bool,
    dry_run: bool,
    by: str | None,
    why: str,
) -> Operation[TriageReport]:
    named = None if ids is None else [ids] if isinstance(ids, int) else list(ids)
    if named is None and not everything and not any(filters.values()):
        raise Refused(NoLettersChosen(action))
    run_of = {} if named == [] else (yield from backend.read(lambda db: letters_to_triage(db, named, filters)))
    among = " that the filters match" if any(filters.values()) else ""
    refused: dict[int, Cause] = {
        letter: Stated(f"There is no letter {letter}{among}.") for letter in named or () if letter not in run_of
    }
    if dry_run:
        refused |= yield from backend.read(lambda session: _objections(session, action, list(run_of)))
        done = [letter for letter in run_of if letter not in refused]
    else:
        value = (yield from backend.stow(run_of[min(run_of)], data)) if data and run_of else None
        found, done = list(run_of), []
        chunks = [found[start : start + LETTERS_PER_COMMAND] for start in range(0, len(found), LETTERS_PER_COMMAND)]
        bodies = [build("triage", letters=chunk, action=action, value=value) for chunk in chunks]
        for chunk, (refusal, answer) in zip(chunks, (yield from backend.ask_all(bodies, by, why)), strict=True):
            warn_if_pending(answer, "correction")
            done += answer.get("done", ())
            refused |= {int(letter): decode_cause(cause) for letter, cause in answer.get("causes", {}).items()}
            if refusal is not None:
                refused |= dict.fromkeys(chunk, refusal)
        if refused and not done:
            first = refused[min(refused)]
            others = f"\n{counted(len(refused) - 1, 'other')} refused too." if len(refused) > 1 else ""
            raise Refused(first, message=f"{first}{others}")
    reasons = {letter: str(cause) for letter, cause in refused.items()}
    causes = {letter: cause_view(cause) for letter, cause in refused.items()}
    return TriageReport(action, dry_run, done, reasons, sorted({run_of[letter] for letter in done}), causes)


def _objections(session: Session, action: str, ids: list[int]) -> dict[int, Cause]:
    """The refusals that the orchestrator would give from the letters alone, without looking at their runs."""
    limits = dict(session.rows("SELECT name, redrive_limit FROM ns.consumers"))
    return {
        letter.id: cause
        for first in range(0, len(ids), LETTERS_PER_COMMAND)
        for letter in read_letters(session, ids[first : first + LETTERS_PER_COMMAND]).values()
        if (cause := objection(letter, action, limits[letter.consumer]))
    }
