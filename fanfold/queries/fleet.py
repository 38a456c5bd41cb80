"""What is deployed and who answers for it: workflows, workers, owners, and how much awaits them."""

from dataclasses import dataclass

from fanfold_foundation.postgres import Session

COUNTED_UP_TO = 1000


@dataclass(frozen=True)
class WorkerView:
    id: str
    host: str
    pid: int
    started_at: float
    slots: dict[str, int]
    """Calls at a time, by consumer."""


@dataclass(frozen=True)
class Duty:
    owner: str
    respond_within: float


@dataclass(frozen=True)
class Attention:
    """Each count stops at `COUNTED_UP_TO`."""

    letters: int
    effects: int
    waits: int


def workflows(session: Session) -> list[str]:
    return [name for (name,) in session.rows("SELECT name FROM ns.workflows ORDER BY name")]


def workers(session: Session) -> list[WorkerView]:
    sql = """SELECT id, host, pid, started_at, serving FROM ns.workers
             WHERE NOT stopped AND expires_at > ns.now() ORDER BY started_at"""
    return [
        WorkerView(id, host, pid, started_at, {name: served["slots"] for name, served in serving.items()})
        for id, host, pid, started_at, serving in session.rows(sql)
    ]


def duties(session: Session) -> dict[str, Duty]:
    """By consumer."""
    rows = session.rows("SELECT name, owner, respond_within FROM ns.consumers ORDER BY name")
    return {name: Duty(owner, respond_within) for name, owner, respond_within in rows}


def attention(session: Session) -> Attention:
    sources = "letters WHERE closed_at IS NULL", "effects_to_triage", "visits WHERE kind = 'wait' AND state = 'open'"
    counts = (f"(SELECT count(*) FROM (SELECT FROM ns.{source} LIMIT {COUNTED_UP_TO}) few)" for source in sources)
    return Attention(*session.rows(f"SELECT {', '.join(counts)}")[0])
