"""Who has acted on a run."""

from dataclasses import dataclass

from fanfold_foundation.postgres import Session


@dataclass(frozen=True)
class ActionView:
    kind: str
    by: str
    why: str
    refusal: str | None
    at: float


def actions(session: Session, run_id: str, limit: int = 20) -> list[ActionView]:
    """What people and other systems asked of a run and its dead letters, the latest first."""
    sql = f"""(SELECT kind, sender, why, refusal, at FROM ns.commands
               WHERE run_id = %s AND kind NOT LIKE '%%child%%' AND kind <> 'triage' ORDER BY at DESC LIMIT {limit:d})
              UNION ALL
              (SELECT DISTINCT action, closed_by, coalesce(why, ''), NULL, closed_at FROM ns.letters
               WHERE run_id = %s AND action IN ('redrive', 'retry', 'input', 'output', 'discard'))
              ORDER BY 5 DESC LIMIT {limit:d}"""
    return [ActionView(*row) for row in session.rows(sql, [run_id, run_id])]
