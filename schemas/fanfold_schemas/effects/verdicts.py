"""A person's word on an effect that is in doubt or awaits a manual undo. Only the orchestrator applies it."""

from fanfold_schemas.causes.effects import EffectUnderWay, NothingToResolve, WrongVerdict
from fanfold_schemas.commands import ResolveEffect
from fanfold_schemas.effects import rules
from fanfold_schemas.effects.rows import EffectRow, EffectSnapshot, GenerationRef
from fanfold_schemas.effects.states import IN_FORCE, UNCERTAIN
from fanfold_schemas.errors import Refused


def resolve(
    seen: EffectSnapshot, compensating: GenerationRef | None, body: ResolveEffect, by: str, why: str
) -> EffectRow:
    """The row with the verdict recorded. Raises `Refused`.

    `compensating` is the generation, at or above the one that made the effect, that is undoing its effects.
    """
    row, verdict = seen.row, body.verdict
    result = None if body.result is None else body.result.encode()
    if seen.held_for is not None:
        raise Refused(EffectUnderWay(row.id, row.worker or ""))
    if row.state in UNCERTAIN:
        if verdict not in ("made", "not_made"):
            raise Refused(WrongVerdict(row.id, in_doubt=True))
        action = row.uncertain_action
        row = rules.succeeded(row, action, result) if verdict == "made" else rules.failed(row, action)
        if compensating and rules.may_be_owed(row, action):
            row = rules.owed_to(row, compensating)
    elif row.state in ("manual", "undoing"):
        if verdict not in ("undone", "kept"):
            raise Refused(WrongVerdict(row.id, in_doubt=False))
        row = rules.succeeded(row, "undo", None) if verdict == "undone" else rules.keep(row)
    elif row.state in IN_FORCE and verdict == "made" and result not in (None, row.result):
        row = row._replace(result=result)
    else:
        raise Refused(NothingToResolve(row.id, row.root or row.run_id, row.state))
    return row._replace(resolved_by=by, why=why)
