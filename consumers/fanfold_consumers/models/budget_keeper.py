"""Reserves shares of budgets for one process's calls. All that it holds of a budget is one row, on a lease."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from pydantic_core import to_json

from fanfold_consumers.models.budget_rules import Account
from fanfold_consumers.ports.budgets import Amount, BudgetRequest, Forecast
from fanfold_foundation.postgres import Database, Session
from fanfold_schemas.errors import Cause
from fanfold_schemas.ids import new_id

_LEASE_SECONDS = 10.0
_RENEWAL_SECONDS = 2.0
_POLL_SECONDS = 0.05
_RELEASE_SECONDS = 0.01
_NOTHING = Forecast(Amount(), Amount(), None)

# A reservation that a crash of Postgres loses is written again with the next renewal.
_BEGIN = """SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = off;
    SET LOCAL idle_in_transaction_session_timeout = '10s'"""
_LOCK = """
    SELECT pg_advisory_xact_lock('ns.model_reservations'::regclass::oid::int, lock)
    FROM (SELECT DISTINCT hashtext(root) AS lock FROM unnest(%s::text[]) root ORDER BY 1) locks"""
# The calls of a process that has died were probably paid for, and will never be recorded.
_READ = """
    SELECT wanted.root, run.budget_dollars, run.budget_tokens,
           coalesce(tree.cost + tree.estimated_cost, 0) + coalesce(o.dollars_lost, 0),
           coalesce(tree.input_tokens + tree.output_tokens + tree.estimated_tokens, 0) + coalesce(o.tokens_lost, 0),
           coalesce(o.dollars, 0), coalesce(o.tokens, 0), coalesce(o.calls, 0)
    FROM unnest(%s::text[]) wanted (root)
    LEFT JOIN LATERAL (SELECT * FROM ns.runs WHERE id = wanted.root LIMIT 1) run ON true
    LEFT JOIN LATERAL (SELECT * FROM ns.model_tree_totals WHERE root = wanted.root LIMIT 1) tree ON true,
    LATERAL (
        SELECT sum(dollars) FILTER (WHERE lives) AS dollars, sum(tokens) FILTER (WHERE lives) AS tokens,
               sum(likely_dollars) FILTER (WHERE NOT lives) AS dollars_lost,
               sum(likely_tokens) FILTER (WHERE NOT lives) AS tokens_lost, sum(calls) FILTER (WHERE lives) AS calls
        FROM (SELECT *, expires_at > ns.now() AS lives FROM ns.model_reservations
              WHERE root = wanted.root AND holder <> %s OFFSET 0) each
    ) o"""
_WRITE = """
    WITH given AS (
        SELECT * FROM json_to_recordset(%(rows)s::json) AS (
            root text, calls int, dollars float8, tokens float8, likely_dollars float8, likely_tokens float8)
    ),
    emptied AS (
        DELETE FROM ns.model_reservations
        WHERE holder = %(holder)s AND root = ANY (ARRAY(SELECT root FROM given WHERE calls IS NULL))
    )
    INSERT INTO ns.model_reservations
    SELECT root, %(holder)s, ns.now() + %(lease)s, calls, dollars, tokens, likely_dollars, likely_tokens
    FROM given WHERE calls IS NOT NULL
    ON CONFLICT (root, holder) DO UPDATE SET
        (expires_at, calls, dollars, tokens, likely_dollars, likely_tokens) = (excluded.expires_at, excluded.calls,
         excluded.dollars, excluded.tokens, excluded.likely_dollars, excluded.likely_tokens)"""


@dataclass(eq=False, slots=True)
class Share:
    """A `BudgetHold`."""

    request: BudgetRequest
    changed: Callable[[str], None]
    decided: Future[Cause | None] = field(default_factory=Future)
    forecast: Forecast = _NOTHING
    is_released: bool = False
    is_stalled: bool = False

    def release(self) -> None:
        self.is_released = True
        self.changed(self.request.root)

    def stall(self) -> None:
        self.is_stalled = True
        self.changed(self.request.root)


@dataclass
class _Shares:
    """Of one budget. Only the keeper's thread touches them."""

    waiting: deque[Share] = field(default_factory=deque)
    granted: list[Share] = field(default_factory=list)


_Decisions = list[tuple[Share, Cause | None]]


