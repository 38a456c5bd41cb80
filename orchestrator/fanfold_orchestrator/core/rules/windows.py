"""How much work a consumer's topic may hold, and on which partitions."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass

from fanfold_orchestrator.core.unit_of_work import UnitOfWork
from fanfold_schemas.graph import GraphSpec
from fanfold_schemas.routing import ASIDE, WorkerShare, queue_parts, takers

_QUEUED_SECONDS = 0.2
"""Work beyond a worker's slots is what it gets through in this long: enough to keep it busy, and little enough that
a new run, a cancel or a pause takes effect at once."""
_MOST_QUEUED_CALLS = 8192
_MOST_QUEUED_FOR_SLOTS = 4096
"""Slots may all share one core. So more than this many must fit the time one after another."""
_CALLS_WITHOUT_WORKER = 64
_QUICK_SECONDS = 0.5
"""Steps that take longer than this get a record each."""
_MOST_PACKED = 256


@dataclass(slots=True)
class _Room:
    """The free places at one worker, or on the whole topic if the consumer has no worker of ours."""

    free: int
    partitions: list[int]
    share: WorkerShare | None


class Window:
    """The free places of one consumer, for one transaction."""

    def __init__(
        self, unit: UnitOfWork, consumer: str, queues: Mapping[str, GraphSpec], loads: Mapping[tuple[str, int], int]
    ) -> None:
        """`queues` holds the graph of each queue's version."""
        self._consumer, self._loads, self._pacing = consumer, loads, unit.pacing
        policy, measured = unit.policy(consumer), unit.pacing.call_seconds
        shares = unit.registry.shares.get(consumer, ())
        able = {queue: takers(shares, graph, *queue_parts(queue)[1:]) for queue, graph in queues.items()}
        self.strands_keys = {
            queue
            for queue, graph in queues.items()
            if shares and not able[queue] and graph.by_name[queue_parts(queue)[1]].per_key and not queue.endswith(ASIDE)
        }
        """The queues whose items hold concurrency keys, although none of the live workers can take them."""
        owners = [share for share in shares if share.partitions]
        self.has_only_our_workers = bool(owners) and not policy.external_slots
        self._rooms: dict[str, list[_Room]] = {}
        """By queue, those of the workers that may take its steps."""
        self.only_for_lost_steps: set[str] = set()
        """The queues whose only room is at workers in relief."""
        if policy.paused:
            return
        if owners:
            # The slowest node sets the window, or a quick one would fill it and starve the slow one.
            seconds = max((measured[queue] for queue in queues if able[queue] and queue in measured), default=math.inf)
            rooms = {id(share): self._room(_size(share, seconds), share.partitions, share) for share in owners}
            self._rooms = {queue: [rooms[id(one)] for one in able[queue] if one.partitions] for queue in queues}
        else:
            # It is not known who will read the work, so none is sent that a live worker would have to hand back.
            room = self._room(policy.external_slots or _CALLS_WITHOUT_WORKER, list(range(policy.partitions)), None)
            self._rooms = {queue: [room] for queue in queues if len(able[queue]) == len(shares)}
        for queue in queues:
            if (slots := sum(one.slots for one in able[queue] if one.in_relief)) and not self._serving(queue):
                self._rooms[queue] = [_Room(slots, list(range(policy.partitions)), None)]
                self.only_for_lost_steps.add(queue)

    def _room(self, size: int, partitions: list[int], share: WorkerShare | None) -> _Room:
        by_load = sorted((self._loads.get((self._consumer, number), 0), number) for number in partitions)
        return _Room(max(0, size - sum(load for load, _ in by_load)), [number for _, number in by_load], share)

    def _serving(self, queue: str) -> list[_Room]:
        return [room for room in self._rooms.get(queue, ()) if room.free]

    def free(self, queue: str) -> int:
        return sum(room.free for room in self._serving(queue))

    def pack_size(self, queue: str) -> int:
        """How many of the queue's steps may share a record. Only our own workers can unpack one."""
        is_quick = self._pacing.call_seconds.get(queue, math.inf) < _QUICK_SECONDS
        return _MOST_PACKED if is_quick and self.has_only_our_workers and self._pacing.packs else 1

    def take(self, queue: str, calls: int) -> list[int]:
        """A partition for each of `calls`, going to whichever worker has the most room."""
        rooms = self._serving(queue)
        shares = [calls] if len(rooms) == 1 else _level([room.free for room in rooms], calls)
        partitions: list[int] = []
        for room, share in zip(rooms, shares, strict=True):
            room.free -= share
            # Blocks keep Kafka's batches large. A consumer without workers of ours runs one call per partition.
            block = max(_MOST_PACKED if room.share else 1, math.ceil(share / len(room.partitions)))
            for partition, start in zip(room.partitions, range(0, share, block), strict=False):
                partitions += [partition] * min(block, share - start)
            if not room.share:
                turned = share % len(room.partitions)
                room.partitions = room.partitions[turned:] + room.partitions[:turned]
        return partitions


def _size(share: WorkerShare, call_seconds: float) -> int:
    in_turn = _QUEUED_SECONDS / max(call_seconds, 1e-6)
    for_slots = min(_MOST_QUEUED_FOR_SLOTS, share.slots * max(in_turn, 1 / 8))
    return share.slots + math.ceil(max(for_slots, min(_MOST_QUEUED_CALLS, in_turn)))


def _level(free: list[int], calls: int) -> list[int]:
    shares = [0] * len(free)
    heap = [(-room, position) for position, room in enumerate(free)]
    heapq.heapify(heap)
    for _ in range(calls):
        room, position = heap[0]
        shares[position] += 1
        heapq.heapreplace(heap, (room + 1, position))
    return shares
