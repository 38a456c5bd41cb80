"""Quotas shared by all workers. Each process queues its own calls, and reserves only for those about to go."""

import logging
import random
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from fanfold_consumers.models.prices import Usage
from fanfold_foundation.postgres import Database, Session
from fanfold_schemas.errors import FanfoldError

log = logging.getLogger("fanfold.models")

_BURST_SECONDS = 1.0
# A minute's quota is spread over a little more, so that no 60 seconds exceed it, burst and jitter included.
_MINUTE = 62.0
_GROUP_SECONDS = 0.1
_HORIZON_SECONDS = 0.25
_IDLE_SECONDS = 5.0
_NOTICEABLE_SECONDS = 1.0
_USUAL_OUTPUT_TOKENS = 1000

# Settles, and then reserves if the quota is nearly out of debt. Repeated after an outage, it is off by one group.
_RESERVE = """
    WITH clock AS (SELECT ns.now() AS now),
    owed AS (
        SELECT now, greatest(requests_until + %(settled_requests)s, now - %(burst)s) AS requests,
               greatest(tokens_until + %(settled_tokens)s, now - %(burst)s) AS tokens
        FROM ns.model_quotas q, clock WHERE name = %(name)s FOR UPDATE OF q
    ),
    turn AS (SELECT *, greatest(requests, tokens) - now AS wait FROM owed)
    UPDATE ns.model_quotas
    SET requests_until = requests + CASE WHEN wait <= %(horizon)s THEN %(requests)s ELSE 0 END,
        tokens_until = tokens + CASE WHEN wait <= %(horizon)s THEN %(tokens)s ELSE 0 END,
        waiting = waiting || (SELECT coalesce(jsonb_object_agg(one, now), '{}') FROM unnest(%(waiting)s::text[]) one)
    FROM turn WHERE name = %(name)s RETURNING wait"""


@dataclass(frozen=True)
class Quota:
    """Limits that every call under this name shares, in all workers and workflows. Tokens are input plus output."""

    name: str
    requests_per_minute: float | None = field(default=None, kw_only=True)
    tokens_per_minute: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isprintable() and 0 < len(self.name) <= 200):
            raise FanfoldError(f"{self.name!r} cannot name a quota. Use 1 to 200 printable characters.")
        given = [limit for limit in (self.requests_per_minute, self.tokens_per_minute) if limit is not None]
        if not given or not all(isinstance(limit, int | float) and limit > 0 for limit in given):
            raise FanfoldError(f"Give the quota {self.name!r} requests_per_minute or tokens_per_minute, above 0.")


@dataclass(frozen=True)
class Size:
    """What can be told of a request before it is sent."""

    input_tokens: int
    max_output_tokens: int | None

    def guess(self) -> Usage:
        output = _USUAL_OUTPUT_TOKENS if self.max_output_tokens is None else self.max_output_tokens
        return Usage(self.input_tokens, output)


class Estimator:
    """Learns from recent calls of one kind how far their sizes are from what they use."""

    def __init__(self) -> None:
        self._weight = self._guessed_input = self._input = self._output = 0.0

    def learn(self, size: Size, usage: Usage) -> None:
        self._guessed_input = self._guessed_input * 0.98 + max(size.input_tokens, 1)
        self._input = self._input * 0.98 + usage.input_tokens
        self._output = self._output * 0.98 + usage.output_tokens
        self._weight = self._weight * 0.98 + 1

    def tokens(self, size: Size) -> float:
        if not self._weight:
            return size.guess().tokens
        output = self._output / self._weight
        if size.max_output_tokens is not None:
            output = min(output, size.max_output_tokens)
        return size.input_tokens * self._input / self._guessed_input + output


@dataclass(eq=False)
class Ticket:
    consumer: str
    size: Size
    estimator: Estimator
    granted: Future[None] = field(default_factory=Future)
    tokens: float = 0.0
    """What is reserved for it."""
    queued_at: float = field(default_factory=time.monotonic)


