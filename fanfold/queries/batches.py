"""The batches in which a run's deferred model calls have gone to their providers."""

from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from fanfold.queries.visits import VisitView
from fanfold_foundation.postgres import Session
from fanfold_schemas.causes.deferrals import AwaitsBatches, BatchesDelayed, BatchesLeft, BatchesUntended
from fanfold_schemas.errors import Cause

_SHOWN = 100
_UNTENDED_SECONDS = 10


@dataclass(frozen=True)
class BatchView:
    """A batch of deferred model calls at a provider."""

    id: str
    """Fanfold's id for it."""
    provider_id: str | None
    """The provider's id for it, once that is known."""
    url: str
    """The endpoint that its requests were made to."""
    model: str
    """The model that they name."""
    state: str
    """preparing, submitting, validating, running, cancelling, in_doubt, completed, expired, cancelled or failed."""
    requests: int
    """How many requests it holds."""
    answered: int
    """How many of them the provider has answered."""
    note: str | None
    """Its last trouble, unless that has passed."""
    created_at: float
    """When it was made, in seconds since the epoch."""
    ended_at: float | None
    """When its results were recorded, if they have been."""


def batches_of(session: Session, root: str) -> list[BatchView]:
    """Those that are under way and then the latest, in the order in which they were made."""
    sql = f"""SELECT b.id, provider_id, url, model, state, requests, answered, b.note, created_at, ended_at
              FROM ns.model_batches b JOIN ns.batch_queues q ON q.id = b.queue WHERE b.root = %s
              ORDER BY ended_at DESC NULLS FIRST LIMIT {_SHOWN}"""
    return sorted((BatchView(*row) for row in session.rows(sql, [root])), key=lambda batch: batch.created_at)


def batch_causes(session: Session, root: str, visits: list[VisitView], batches: list[BatchView]) -> Iterator[Cause]:
    """What deferred items wait for. A run that has ended may still have batches to cancel."""
    under_way, deferring = [each for each in batches if each.ended_at is None], [one for one in visits if one.deferred]
    if not (under_way or deferring):
        return
    now = session.value("SELECT ns.now()")
    for visit in deferring:
        yield AwaitsBatches(
            visit.node, visit.deferred, len(under_way), now - under_way[0].created_at if under_way else 0
        )
    notes = [(each.url, each.note) for each in under_way if each.state != "in_doubt"]
    sql = "SELECT url, note, due_at FROM ns.batch_queues WHERE root = %s AND due_at IS NOT NULL LIMIT 20"
    queues = session.rows(sql, [root])
    notes += [(url, note) for url, note, _ in queues]
    yield from list(dict.fromkeys(BatchesDelayed(_host(url), note) for url, note in notes if note))[:3]
    untended = [url for url, _, due in queues if due < now - _UNTENDED_SECONDS]
    ending = untended and session.value("SELECT status FROM ns.runs WHERE id = %s AND ended_at IS NOT NULL", [root])
    yield from dict.fromkeys(
        BatchesLeft(url, ending == "cancelled") if ending else BatchesUntended(_host(url)) for url in untended
    )


def _host(url: str) -> str:
    return urlsplit(url).hostname or url
