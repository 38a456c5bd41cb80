"""The table of schedules. One statement settles an instant and puts its trigger in the outbox, so it fires once."""

from typing import Any

from fanfold_foundation.postgres import Session
from fanfold_orchestrator.store import outbox
from fanfold_topics.records import Record

# A trigger that has no answer yet holds its schedule as a live run does, but not for ever, in case it was lost.
_DUE = """
    SELECT s.*, s.xmin::text AS version, ns.now() AS now FROM ns.schedules s
    WHERE coalesce(due_at, 0) <= ns.now() AND (overlap OR last_run IS NULL OR coalesce(
        (SELECT ended_at IS NOT NULL FROM ns.runs WHERE id = last_run),
        fired_at < ns.now() - 3600 OR ns.is_deleted(last_run)
            OR (SELECT true FROM ns.commands WHERE id = 'schedule:' || last_run)))
    ORDER BY due_at NULLS FIRST LIMIT 100"""

_SETTLE = """
    WITH settled AS (
        UPDATE ns.schedules SET settled_until = %(until)s, due_at = %(next)s, last_run = coalesce(%(run)s, last_run),
            fired_at = CASE WHEN %(run)s::text IS NULL THEN fired_at ELSE ns.now() END
        WHERE workflow = %(workflow)s AND name = %(name)s AND xmin::text = %(version)s RETURNING 1
    )
    INSERT INTO ns.outbox (id, created_at, records)
    SELECT nextval('ns.ids'), ns.now(), %(records)b FROM settled WHERE %(run)s::text IS NOT NULL RETURNING id"""


def due_schedules(session: Session) -> list[dict[str, Any]]:
    """Their columns, with the row's `version` and the time `now`."""
    return session.dicts(_DUE)


def settle_schedule(
    session: Session, schedule: dict[str, Any], until: float, following: float, triggers: list[Record]
) -> int | None:
    """Returns the outbox row of its trigger. None if there is none, or another orchestrator was first."""
    change = {"until": until, "next": following, "run": triggers[0].key if triggers else None}
    row: int | None = session.value(_SETTLE, schedule | change | {"records": outbox.encode(triggers)})
    return row
