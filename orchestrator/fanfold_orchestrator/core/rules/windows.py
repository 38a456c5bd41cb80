"""How much work a consumer's topic may hold, and on which partitions."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fanfold_orchestrator.core.registry import WorkerShare
from fanfold_orchestrator.core.unit_of_work import UnitOfWork

_QUEUED_SECONDS = 0.2
"""Work beyond a worker's slots is what it gets through in this long: enough to keep it busy, and little enough that
a new run, a cancel or a pause takes effect at once."""
_MOST_QUEUED_CALLS = 4096
_CALLS_WITHOUT_WORKER = 64
_SMALLEST_BLOCK = 16
_PACKED_SECONDS = 1.0
"""A record holds as many steps as would take this long one after another."""
_MOST_PACKED = 256


@dataclass(slots=True)
class _Room:
    """The free places at one worker, or on the whole topic if the consumer has no worker of ours."""

    free: int
    partitions: list[int]
    nodes: frozenset[str] | None


class Window:
    """The free places of one consumer, for one transaction."""

    def __init__(self, unit: UnitOfWork, consumer: str, queues: Sequence[str], loads: Mapping[tuple[str, int], int]):
        self._consumer, self._loads, self._pacing = consumer, loads, unit.pacing
        self._may_pack = False
        policy, measured = unit.policy(consumer), unit.pacing.call_seconds
        shares = [share for share in unit.registry.shares.get(consumer, ()) if share.partitions]
        if policy.paused:
            self._rooms = []
        elif shares:
            self._may_pack = unit.pacing.packs and not policy.external_slots
            # The slowest node sets the window, or a quick one would fill it and starve the slow one.
            seconds = max((measured[queue] for queue in queues if queue in measured), default=math.inf)
            self._rooms = [self._room(_size(share, seconds), share.partitions, share.nodes) for share in shares]
        else:
            size = policy.external_slots or _CALLS_WITHOUT_WORKER
            self._rooms = [self._room(size, list(range(policy.partitions)), None)]

    def _room(self, size: int, partitions: list[int], nodes: frozenset[str] | None) -> _Room:
        by_load = sorted((self._loads.get((self._consumer, number), 0), number) for number in partitions)
        return _Room(max(0, size - sum(load for load, _ in by_load)), [number for _, number in by_load], nodes)

    def _serving(self, queue: str) -> list[_Room]:
        node = queue.partition("/")[2]
        return [room for room in self._rooms if room.free and (room.nodes is None or node in room.nodes)]

    def free(self, queue: str) -> int:
        return sum(room.free for room in self._serving(queue))

    def pack_size(self, queue: str) -> int:
        """How many of the queue's steps may share a record. Only our own workers can unpack one."""
        if not self._may_pack:
            return 1
        seconds = self._pacing.call_seconds.get(queue, math.inf)
        return max(1, min(_MOST_PACKED, int(_PACKED_SECONDS / max(seconds, 1e-6))))

    def take(self, queue: str, calls: int) -> list[int]:
        """A partition for each of `calls`, going to whichever worker has the most room."""
        rooms = self._serving(queue)
        shares = [calls] if len(rooms) == 1 else _level([room.free for room in rooms], calls)
        partitions: list[int] = []
        for room, share in zip(rooms, shares, strict=True):
            room.free -= share
            # Blocks keep Kafka's batches large. A consumer without workers of ours runs one call per partition.
            block = max(_SMALLEST_BLOCK if room.nodes else 1, math.ceil(share / len(room.partitions)))
            partitions += (room.partitions[place // block] for place in range(share))
            if not room.nodes:
                turned = share % len(room.partitions)
                room.partitions = room.partitions[turned:] + room.partitions[:turned]
        return partitions


def _size(share: WorkerShare, call_seconds: float) -> int:
    queued = share.slots * _QUEUED_SECONDS / max(call_seconds, 1e-6)
    return share.slots + min(_MOST_QUEUED_CALLS, math.ceil(max(queued, share.slots / 8)))


def _level(free: list[int], calls: int) -> list[int]:
    shares = [0] * len(free)
    heap = [(-room, position) for position, room in enumerate(free)]
    heapq.heapify(heap)
    for _ in range(calls):
        room, position = heap[0]
        shares[position] += 1
        heapq.heapreplace(heap, (room + 1, position))
    return shares
