"""The `ModelLog` of a worker. The look-ups and records of all its calls go to Postgres in groups."""

import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from pydantic_core import to_json

from fanfold_consumers.concurrency.bridge import Bridge
from fanfold_consumers.concurrency.group_commit import GroupCommit
from fanfold_consumers.models.pacer import Pacer
from fanfold_consumers.ports.model_log import CallLookup, CallRecord, LookupResult, RecordedAnswer
from fanfold_consumers.ports.quotas import Quota, RequestSize, Reservation
from fanfold_foundation.postgres import Database, Session

_TRUST_SECONDS = 0.25
"""How long a process remembers that a run has no budget, and so skips the look-up that also finds slowdowns."""


class _Slowdown(NamedTuple):
    consumer: str
    seconds: float
    reason: str


_COLUMNS = """run_id, node, key, id, root, cause, generation, workflow, visit, step_id, traceparent, url, model, status,
    error, cached, source, input_tokens, output_tokens, cost, started_at, seconds, content_type, cache_key"""
_SUMS = ("calls", "cached_calls", "input_tokens", "output_tokens", "cost", "unpriced_calls")


def _add_up(table: str, key: str, source: str, more: tuple[str, ...] = (), also: str = "") -> str:
    sums, groups = _SUMS + more, key + also
    return f"""
        INSERT INTO ns.{table} AS t ({groups}, {", ".join(sums)})
        SELECT {groups}, {", ".join(f"sum({name})" for name in sums)} FROM {source} GROUP BY {groups} ORDER BY {groups}
        ON CONFLICT ({key}) DO UPDATE SET {", ".join(f"{name} = t.{name} + excluded.{name}" for name in sums)}"""


# Only new rows are added up, so it is safe to repeat. Every worker locks the sums in the same order.
_WRITE = f"""
    WITH given AS (
        SELECT * FROM ROWS FROM (
            json_to_recordset(%s::json) AS (
                run_id text, node text, key text, id text, root text, cause text, generation int, workflow text,
                visit bigint, step_id text, traceparent text, url text, model text, status int, error text,
                cached boolean, source text, input_tokens bigint, output_tokens bigint, cost float8, started_at float8,
                seconds float8, content_type text, cache_key text, estimated_tokens bigint, estimated_cost float8),
            unnest(%b::bytea[]), unnest(%b::bytea[])
        ) AS given ({_COLUMNS}, estimated_tokens, estimated_cost, request, response)
    ),
    written AS (
        INSERT INTO ns.model_calls ({_COLUMNS}, request, response) SELECT {_COLUMNS}, request, response FROM given
        ON CONFLICT DO NOTHING RETURNING id
    ),
    new AS (
        SELECT run_id, generation, node, root, workflow, floor(started_at / 60)::bigint AS started, 1 AS calls,
               cached::int AS cached_calls, coalesce(input_tokens, 0) AS input_tokens,
               coalesce(output_tokens, 0) AS output_tokens, coalesce(cost, 0) AS cost,
               (cost IS NULL)::int AS unpriced_calls, estimated_tokens, estimated_cost
        FROM given WHERE id IN (SELECT id FROM written) AND (error IS NULL OR input_tokens IS DISTINCT FROM 0)
    ),
    totals AS ({_add_up("model_totals", "run_id, generation, node", "new", also=", root")}),
    trees AS ({_add_up("model_tree_totals", "root", "new", more=("estimated_tokens", "estimated_cost"))})
    {_add_up("model_stats", "minute, workflow, node", "new, LATERAL (VALUES (0), (started)) AS m (minute)")}"""

# A replay gets the answer that its step succeeded on, whatever a later generation made of it.
_ASK = """
    SELECT slowdown.until - ns.now(), run.budget_dollars, run.budget_tokens,
           coalesce(tree.cost + tree.estimated_cost, 0),
           coalesce(tree.input_tokens + tree.output_tokens + tree.estimated_tokens, 0),
           (SELECT count(*) FROM ns.model_calls c
            WHERE c.run_id = q.run_id AND c.cache_key = q.cache_key AND c.rejected),
           hit.*
    FROM ROWS FROM (
        json_to_recordset(%s::json) AS (root text, consumer text, run_id text, key text, cache_key text, replayed int)
    ) WITH ORDINALITY AS q (root, consumer, run_id, key, cache_key, replayed, place)
    LEFT JOIN LATERAL (SELECT * FROM ns.runs WHERE id = q.root LIMIT 1) run ON true
    LEFT JOIN LATERAL (SELECT * FROM ns.model_tree_totals WHERE root = q.root LIMIT 1) tree ON true
    LEFT JOIN ns.model_slowdowns slowdown ON slowdown.consumer = q.consumer
    LEFT JOIN LATERAL (
        SELECT id, model, content_type, response FROM ns.model_calls c
        WHERE c.run_id = q.run_id AND c.cache_key = q.cache_key
          AND coalesce(c.generation <= q.replayed, NOT c.rejected)
        ORDER BY c.key = q.key DESC, c.rejected, c.id DESC LIMIT 1
    ) hit ON true
    ORDER BY q.place"""

