"""Reads and writes the rows of the ledger that people resolve."""

from fanfold_foundation.postgres import Session
from fanfold_orchestrator.core.unit_of_work import LockedEffect, UnitOfWork
from fanfold_schemas.effects.columns import SNAPSHOT_COLUMNS, snapshot_of
from fanfold_schemas.effects.rows import EffectRow, GenerationRef

_WRITTEN = [name for name in EffectRow._fields if name not in ("id", "batch")]
_SAVE = f"UPDATE ns.effects SET {', '.join(f'{name} = %({name})s' for name in _WRITTEN)} WHERE id = %(id)s"


def lock(session: Session, effect: int) -> LockedEffect | None:
    for columns in session.rows(f"SELECT {SNAPSHOT_COLUMNS} FROM ns.effects e WHERE id = %s FOR UPDATE", [effect]):
        seen = snapshot_of(columns)
        found = session.rows("SELECT * FROM ns.compensating_generation(%s, %s)", [seen.row.run_id, seen.row.made_in])
        return LockedEffect(seen, GenerationRef(*found[0]) if found else None)
    return None


def save(session: Session, unit: UnitOfWork) -> None:
    while unit.changes.effects:
        session.execute(_SAVE, unit.changes.effects.pop(0).saved_at(unit.now)._asdict())
