"""Reads what workers have registered, and the database's clock."""

import time
from collections import defaultdict

from fanfold_foundation.postgres import Session
from fanfold_orchestrator.core.unit_of_work import ConsumerPolicy, Registry, Seat
from fanfold_schemas.errors import NotFound
from fanfold_schemas.graph import GraphSpec, parse_graph

_FRESH_SECONDS = 0.25

_READ = """
    SELECT ns.now(),
        (SELECT jsonb_object_agg(name, jsonb_build_array(
                    partitions, redrive_limit, redrive_after, external_slots, coalesce(paused, false)))
         FROM ns.consumers LEFT JOIN ns.consumer_controls USING (name)),
        (SELECT jsonb_agg(serving ORDER BY id) FROM ns.workers WHERE NOT stopped AND expires_at > ns.now()),
        (SELECT jsonb_agg(jsonb_build_array(workflow, node)) FROM ns.subscriptions
         WHERE EXISTS (SELECT FROM unnest(types) AS type WHERE starts_with(type, 'item')))"""


class RegistryReader:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._graphs: dict[str, GraphSpec] = {}
        secret = session.value("SELECT value FROM ns.secrets WHERE name = 'signal_tokens'")
        self.registry = Registry(self.graph, secret)
        self._read_at = self._clock_offset = self._last_now = 0.0
        self.refresh()

    def graph(self, graph_hash: str) -> GraphSpec:
        if graph_hash not in self._graphs:
            spec = self._session.value("SELECT spec FROM ns.graphs WHERE hash = %s", [graph_hash])
            if spec is None:
                raise NotFound(f"No graph {graph_hash!r} is registered. Start a worker that has it.")
            self._graphs[graph_hash] = graph = parse_graph(spec)
            # Its hash is that of the text as stored, whatever defaults this version would write.
            vars(graph)["hash"] = graph_hash
            self.refresh()  # its consumers may be as new as it is
        return self._graphs[graph_hash]

    def refresh_if_stale(self) -> None:
        if time.monotonic() - self._read_at > _FRESH_SECONDS:
            self.refresh()

    def refresh(self) -> None:
        [(now, consumers, workers, item_events)] = self._session.rows(_READ)
        self._read_at = time.monotonic()
        self._clock_offset = now - self._read_at
        seats = defaultdict(list)
        for serving in workers or ():
            for consumer, seat in serving.items():
                seats[consumer].append(Seat(seat["slots"], seat["partitions"], frozenset(seat["nodes"])))
        self.registry.consumers = {name: ConsumerPolicy(*policy) for name, policy in (consumers or {}).items()}
        self.registry.seats = dict(seats)
        self.registry.item_events = {(workflow, node) for workflow, node in item_events or ()}

    def now(self) -> float:
        """The database's time, which all orchestrators share. It never repeats or goes back."""
        self._last_now = max(time.monotonic() + self._clock_offset, self._last_now + 1e-6)
        return self._last_now
