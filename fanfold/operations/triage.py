"""Dealing with dead letters, one or many at a time, and with effects that await a person."""

from collections.abc import Iterable
from dataclasses import dataclass
from types import EllipsisType
from typing import Literal, Unpack

from fanfold.operations.backend import Backend, encode
from fanfold.operations.control import act
from fanfold.operations.steps import Steps
from fanfold.queries.common import command
from fanfold.queries.letters import LetterFilters, triage_facts
from fanfold_schemas.commands import build
from fanfold_schemas.errors import NotFound, Refused
from fanfold_schemas.limits import LETTERS_PER_COMMAND

Letters = int | Iterable[int] | None


@dataclass(frozen=True)
class TriageReport:
    action: str
    dry_run: bool
    done: list[int]
    """In a dry run, the letters that would be sent."""
    refused: dict[int, str]
    runs: list[str]
    """The top-level runs of the letters that were done."""


def redrive(
    backend: Backend,
    ids: Letters = None,
    *,
    all: bool = False,
    dry_run: bool = False,
    by: str | None = None,
    why: str = "",
    **filters: Unpack[LetterFilters],
) -> Steps[TriageReport]:
    """Give exhausted items new attempts. Raises `Refused` if letters matched and every one was refused."""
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
) -> Steps[TriageReport]:
    """Close letters by trying again after a fix, by giving a corrected input, or by giving the output."""
    ways = {"retry": None if retry else ..., "input": input, "output": output}
    chosen = [(action, value) for action, value in ways.items() if not isinstance(value, EllipsisType)]
    if len(chosen) != 1:
        raise Refused("Resolve a letter in exactly one way: retry, input or output.")
    action, value = chosen[0]
    data = None if retry else encode(value, action)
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
) -> Steps[TriageReport]:
    """Accept the loss of letters, and let their runs go on."""
    return (yield from _triage(backend, "discard", None, ids, filters, all, dry_run, by, why))


def resolve_effect(
    backend: Backend,
    id: int,
    verdict: Literal["made", "not_made", "undone", "kept"],
    result: object = None,
    *,
    by: str | None = None,
    why: str = "",
) -> Steps[str]:
    """Say whether an effect in doubt was made, or a manual undo done. Returns the id of its run."""
    sql = "SELECT run_id FROM ns.effects WHERE id = %s"
    run_id: str | None = yield from backend.read(lambda session: session.value(sql, [id]))
    if run_id is None:
        raise NotFound(f"There is no effect {id}. See: {command('effects', 'list')}")
    value = None if result is None else (yield from backend.stow(run_id, encode(result, "result")))
    yield from act(backend, "resolve_effect", by, why, run_id=run_id, effect=id, verdict=verdict, result=value)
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
) -> Steps[TriageReport]:
    named = None if ids is None else [ids] if isinstance(ids, int) else list(ids)
    if named is None and not everything and not any(filters.values()):
        raise Refused("Say which dead letters: give their ids or a filter, or ask for all of them (--all).")
    facts = [] if named == [] else (yield from backend.read(lambda session: triage_facts(session, named, filters)))
    run_of = {letter: run_id for letter, _, run_id, _, _ in facts}
    absent = "There is no such dead letter" + (" among those that the filters match." if any(filters.values()) else ".")
    refused = {letter: absent for letter in named or () if letter not in run_of}
    # A large value is stored with the run that uses it, so such letters are sent run by run.
    groups: dict[str, list[int]] = {}
    for letter, letter_class, run_id, is_open, redrives_left in facts:
        if objection := _objection(action, letter, letter_class, is_open, redrives_left):
            refused[letter] = objection
        else:
            groups.setdefault(run_id if data else "", []).append(letter)
    done = [letter for group in groups.values() for letter in group]
    if not dry_run:
        bodies, done = [], []
        for run_id, group in groups.items():
            value = (yield from backend.stow(run_id, data)) if data else None
            for first in range(0, len(group), LETTERS_PER_COMMAND):
                chunk = group[first : first + LETTERS_PER_COMMAND]
                bodies.append((chunk, build("triage", letters=chunk, action=action, value=value)))
        answers = yield from backend.ask_all([body for _, body in bodies], by, why)
        for (chunk, _), (refusal, answer) in zip(bodies, answers, strict=True):
            done += answer.get("done", ())
            refused |= {int(letter): reason for letter, reason in answer.get("refused", {}).items()}
            if refusal is not None:
                refused = dict.fromkeys(chunk, refusal) | refused
        if refused and not done:
            letter, reason = min(refused.items())
            others = f" The other {len(refused) - 1:,} were refused too." if len(refused) > 1 else ""
            raise Refused(f"Dead letter {letter}: {reason}{others}")
    return TriageReport(action, dry_run, done, refused, sorted({run_of[letter] for letter in done}))


def _objection(action: str, letter: int, letter_class: str, is_open: bool, redrives_left: int | None) -> str | None:
    """What is known here of a refusal, so that a dry run shows it too."""
    if not is_open:
        return "It is already closed."
    if action != "redrive":
        return None
    drop = f"`{command('dlq', 'discard', letter)}`"
    fix = f"`{command('dlq', 'resolve', letter)}` with --retry (after a fix), --input or --output"
    if letter_class == "poison":
        return f"It is poison: it cannot be decoded, so a redrive cannot help. Fix its sender, then use {drop}."
    if letter_class == "invalid":
        return f"It is invalid, and a redrive would fail the same way. Use {fix}, or {drop}."
    if redrives_left is not None and redrives_left <= 0:
        return f"It has reached its consumer's redrive limit. Use {fix}, or {drop}."
    return None
