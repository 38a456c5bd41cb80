"""Gathers a queue's calls into a batch and submits it. Each step is on record before it is taken."""

import io
import re
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

import httpx2

from fanfold_consumers.models.budget_keeper import locked_accounts
from fanfold_consumers.models.deferral.funding import Funding, estimator_of, forecast, fund
from fanfold_consumers.models.deferral.provider import LINE_OVERHEAD, Declined, Garbled, Provider, RemoteBatch
from fanfold_consumers.models.deferral.queue import Batch, Queue, settle
from fanfold_consumers.models.deferral.tables import GOES
from fanfold_consumers.models.network.upstream import NEVER_SENT
from fanfold_consumers.models.prices import BATCH_TERMS
from fanfold_consumers.models.statements import LIMITS
from fanfold_consumers.models.summary import RequestSummary
from fanfold_consumers.ports.budgets import Forecast
from fanfold_consumers.ports.quotas import RequestSize
from fanfold_foundation.postgres import Session
from fanfold_schemas.causes.deferrals import BatchRefused
from fanfold_schemas.causes.models import OutOfCredit
from fanfold_schemas.ids import new_id
from fanfold_schemas.limits import bounded

LULL_SECONDS = 0.5
"""Once nothing else of the run is under way, a batch goes when no call has come for this long."""
_BUSY_LULL_SECONDS = 5 * 60
_LONGEST_GATHERING = 60 * 60
_UNTIL_A_BATCH_ENDS = 10 * 60
_CALLS_AT_A_TIME = 5000
_PAGE_BYTES = 16_000_000
QUEUE_IS_FULL = re.compile(r"token_limit_exceeded|request_limit_exceeded|enqueued|processing queue", re.IGNORECASE)

_PENDING = "ns.deferred_calls c WHERE queue = %(queue)s AND batch IS NULL"
_BACKLOG = f"""
    SELECT coalesce(sum(inputs), 0), coalesce(sum(octet_length(request) + {LINE_OVERHEAD}), 0), min(parked_at)
    FROM (SELECT * FROM {_PENDING} ORDER BY parked_at LIMIT %(most)s) c"""
_OVERDUE = f"SELECT id FROM {_PENDING} AND parked_at <= %(before)s LIMIT {_CALLS_AT_A_TIME}"
_IS_BUSY = """
    SELECT EXISTS (SELECT FROM ns.visits
                   WHERE run_id = %(root)s AND state = 'open' AND (running > 0 OR queue IS NOT NULL))
        OR EXISTS (SELECT FROM ns.deferred_waits WHERE root = %(root)s AND is_due)"""
_CANDIDATES = f"""
    SELECT * FROM (
        SELECT id, parked_at, inputs, octet_length(request), input_tokens, max_output_tokens, is_open_ended,
               {GOES} AS goes
        FROM {_PENDING} ORDER BY parked_at OFFSET 0
    ) c WHERE goes IS NOT false LIMIT %(most)s"""
_DROP = f"""
    WITH dropped AS (DELETE FROM ns.deferred_calls c WHERE id = ANY (%s::text[]) AND {GOES} IS NULL RETURNING id),
    guests AS (
        UPDATE ns.deferred_waits SET outcome = 'overdue', is_due = true
        WHERE call = ANY (ARRAY(SELECT id FROM dropped)) AND outcome IS NULL AND is_guest
    )
    DELETE FROM ns.deferred_waits
    WHERE call = ANY (ARRAY(SELECT id FROM dropped)) AND outcome IS NULL AND NOT is_guest"""
_OPEN_BATCH = """
    WITH opened AS (
        INSERT INTO ns.model_batches (id, queue, root, state, requests, parked_at, created_at)
        VALUES (%(id)s, %(queue)s, %(root)s, 'preparing', %(requests)s, %(parked_at)s, %(created_at)s)
    )
    UPDATE ns.deferred_calls SET batch = %(id)s WHERE id = ANY (%(calls)s::text[])"""
_RESERVE = """
    INSERT INTO ns.model_reservations
    VALUES (%(root)s, %(holder)s, 'infinity', %(calls)s, %(dollars)s, %(tokens)s, 0, 0)"""
_REQUESTS = "SELECT id, request FROM ns.deferred_calls WHERE id = ANY (%s::text[]) ORDER BY id"


class _Candidate(NamedTuple):
    id: str
    parked_at: float
    inputs: int
    bytes: int
    input_tokens: int
    max_output_tokens: int | None
    is_open_ended: bool
    goes: bool | None


