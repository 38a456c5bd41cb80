"""The SQL of model calls, grouped across the calls in one process."""

import threading
import time
from typing import NamedTuple, TypedDict

from pydantic_core import to_json

from fanfold_consumers.models.quotas import Pacer, Quota
from fanfold_consumers.step.execution import Services
from fanfold_consumers.step.group_commit import Grouper
from fanfold_foundation.postgres import Database, Session

_TRUST_SECONDS = 0.25
"""How long a process goes on believing that a run has no budget and its consumer no slowdown."""


class Facts(TypedDict):
    """A row of `model_calls` without its bodies, and what a budget is charged for what it leaves unknown."""

    run_id: str
    node: str
    key: str
    id: str
    root: str
    cause: str | None
    generation: int
    workflow: str
    visit: int
    step_id: str
    traceparent: str
    url: str
    model: str
    status: int | None
    error: str | None
    cached: bool
    source: str | None
    input_tokens: int | None
    output_tokens: int | None
    cost: float | None
    started_at: float
    seconds: float
    content_type: str
    cache_key: str | None
    estimated_tokens: int
    estimated_cost: float


class Record(NamedTuple):
    facts: Facts
    request: bytes
    response: bytes


class Question(NamedTuple):
    root: str
    consumer: str
    run_id: str
    key: str
    cache_key: str | None
    replayed: int | None
    """The generation that is being replayed."""


class Recorded(NamedTuple):
    id: str
    model: str
    content_type: str
    response: bytes


class Standing(NamedTuple):
    budget_dollars: float | None = None
    budget_tokens: int | None = None
    spent_dollars: float = 0.0
    spent_tokens: int = 0
    rejections: int = 0
    """How many answers to this request a handler has failed on."""
    answer: Recorded | None = None


class Slowdown(NamedTuple):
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


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.records: Grouper[Record, None] = Grouper(database, _write)
        self.questions: Grouper[Question, Standing] = Grouper(database, self._answer)
        self.slowdowns: Grouper[Slowdown, None] = Grouper(database, _slow_down)
        self.answered_at: dict[str, float] = {}
        """When a provider last answered each consumer in this process."""
        self._paused_until: dict[str, float] = {}
        self._unlimited: set[tuple[str, str]] = set()
        self._trusted_until = 0.0
        self._pacers: dict[Quota, Pacer] = {}
        self._lock = threading.Lock()

    @staticmethod
    def of(services: Services) -> "Store":
        assert services.database is not None
        store: Store = services.shared.get("models") or services.shared.setdefault("models", Store(services.database))
        return store

    def pacer(self, quota: Quota) -> Pacer:
        return self._pacers.get(quota) or self._pacers.setdefault(quota, Pacer(self.database, quota))

    def is_unlimited(self, root: str, consumer: str) -> bool:
        """Whether a call can go without asking."""
        return time.monotonic() < self._trusted_until and (root, consumer) in self._unlimited

    def pause(self, consumer: str, seconds: float) -> None:
        with self._lock:
            self._paused_until[consumer] = max(self._paused_until.get(consumer, 0), time.monotonic() + seconds)

    def paused_for(self, consumer: str) -> float:
        return self._paused_until.get(consumer, 0) - time.monotonic()

    def _answer(self, session: Session, questions: list[Question]) -> list[Standing]:
        rows = session.rows(_ASK, [to_json([question._asdict() for question in questions]).decode()])
        if time.monotonic() >= self._trusted_until:
            self._unlimited = set()
            self._trusted_until = time.monotonic() + _TRUST_SECONDS
        standings = []
        for question, (pause, *row) in zip(questions, rows, strict=True):
            standing = Standing._make([*row[:5], Recorded(*row[5:]) if row[5] else None])
            if pause and pause > 0:
                self.pause(question.consumer, pause)
            if standing.budget_dollars is None and standing.budget_tokens is None:
                self._unlimited.add((question.root, question.consumer))
            standings.append(standing)
        return standings


def _write(session: Session, records: list[Record]) -> list[None]:
    facts, requests, responses = map(list, zip(*records, strict=True))
    session.execute(_WRITE, [to_json(facts).decode(), requests, responses])
    return [None] * len(records)


def _slow_down(session: Session, slowdowns: list[Slowdown]) -> list[None]:
    for longest in {slowdown.consumer: slowdown for slowdown in sorted(slowdowns)}.values():
        session.execute(_SLOW_DOWN, longest)
    return [None] * len(slowdowns)


def reject(session: Session, run_id: str, cache_keys: list[str], ids: list[str]) -> None:
    """Have these answers asked afresh, along with any older ones that they were hiding."""
    session.execute(
        """UPDATE ns.model_calls c SET rejected = true FROM unnest(%s::text[], %s::text[]) AS bad (cache_key, id)
           WHERE c.run_id = %s AND c.cache_key = bad.cache_key AND c.id <= bad.id AND NOT c.rejected""",
        [cache_keys, ids, run_id],
    )