class Pacer:
    """Grants one process's tickets in order, from a thread that lives only while there is something to do."""

    def __init__(self, database: Database, quota: Quota) -> None:
        self._database = database
        self._quota = quota
        self._request_seconds = _MINUTE / quota.requests_per_minute if quota.requests_per_minute else 0.0
        self._token_seconds = _MINUTE / quota.tokens_per_minute if quota.tokens_per_minute else 0.0
        self._estimators: dict[object, Estimator] = {}
        self._queue: deque[Ticket] = deque()
        self._changed = threading.Condition()
        self._unsettled = (0.0, 0.0)
        self._serving = False
        self._quiet_until = 0.0

    def enqueue(self, consumer: str, kind: object, size: Size) -> Ticket:
        with self._changed:
            ticket = Ticket(consumer, size, self._estimators.setdefault(kind, Estimator()))
            self._queue.append(ticket)
            self._wake()
        return ticket

    def settle(self, ticket: Ticket, usage: Usage) -> None:
        """Charge what the call used in place of what was reserved."""
        with self._changed:
            if usage.tokens:
                ticket.estimator.learn(ticket.size, usage)
            self._adjust(0, usage.tokens - ticket.tokens)

    def withdraw(self, ticket: Ticket) -> None:
        """The call will not be sent."""
        if not ticket.granted.cancel():
            self._adjust(-1, -ticket.tokens)

    def _adjust(self, requests: float, tokens: float) -> None:
        with self._changed:
            self._unsettled = (
                self._unsettled[0] + requests * self._request_seconds,
                self._unsettled[1] + tokens * self._token_seconds,
            )
            self._wake()

    def _wake(self) -> None:
        if not self._serving:
            threading.Thread(target=self._serve, name="fanfold-quota", daemon=True).start()
            self._serving = True
        self._changed.notify()

    def _serve(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._queue or any(self._unsettled), _IDLE_SECONDS):
                    self._serving = False
                    return
                self._changed.wait_for(lambda: self._queue, _GROUP_SECONDS)  # settlements alone are in no hurry
                group = self._next_group()
                settled, self._unsettled = self._unsettled, (0.0, 0.0)
            try:
                self._take_turn(group, settled)
            except Exception as error:
                for ticket in group:
                    if ticket.granted.set_running_or_notify_cancel():
                        ticket.granted.set_exception(error)

    def _next_group(self) -> list[Ticket]:
        group: list[Ticket] = []
        seconds = 0.0
        while self._queue and seconds < _GROUP_SECONDS:
            ticket = self._queue.popleft()
            if not ticket.granted.cancelled():
                ticket.tokens = min(ticket.estimator.tokens(ticket.size), self._quota.tokens_per_minute or 0)
                seconds += max(self._request_seconds, ticket.tokens * self._token_seconds)
                group.append(ticket)
        return group

    def _take_turn(self, group: list[Ticket], settled: tuple[float, float]) -> None:
        params = {
            "name": self._quota.name,
            "requests": len(group) * self._request_seconds,
            "tokens": sum(ticket.tokens for ticket in group) * self._token_seconds,
            "settled_requests": settled[0],
            "settled_tokens": settled[1],
            "burst": _BURST_SECONDS,
            "horizon": _HORIZON_SECONDS,
            "waiting": self._kept_waiting(group),
        }
        wait = self._database.patiently(lambda session: _reserve(session, params), lambda: self._database.closed)
        if not group:
            return
        self._explain_long_wait(group[0])
        if wait > _HORIZON_SECONDS:
            with self._changed:
                self._queue.extendleft(reversed(group))
            # At random, so that no process always comes first. Briefly, since a settlement may shorten the wait.
            time.sleep(random.uniform(0.02, _HORIZON_SECONDS))
            return
        time.sleep(max(wait, 0))
        for ticket in group:
            if ticket.granted.set_running_or_notify_cancel():
                ticket.granted.set_result(None)
            else:
                self._adjust(-1, -ticket.tokens)

    def _kept_waiting(self, group: list[Ticket]) -> list[str]:
        """The consumers whose runs should name this quota as their reason for being slow."""
        since = time.monotonic() - _NOTICEABLE_SECONDS
        with self._changed:
            return list({ticket.consumer for ticket in (*group, *self._queue) if ticket.queued_at < since})

    def _explain_long_wait(self, first: Ticket) -> None:
        now = time.monotonic()
        if now - first.queued_at > 60 and now > self._quiet_until:
            self._quiet_until = now + 60
            log.info("Model calls have waited %d s for the quota %r.", now - first.queued_at, self._quota.name)


def _reserve(session: Session, params: dict[str, object]) -> float:
    while (wait := session.value(_RESERVE, params)) is None:
        session.execute("INSERT INTO ns.model_quotas VALUES (%(name)s, 0, 0) ON CONFLICT DO NOTHING", params)
    return float(wait)