def custom_id(batch: Batch, call: str) -> str:
    """It names the batch too, because that is the only mark which Anthropic's batches can carry."""
    return f"{batch.id}-{call}"


class Submitter:
    def __init__(self, queue: Queue, provider: Provider) -> None:
        self._queue, self._provider = queue, provider
        self._most = min(queue.most_requests or provider.most_requests, provider.most_requests)
        self._names = {"queue": queue.id, "root": queue.root, "most": self._most}

    def give_up_overdue(self) -> None:
        queue = self._queue
        while calls := queue.lease.read(_OVERDUE, self._names | {"before": queue.now - queue.patience}):
            queue.lease.write(lambda session: settle(session, [call for (call,) in calls], "overdue"))

    def submit_if_due(self) -> float | None:
        """Returns the seconds after which to look again, or None if no call is waiting for a batch."""
        queue = self._queue
        [(inputs, size, oldest)] = queue.lease.read(_BACKLOG, self._names)
        if oldest is None:
            return None
        soon: float = LULL_SECONDS + inputs / 20_000
        if queue.run_is_live:
            if queue.is_halted or not queue.run_goes_on:
                return 4 * soon
            # Whether the provider has room for one batch shows only once it has validated the last.
            if queue.now < queue.retry_at or any(batch.state == "validating" for batch in queue.batches):
                return max(soon, queue.retry_at - queue.now)
            if not (inputs >= self._most or size >= self._provider.most_bytes or self._is_gathered(oldest)):
                return soon
        chosen, dropped = self._choose()
        if chosen and (batch := self._open(chosen)):
            self._submit(batch, chosen[: batch.requests])
            return 0
        return 0 if dropped else 4 * soon

    def _is_gathered(self, oldest: float) -> bool:
        queue = self._queue
        lull = queue.now - queue.parked_at
        if lull > _BUSY_LULL_SECONDS or queue.now - oldest > min(_LONGEST_GATHERING, queue.patience / 4):
            return True
        return lull > LULL_SECONDS and not queue.lease.read(_IS_BUSY, self._names)[0][0]

    def _choose(self) -> tuple[list[_Candidate], bool]:
        """The calls for the next batch, and whether any were dropped because no step defers them any more."""
        lease = self._queue.lease
        candidates = [_Candidate(*row) for row in lease.read(_CANDIDATES, self._names)]
        if unwanted := [each.id for each in candidates if each.goes is None]:
            for start in range(0, len(unwanted), _CALLS_AT_A_TIME):
                lease.execute(_DROP, [unwanted[start : start + _CALLS_AT_A_TIME]])
            return [], True
        inputs = size = 0
        for place, each in enumerate(candidates):
            inputs, size = inputs + each.inputs, size + each.bytes + LINE_OVERHEAD
            if place and (inputs > self._provider.most_requests or size > self._provider.most_bytes):
                return candidates[:place], False
        return candidates, False

    def _forecasts(self, chosen: list[_Candidate]) -> list[Forecast]:
        access, estimator = self._provider.access, estimator_of(self._queue.id)
        kind = RequestSummary("", b"", self._queue.model, access.target.address, terms=BATCH_TERMS)
        return [
            forecast(estimator, kind, access.prices, RequestSize(*each[4:6]), each.is_open_ended) for each in chosen
        ]

    def _open(self, chosen: list[_Candidate]) -> Batch | None:
        """Record the intent, with its share of the budget."""
        queue = self._queue
        forecasts = self._forecasts(chosen) if queue.lease.read(LIMITS, [[queue.root]]) else None
        batch = Batch(new_id(), "preparing", len(chosen), chosen[0].parked_at, queue.now)

        def write(session: Session) -> bool:
            if requests := session.value("SELECT requests FROM ns.model_batches WHERE id = %s", [batch.id]):
                batch.requests = requests  # an outage hid that this was done
                return True
            funding = Funding(len(chosen))
            if forecasts:
                [account] = locked_accounts(session, [queue.root], batch.reservation)
                funding = fund(account, forecasts, bool(queue.batches))
            if funding.refusal:
                queue.halt_in(session, funding.refusal)
            if not funding.calls:
                return False
            batch.requests = funding.calls
            calls = [each.id for each in chosen[: funding.calls]]
            session.execute(_OPEN_BATCH, {**self._names, **vars(batch), "calls": calls})
            if forecasts:
                share = {"root": queue.root, "holder": batch.reservation, "calls": funding.calls}
                session.execute(_RESERVE, share | funding.ceiling._asdict())
            return True

        if not queue.lease.write(write):
            return None
        queue.batches.append(batch)
        return batch

    def _requests(self, batch: Batch, calls: list[_Candidate]) -> Iterator[tuple[str, bytes]]:
        """In the order of their ids, by which a line's number is later traced to its call."""
        page: list[str] = []
        size = 0
        for place, each in enumerate(sorted(calls), 1):
            page.append(each.id)
            size += each.bytes
            if place == len(calls) or len(page) == _CALLS_AT_A_TIME or size > _PAGE_BYTES:
                yield from ((custom_id(batch, call), body) for call, body in self._queue.lease.read(_REQUESTS, [page]))
                page, size = [], 0

    def _submit(self, batch: Batch, calls: list[_Candidate]) -> None:
        queue, provider = self._queue, self._provider
        is_small = sum(each.bytes for each in calls) < _PAGE_BYTES
        file: IO[bytes]
        try:
            with io.BytesIO() if is_small else tempfile.TemporaryFile() as file:
                provider.write(file, self._requests(batch, calls))
                input_file = provider.upload(batch.id, file)
                queue.change_batch(batch, state="submitting", sent_at=queue.now, input_file=input_file)
                remote = provider.create(batch.id, file, input_file)
        except (Declined, Garbled, httpx2.RequestError, OSError) as error:
            status = error.refusal.status if isinstance(error, Declined) else None
            was_refused = isinstance(error, NEVER_SENT) or (status is not None and status < 500 and status != 408)
            if batch.state == "submitting" and not was_refused:
                queue.change_batch(batch, doubted_at=queue.now, note=provider.describe(error))
                queue.back_off(f"The reply to a submission was lost. {provider.describe(error)}")
                return
            discard(queue, provider, batch, None)
            self._refused(batch, error)
        else:
            accept(queue, batch, remote)

    def _refused(self, batch: Batch, error: Exception) -> None:
        queue, provider = self._queue, self._provider
        host, message = provider.access.host, provider.describe(error)
        refusal = error.refusal if isinstance(error, Declined) else None
        if refusal and refusal.kind == "unauthorized":
            raise error
        if refusal and (QUEUE_IS_FULL.search(refusal.message) or (refusal.status == 413 and batch.requests > 1)):
            make_room(queue, batch, message)
        elif refusal and refusal.kind == "out_of_credit":
            queue.halt(OutOfCredit(queue.root, host, bounded(refusal.message)))
        elif isinstance(error, Garbled) or (refusal and refusal.status < 500 and refusal.status not in (408, 409, 429)):
            hint = " It may have no batch endpoint." if not refusal or refusal.status in (404, 405) else ""
            queue.halt(BatchRefused(queue.root, host, bounded(f"It did not take a batch. {message}{hint}", 700)))
        else:
            queue.back_off(message, refusal and refusal.retry_after)


