"""A worker's own check that it may run a record. A rebalance or a replay can bring one that was meant for another."""

import random
import time
from functools import lru_cache
from typing import NamedTuple

from confluent_kafka import Message

from fanfold_consumers.connections import Connections
from fanfold_consumers.step.failures import StepFailure
from fanfold_consumers.worker.scheduler import ScheduledCall, Scheduler
from fanfold_foundation import catalog
from fanfold_schemas.causes.versions import MeantForAnotherWorker, WorkerDoesNotFit
from fanfold_schemas.envelopes import Work
from fanfold_schemas.graph import GraphSpec
from fanfold_schemas.ids import Headers
from fanfold_schemas.routing import TRIAL_HEADER, VERSION_HEADER, Offer, WorkerShare, takers
from fanfold_topics.records import REPLAY, Record

_FORWARDED = ("forwarded", b"1")
_SETTLING_SECONDS = 3.0
"""After a rebalance, this is how long the other workers get to join and to say which partitions they have."""


class _Replay(NamedTuple):
    message: Message
    headers: Headers
    calls: list[ScheduledCall]
    error: str


class VersionCheck:
    def __init__(
        self, worker_id: str, consumer: str, offer: Offer, connections: Connections, scheduler: Scheduler
    ) -> None:
        self.assigned_at = 0.0
        """On the monotonic clock."""
        self.replays: list[_Replay] = []
        """Those that this worker cannot run, and has yet to pass on."""
        self._consumer, self._offer, self._connections, self._scheduler = consumer, offer, connections, scheduler
        self._worker_id, self._query = worker_id, connections.query
        self._own = {workflow: (VERSION_HEADER, graph.version.encode()) for workflow, graph in offer.graphs.items()}
        self._of_generation = lru_cache(1024)(self._read_generation)
        self._of_version = lru_cache(1024)(self._read_version)

    def shares(self) -> list[WorkerShare]:
        return self._query(lambda session: catalog.worker_shares(session, self._consumer))

    def rivals(self, has_replays: bool) -> list[WorkerShare]:
        """The live workers, if this one may be reading what is for another of them. Else none."""
        shares = [] if self._is_settled() and not has_replays else self.shares()
        return shares if len(shares) > 1 and self._is_among(shares) else []

    def is_taker(
        self, run_id: str, work: Work, headers: Headers, shares: list[WorkerShare], replay: bool = False
    ) -> bool:
        """Whether the orchestrator would send such a step to this worker."""
        graph, trial = self._graph(run_id, work, headers), _header(headers, TRIAL_HEADER)
        return graph is not None and self._is_among(takers(shares, graph, work["node"], trial, replay))

    def _is_among(self, shares: list[WorkerShare]) -> bool:
        return any(share.worker_id == self._worker_id for share in shares)

    def _is_settled(self) -> bool:
        return time.monotonic() > self.assigned_at + _SETTLING_SECONDS

    def admitted(
        self, message: Message, headers: Headers, calls: list[ScheduledCall], rivals: list[WorkerShare]
    ) -> list[ScheduledCall]:
        """Those of one record's calls that this worker's code may run. The others are answered for, or passed on."""
        is_open_to_all = not (self._offer.trial or self._offer.only or rivals)
        if not calls or (self._own.get(calls[0].work["workflow"]) in headers and is_open_to_all):
            return calls
        run_id, work = calls[0].ids.run_id, calls[0].work
        graph, node, trial = self._graph(run_id, work, headers), work["node"], _header(headers, TRIAL_HEADER)
        kept = []
        for replay in {call.replay for call in calls}:
            some = [call for call in calls if call.replay == replay]
            obstacle = self._offer.obstacle(graph, node, trial, replay) if graph else "the run has no such node"
            if obstacle is None and (not rivals or self.is_taker(run_id, work, headers, rivals, replay)):
                kept += some
                continue
            cause = WorkerDoesNotFit(obstacle) if obstacle else MeantForAnotherWorker()
            if replay:
                self.replays.append(_Replay(message, headers, some, str(cause)))
            else:
                for call in some:
                    self._scheduler.refuse(call, StepFailure("returned", str(cause), cause.encode()))
        return kept

    def pass_on_replays(self, at_once: bool = False) -> None:
        """Nobody dispatches a replay again, so it is copied, once, to a partition of a worker that can run it."""
        if not self.replays:
            return
        is_settled, shares = at_once or self._is_settled(), self.shares()
        pending, self.replays, copies = self.replays, [], []
        for replay in pending:
            message, headers, [first, *_], error = replay
            graph = None if _FORWARDED in headers else self._graph(first.ids.run_id, first.work, headers)
            able = takers(shares, graph, first.work["node"], _header(headers, TRIAL_HEADER), True) if graph else []
            if able and not is_settled:
                self.replays.append(replay)
            elif partitions := [partition for share in able for partition in share.partitions]:
                place = message.topic() or "", first.ids.run_id
                marked = [*headers, _FORWARDED, REPLAY]
                copies.append(Record(*place, message.value() or b"", marked, random.choice(partitions)))
            else:
                for call in replay.calls:
                    self._scheduler.refuse(call, StepFailure("stopped", error))
        self._connections.deliver(copies)

    def _graph(self, run_id: str, work: Work, headers: Headers) -> GraphSpec | None:
        """A record of 0.1.0 does not name its version."""
        version = _header(headers, VERSION_HEADER)
        graph = (version and self._of_version(version)) or self._of_generation(run_id, work["generation"])
        return graph if graph and work["node"] in graph.by_name else None

    def _read_version(self, version: str) -> GraphSpec | None:
        return self._query(lambda session: catalog.graph_of_version(session, version))

    def _read_generation(self, run_id: str, number: int) -> GraphSpec | None:
        sql = "SELECT graph FROM ns.generations WHERE run_id = %s AND number = %s"
        return self._query(lambda session: catalog.graph_by_hash(session, session.value(sql, [run_id, number]) or ""))


def _header(headers: Headers, name: str) -> str:
    value = dict(headers).get(name)
    return value.decode() if isinstance(value, bytes) and value.isalnum() else ""