class BudgetKeeper:
    """Decides its requests in order, in rounds, from a thread that lives only while it holds or awaits a share."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._holder = new_id()
        self._shares: dict[str, _Shares] = {}
        self._arrived: list[Share] = []
        self._changed: set[str] = set()
        self._wakeup = threading.Condition(threading.Lock())
        self._serving = False

    def enqueue(self, request: BudgetRequest) -> Share:
        share = Share(request, self._note_change)
        share.decided.set_running_or_notify_cancel()  # only `release` withdraws it
        with self._wakeup:
            self._arrived.append(share)
            if not self._serving:
                threading.Thread(target=self._serve, name="fanfold budgets", daemon=True).start()
                self._serving = True
            self._wakeup.notify()
        return share

    def _note_change(self, root: str) -> None:
        with self._wakeup:
            if root not in self._changed:
                self._changed.add(root)
                self._wakeup.notify()

    def _serve(self) -> None:
        renewal_at = time.monotonic() + _RENEWAL_SECONDS
        while True:
            contested = {root for root, shares in self._shares.items() if shares.waiting}
            pause = _POLL_SECONDS if contested else renewal_at - time.monotonic()
            with self._wakeup:
                if self._wakeup.wait_for(lambda: self._arrived or self._changed, pause):
                    # Releases that no call of this process waits for are in no hurry.
                    self._wakeup.wait_for(lambda: self._arrived, 0 if contested else _RELEASE_SECONDS)
                elif not self._shares:
                    self._serving = False
                    return
                arrived, changed, self._arrived, self._changed = self._arrived, self._changed, [], set()
            for share in arrived:
                waiting = self._shares.setdefault(share.request.root, _Shares()).waiting
                waiting.append(share) if share.request.can_wait else waiting.appendleft(share)
            roots = contested | (changed & self._shares.keys()) | {share.request.root for share in arrived}
            if time.monotonic() >= renewal_at:
                roots, renewal_at = set(self._shares), time.monotonic() + _RENEWAL_SECONDS
            if roots:
                self._take_round(list(roots))

    def _take_round(self, roots: list[str]) -> None:
        try:
            decisions = self._database.patiently(lambda s: self._decide(s, roots), lambda: self._database.closed)
        except Exception as error:
            for shares in map(self._shares.__getitem__, roots):
                if self._database.closed:
                    shares.granted.clear()
                while shares.waiting:
                    shares.waiting.popleft().decided.set_exception(error)
            decisions = []
        for share, refusal in decisions:
            shares = self._shares[share.request.root]
            shares.waiting.popleft()
            if refusal is None and share.request.forecast:
                shares.granted.append(share)
            share.decided.set_result(refusal)
        for root in roots:
            if not (self._shares[root].waiting or self._shares[root].granted):
                del self._shares[root]

    def _decide(self, session: Session, roots: list[str]) -> _Decisions:
        # Before the totals are read, so that a call which ends meanwhile is counted twice rather than not at all.
        for shares in map(self._shares.__getitem__, roots):
            shares.granted = [share for share in shares.granted if not share.is_released]
        rows = {root: _row(self._shares[root].granted) for root in roots}
        decisions: _Decisions = []
        with session.transaction():
            session.execute(_BEGIN)
            if contested := [root for root in roots if self._shares[root].waiting]:
                for account in locked_accounts(session, contested, self._holder):
                    root = account.root
                    if own := rows[root]:
                        account.hold(Amount(own["dollars"], own["tokens"]), int(own["calls"]))
                    decided = _in_turn(account, self._shares[root].waiting)
                    decisions += decided
                    if new := [share for share, refusal in decided if refusal is None and share.request.forecast]:
                        rows[root] = _row([*self._shares[root].granted, *new])
            written = to_json([{"root": root, **row} for root, row in rows.items()]).decode()
            session.execute(_WRITE, {"rows": written, "holder": self._holder, "lease": _LEASE_SECONDS})
        return decisions


def locked_accounts(session: Session, roots: list[str], holder: str) -> list[Account]:
    """Without what `holder` has reserved. No other can reserve more until the transaction ends."""
    session.execute(_LOCK, [roots])
    return [
        Account(root, (dollars, tokens), Amount(*sums[:2]), Amount(*sums[2:]), calls)
        for root, dollars, tokens, *sums, calls in session.rows(_READ, [roots, holder])
    ]


def _in_turn(account: Account, waiting: Iterable[Share]) -> _Decisions:
    decisions: _Decisions = []
    for share in waiting:
        if share.is_released:  # its call has given up
            decisions.append((share, None))
            continue
        forecast = share.request.forecast() if share.request.forecast else None
        verdict = account.decide(forecast, share.request.can_wait)
        if verdict == "wait":
            break
        if verdict == "go" and forecast:
            share.forecast = forecast
            account.hold(forecast.ceiling)
        decisions.append((share, None if isinstance(verdict, str) else verdict))
    return decisions


def _row(shares: list[Share]) -> dict[str, float]:
    """Empty if there are none. A stalled call counts as what it is likely to use."""
    if not shares:
        return {}
    dollars, tokens = zip(*[s.forecast.likely if s.is_stalled else s.forecast.ceiling for s in shares], strict=True)
    likely_dollars, likely_tokens = zip(*[share.forecast.likely for share in shares], strict=True)
    return {
        "calls": sum([not share.is_stalled for share in shares]),
        "dollars": sum(dollars),
        "tokens": sum(tokens),
        "likely_dollars": sum(likely_dollars),
        "likely_tokens": sum(likely_tokens),
    }