def accept(queue: Queue, batch: Batch, remote: RemoteBatch) -> None:
    """The provider has the batch. One that has already ended is read by the next poll."""
    state = "validating" if remote.has_ended else remote.state
    queue.change_batch(batch, state=state, provider_id=remote.id, note=None, polled_at=0)
    if state == "running":
        note_room(queue)


def note_room(queue: Queue) -> None:
    """The provider has taken a batch on, so a batch may be as large as all that it now has."""
    most = queue.most_requests and max(queue.most_requests, sum(batch.requests for batch in queue.batches))
    queue.change(most_requests=most, refusals=0, retry_at=0, note=None)


def make_room(queue: Queue, refused: Batch, message: str) -> None:
    """The provider holds as much as it will. If none of that is this queue's, the batch itself may be too large."""
    if queue.batches:
        queue.back_off(f"It has no room for another batch until one has ended. {message}", _UNTIL_A_BATCH_ENDS)
    else:
        queue.change(most_requests=max(1, refused.requests // 2))
        queue.back_off(f"It has no room for a batch of {refused.requests:,}. {message}")


def discard(queue: Queue, provider: Provider, batch: Batch, state: str | None, note: str | None = None) -> None:
    """None of the batch's calls has run, so they all go back to the queue."""
    queue.lease.write(lambda session: queue.close_in(session, batch, state, note))
    provider.delete_quietly(batch.input_file)
