"""Applies a person's verdict on an effect, and lets the items that waited for it go on."""

from fanfold_orchestrator.core.rules.controls import release_held
from fanfold_orchestrator.core.rules.runs import run_named
from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_schemas.causes.effects import UnknownEffect
from fanfold_schemas.commands import Command, ResolveEffect
from fanfold_schemas.effects import verdicts
from fanfold_schemas.errors import Refused


def resolve_effect(unit: UnitOfWork, command: Command, body: ResolveEffect) -> None:
    run, effect = run_named(unit, body.run_id), unit.prefetched.effect
    if effect is None or run.id not in (effect.seen.row.run_id, effect.seen.row.root):
        raise Refused(UnknownEffect(body.effect, run.id))
    unit.changes.effects.append(verdicts.resolve(effect.seen, effect.compensating, body, command.by, command.why))
    for generation in run.generations.values():
        release_held(unit, generation)
