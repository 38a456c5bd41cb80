"""Keeps a replay from being cut short by a worker's death.

A replayed step has no claim, and its offset is committed as soon as it is read. So its record's place is noted in
Postgres until it has run, and a live worker copies what a dead one has left to the end of the topic.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from confluent_kafka import Message

from fanfold_consumers.connections import Connections
from fanfold_consumers.worker.scheduler import RecordPlace, ScheduledCall, Scheduler
from fanfold_schemas.errors import Unavailable
from fanfold_schemas.ids import read_ids
from fanfold_topics.headers import headers_of
from fanfold_topics.names import Names
from fanfold_topics.records import REPLAY, Record

log = logging.getLogger("fanfold.worker")

_TICK = 1.0
_DEATH = ("outlived", b"1")
"""A copy gets this header once more for each worker that has died with it."""
_MOST_DEATHS = 3

_PLACES = "SELECT * FROM unnest(%s::text[], %s::int[], %s::bigint[])"
_HOLD = f"INSERT INTO ns.held_replays SELECT %s, * FROM ({_PLACES}) places ON CONFLICT DO NOTHING"
_RELEASE = f"DELETE FROM ns.held_replays WHERE worker = %s AND (consumer, partition, position) IN ({_PLACES})"
_TAKE_OVER = """
    WITH left_behind AS (
        DELETE FROM ns.held_replays
        WHERE consumer = ANY (%s) AND worker NOT IN (SELECT id FROM ns.live_workers) RETURNING *)
    INSERT INTO ns.held_replays SELECT %s, consumer, partition, position FROM left_behind
    ON CONFLICT DO NOTHING RETURNING consumer, partition, position"""


class HeldReplays:
    def __init__(self, worker_id: str, consumers: list[str], connections: Connections, scheduler: Scheduler) -> None:
        self._worker_id, self._consumers = worker_id, consumers
        self._connections, self._scheduler = connections, scheduler
        self._names = Names(connections.settings.namespace)
        self._own: set[RecordPlace] = set()
        self._inherited: set[RecordPlace] = set()

    @contextmanager
    def holding(self, calls: Sequence[ScheduledCall]) -> Iterator[bool]:
        """Commit the offsets of `calls` and submit them within this. It gives whether any is a replay."""
        places = {call.place for call in calls if call.replay}
        self._execute(_HOLD, places)
        yield bool(places)
        self._own.update(places)

    def run(self) -> None:
        while not self._connections.stopping.wait(_TICK):
            with suppress(Unavailable):
                self.release_finished()
                self._inherited.update(
                    self._connections.query(lambda db: db.rows(_TAKE_OVER, [self._consumers, self._worker_id]))
                )
                for consumer in {consumer for consumer, *_ in self._inherited}:
                    self._copy_inherited(consumer)

    def release_finished(self) -> None:
        if finished := self._own.copy():
            finished -= {call.place for call in list(self._scheduler.held) if call.replay}
            self._execute(_RELEASE, finished)
            self._own.difference_update(finished)

    def _copy_inherited(self, consumer: str) -> None:
        topic, admin = self._names.work(consumer), self._connections.admin
        places = {place for place in self._inherited if place[0] == consumer}
        present = admin.partitions_of(topic)
        in_order = sorted(((topic, number), offset) for _, number, offset in places if (topic, number) in present)
        starts, ends = dict(reversed(in_order)), {partition: offset + 1 for partition, offset in in_order}
        for messages in admin.records(self._names.group(consumer), starts, ends):
            if self._connections.stopping.is_set():
                return
            wanted = (each for each in messages if (consumer, each.partition(), each.offset()) in places)
            self._connections.deliver([copy for each in wanted if (copy := _copy_of(each))])
        self._execute(_RELEASE, places)
        self._inherited -= places

    def _execute(self, sql: str, places: set[RecordPlace]) -> None:
        if places:
            columns = [self._worker_id, *map(list, zip(*places, strict=True))]
            self._connections.query(lambda session: session.execute(sql, columns))


def _copy_of(message: Message) -> Record | None:
    headers = [header for header in headers_of(message) if header != REPLAY]
    if headers.count(_DEATH) + 1 < _MOST_DEATHS:
        return Record(message.topic() or "", None, message.value() or b"", [*headers, _DEATH, REPLAY])
    run_id, step_id, _ = read_ids(headers)
    log.error("The step %s of %s is not replayed: %d workers have died with it.", step_id, run_id, _MOST_DEATHS)
    return None
