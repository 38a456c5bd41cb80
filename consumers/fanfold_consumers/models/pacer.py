"""Paces calls to a quota that all workers share. Each process queues its own, and reserves only for the next few."""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from fanfold_consumers.models.estimator import Estimator
from fanfold_consumers.ports.quotas import Quota, RequestSize
from fanfold_foundation.postgres import Database, Session

log = logging.getLogger("fanfold.models")

_BURST_SECONDS = 1.0
# A minute's quota is spread over a little more, so that no 60 seconds exceed it, burst and jitter included.
_MINUTE = 62.0
_GROUP_SECONDS = 0.1
_HORIZON_SECONDS = 0.25
_IDLE_SECONDS = 5.0
_NOTICEABLE_SECONDS = 1.0

# Corrects earlier reservations by what their calls really used. Then it reserves for a group, unless the wait for that
# would pass the horizon. If it is repeated after an outage, the quota is off by one group.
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


@dataclass(eq=False)
class Ticket:
    """A `Reservation`."""

    adjust: Callable[[float, float], None]
    """Charges the quota more requests and tokens, or fewer."""
    consumer: str
    size: RequestSize
    estimator: Estimator
    granted: Future[None] = field(default_factory=Future)
    tokens: float = 0.0
    """What is reserved for it."""
    queued_at: float = field(default_factory=time.monotonic)

    def settle(self, input_tokens: int, output_tokens: int) -> None:
        if input_tokens or output_tokens:
            self.estimator.learn(self.size, input_tokens, output_tokens)
        self.adjust(0, input_tokens + output_tokens - self.tokens)

    def withdraw(self) -> None:
        if not self.granted.cancel():
            self.adjust(-1, -self.tokens)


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

    def enqueue(self, consumer: str, kind: object, size: RequestSize) -> Ticket:
        with self._changed:
            ticket = Ticket(self._adjust, consumer, size, self._estimators.setdefault(kind, Estimator()))
            self._queue.append(ticket)
            self._wake()
        return ticket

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
                ticket.tokens = min(sum(ticket.estimator.likely(ticket.size)), self._quota.tokens_per_minute or 0)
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
