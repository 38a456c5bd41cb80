"""Reads what workers have registered, and the database's clock."""

import time
from collections import defaultdict

from fanfold_foundation import catalog
from fanfold_foundation.postgres import Session
from fanfold_orchestrator.core.registry import ConsumerPolicy, Registry
from fanfold_schemas.graph import GraphSpec
from fanfold_topics.names import ORCHESTRATOR

_READ = f"""
    SELECT ns.now(), {catalog.CURRENT_VERSIONS},
        (SELECT jsonb_object_agg(name, jsonb_build_array(
                    partitions, redrive_limit, redrive_after, external_slots, coalesce(paused, false)))
         FROM ns.consumers LEFT JOIN ns.consumer_controls USING (name)),
        (SELECT jsonb_agg(jsonb_build_array(id, serving, source_deployed_at) ORDER BY id) FROM ns.live_workers),
        (SELECT jsonb_agg(jsonb_build_array(workflow, node)) FROM ns.subscriptions
         WHERE EXISTS (SELECT FROM unnest(types) AS type WHERE starts_with(type, 'item'))),
        (SELECT jsonb_agg(jsonb_build_array(noticed_at, backup_at)) FROM ns.restores)"""


def register_orchestrator(session: Session, owner: str, respond_within: float, partitions: int) -> None:
    """It is a consumer too, with a DLQ of its own."""
    session.execute(
        """INSERT INTO ns.consumers (name, owner, respond_within, partitions) VALUES (%s, %s, %s, %s)
           ON CONFLICT (name) DO UPDATE SET owner = excluded.owner, respond_within = excluded.respond_within""",
        [ORCHESTRATOR, owner, respond_within, partitions],
    )


def consumer_names(session: Session) -> list[str]:
    return [name for (name,) in session.rows("SELECT name FROM ns.consumers")]


class RegistryReader:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._seen_graphs: set[str] = set()
        self.current = Registry(catalog.token_secret(session))
        self._read_at = self._clock_offset = self._last_now = 0.0
        self.refresh()

    def graph(self, graph_hash: str) -> GraphSpec | None:
        graph = catalog.graph_by_hash(self._session, graph_hash)
        if graph and graph_hash not in self._seen_graphs:
            self._seen_graphs.add(graph_hash)
            self.refresh()  # its consumers may be as new as it is
        return graph

    def expire(self) -> None:
        self._read_at = -catalog.WORKERS_FRESH_SECONDS

    def refresh_if_stale(self) -> None:
        if time.monotonic() - self._read_at > catalog.WORKERS_FRESH_SECONDS:
            self.refresh()

    def refresh(self) -> None:
        [(now, versions, consumers, workers, item_events, restores)] = self._session.rows(_READ)
        self._read_at = time.monotonic()
        self._clock_offset = now - self._read_at
        shares, current = defaultdict(list), set(versions)
        for worker_id, serving, deployed_at in workers or ():
            for consumer, share in serving.items():
                shares[consumer].append(catalog.share_of(self._session, worker_id, share, deployed_at, current))
        self.current = Registry(
            self.current.token_secret,
            {name: ConsumerPolicy(*policy) for name, policy in (consumers or {}).items()},
            dict(shares),
            frozenset((workflow, node) for workflow, node in item_events or ()),
            dict(restores or ()),
        )

    def now(self) -> float:
        """The database's time, which all orchestrators share. It never repeats or goes back."""
        self._last_now = max(time.monotonic() + self._clock_offset, self._last_now + 1e-6)
        return self._last_now
