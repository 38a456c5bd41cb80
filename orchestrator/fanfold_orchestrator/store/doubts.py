"""The steps that may have run in what a restore lost. The ledger holds their effects in doubt when they run again."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from fanfold_foundation.postgres import Session
from fanfold_orchestrator.store.tables import as_json, selecting


class SentStep(NamedTuple):
    run_id: str
    root: str
    generation: int
    node: str
    visit: int
    item: int
    attempt: int
    key: str


_NOTICED_AT = "(SELECT max(noticed_at) FROM ns.restores)"
_DOUBT = f"""
    INSERT INTO ns.doubted_runs AS old (run_id, generation, since, whole)
    SELECT run_id, max(generation), {_NOTICED_AT}, {{whole}} FROM ({{runs}}) r (run_id, generation) GROUP BY run_id
    ON CONFLICT (run_id) DO UPDATE SET generation = greatest(old.generation, excluded.generation),
        since = excluded.since, whole = old.whole OR excluded.whole"""
_ADD = f"""
    WITH sent (run_id, root, generation, node, visit, key) AS ({{steps}}), steps AS (
        INSERT INTO ns.lost_steps (run_id, node, visit, item_key, family)
        SELECT run_id, node, visit, key, root FROM sent ON CONFLICT DO NOTHING
    ) {_DOUBT.format(whole="false", runs="SELECT run_id, generation FROM sent UNION SELECT root, 1 FROM sent")}"""
# A step that the backup shows as ended has all its effects in the ledger.
_SENT = f"""
    SELECT c0, c1, c2, c3, c4, c7 FROM ({selecting(["text", "text", "int4", "text", "int8", "int4", "int4", "text"])}) w
    WHERE NOT ns.is_deleted(c0) AND NOT EXISTS (
        SELECT FROM ns.items i JOIN ns.visits v ON v.id = i.visit AND v.run_id = c0
        WHERE i.visit = c4 AND i.index = c5 AND i.attempt >= c6 AND i.state NOT IN ('running', 'cancelled'))"""
_RUNNING = """
    SELECT r.id, coalesce(r.root, r.id), v.generation, v.node, v.id, i.key
    FROM ns.visits v JOIN ns.runs r ON r.id = v.run_id
    JOIN ns.generations g ON g.run_id = r.id AND g.number = v.generation AND NOT g.shadow,
    LATERAL (SELECT key FROM ns.all_items WHERE visit = v.id AND state = 'running') i
    WHERE v.calls > 0"""
_MAY_HAVE_MOVED = f"ended_at IS NULL OR id IN (SELECT run_id FROM ns.letters WHERE created_at > {_NOTICED_AT})"
_UNSTARTED = """
    SELECT run_id FROM ns.doubted_runs d WHERE EXISTS (SELECT FROM ns.lost_steps WHERE family = d.run_id)
    AND NOT EXISTS (SELECT FROM ns.runs WHERE id = d.run_id) AND NOT ns.is_deleted(d.run_id)"""
_NAME_SUBJECTS = """
    UPDATE ns.lost_steps s SET family = r.delivery ->> 'subject' FROM ns.runs r
    WHERE r.id = s.run_id AND s.family = s.run_id AND r.delivery ->> 'subject' IS NOT NULL"""
# A step of the lost history must never be taken for one of the new, nor a letter or an effect for another.
_SKIP_IDS = """
    SELECT setval('ns.ids', (SELECT last_value FROM ns.ids) + %(ids)s),
           setval(effects, nextval(effects) + %(ids)s)
    FROM pg_get_serial_sequence('ns.effects', 'id') effects"""
_IDS_A_SECOND = 100_000
"""More than any installation uses, so a second restore of the same backup skips those of the first recovery too."""


def doubt_sent(session: Session, steps: Sequence[SentStep]) -> None:
    session.execute(_ADD.format(steps=_SENT), [as_json(steps)])


def doubt_running(session: Session) -> None:
    session.execute(_ADD.format(steps=_RUNNING))


def doubt_whole(session: Session, run_ids: Collection[str] | None) -> None:
    """Without `run_ids`, every run that has not ended, or for which a command such as a rerun has been set aside."""
    runs = "SELECT id, generation FROM ns.runs WHERE " + ("id = ANY (%s::text[])" if run_ids else _MAY_HAVE_MOVED)
    session.execute(_DOUBT.format(whole="true", runs=runs), [list(run_ids)] if run_ids else None)
    if not run_ids:  # also those whose triggers are gone, since their senders may start them again
        session.execute(f"UPDATE ns.doubted_runs SET whole = true WHERE run_id IN ({_UNSTARTED})")


def lost_runs(session: Session) -> list[str]:
    """Those that had work sent after the backup, and that no trigger has started again."""
    return [run_id for (run_id,) in session.rows(f"{_UNSTARTED} ORDER BY 1")]


def name_subjects(session: Session) -> None:
    """Only its trigger says what a delivery's effects belong to."""
    session.execute(_NAME_SUBJECTS)


def skip_ids(session: Session, seconds_lost: float) -> int:
    """Needs the owner's rights. Returns the first id of the new history."""
    return int(session.value(_SKIP_IDS, {"ids": round(_IDS_A_SECOND * (10 + seconds_lost))}))