_SLOW_DOWN = """
    INSERT INTO ns.model_slowdowns AS s VALUES (%s, ns.now() + %s, %s)
    ON CONFLICT (consumer) DO UPDATE SET until = excluded.until, reason = excluded.reason
    WHERE excluded.until > s.until"""

_REJECT = """
    UPDATE ns.model_calls c SET rejected = true FROM unnest(%s::text[], %s::text[]) AS bad (cache_key, id)
    WHERE c.run_id = %s AND c.cache_key = bad.cache_key AND c.id <= bad.id AND NOT c.rejected"""


class PostgresModelLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._records = GroupCommit(database, _write)
        self._lookups = GroupCommit(database, self._answer)
        self._slowdowns = GroupCommit(database, _slow_down)
        self._answered_at: dict[str, float] = {}
        self._paused_until: dict[str, float] = {}
        self._unlimited: set[tuple[str, str]] = set()
        self._trusted_until = 0.0
        self._pacers: dict[Quota, Pacer] = {}
        self._lock = threading.Lock()

    async def look_up(self, bridge: Bridge, lookup: CallLookup) -> LookupResult:
        return await bridge.submit(self._lookups, lookup)

    def is_unlimited(self, root: str, consumer: str) -> bool:
        return time.monotonic() < self._trusted_until and (root, consumer) in self._unlimited

    async def record(self, bridge: Bridge, record: CallRecord) -> None:
        await bridge.submit(self._records, record)

    def reject(self, run_id: str, cache_keys: Sequence[str], ids: Sequence[str]) -> None:
        self._database.patiently(lambda session: session.execute(_REJECT, [list(cache_keys), list(ids), run_id]))

    def reserve(self, quota: Quota, consumer: str, kind: object, size: RequestSize) -> Reservation:
        pacer = self._pacers.get(quota) or self._pacers.setdefault(quota, Pacer(self._database, quota))
        return pacer.enqueue(consumer, kind, size)

    async def slow_down(self, bridge: Bridge, consumer: str, seconds: float, reason: str) -> bool:
        self._pause(consumer, seconds)
        await bridge.submit(self._slowdowns, _Slowdown(consumer, seconds, reason))
        return True

    def paused_for(self, consumer: str) -> float:
        return self._paused_until.get(consumer, 0) - time.monotonic()

    def note_answer(self, consumer: str) -> None:
        self._answered_at[consumer] = time.monotonic()

    def last_answer_at(self, consumer: str) -> float:
        return self._answered_at.get(consumer, 0)

    def _pause(self, consumer: str, seconds: float) -> None:
        with self._lock:
            self._paused_until[consumer] = max(self._paused_until.get(consumer, 0), time.monotonic() + seconds)

    def _answer(self, session: Session, lookups: list[CallLookup]) -> list[LookupResult]:
        rows = session.rows(_ASK, [to_json([lookup._asdict() for lookup in lookups]).decode()])
        if time.monotonic() >= self._trusted_until:
            self._unlimited = set()
            self._trusted_until = time.monotonic() + _TRUST_SECONDS
        results = []
        for lookup, (pause, *row) in zip(lookups, rows, strict=True):
            result = LookupResult._make([*row[:5], RecordedAnswer(*row[5:]) if row[5] else None])
            if pause and pause > 0:
                self._pause(lookup.consumer, pause)
            if result.budget_dollars is None and result.budget_tokens is None:
                self._unlimited.add((lookup.root, lookup.consumer))
            results.append(result)
        return results


def _write(session: Session, records: list[CallRecord]) -> list[None]:
    facts, requests, responses = map(list, zip(*records, strict=True))
    session.execute(_WRITE, [to_json(facts).decode(), requests, responses])
    return [None] * len(records)


def _slow_down(session: Session, slowdowns: list[_Slowdown]) -> list[None]:
    for longest in {slowdown.consumer: slowdown for slowdown in sorted(slowdowns)}.values():
        session.execute(_SLOW_DOWN, longest)
    return [None] * len(slowdowns)
