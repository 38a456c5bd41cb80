"""Reading topics as a member of a group. One thread uses a reader."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from fanfold_foundation.failures import is_passing
from fanfold_foundation.settings import Settings
from fanfold_schemas.errors import Cause, Unavailable
from fanfold_topics.config import make_client
from fanfold_topics.group_offsets import Place, through_elections
from fanfold_topics.obstacles import obstacle
from fanfold_topics.positions import CommitNote, SavedPositions
from fanfold_topics.relief_reader import ReliefReader
from fanfold_topics.siding import Siding
from fanfold_topics.topic_watch import TopicWatch

log = logging.getLogger("fanfold.kafka")

# The classic protocol, because there the client chooses how soon a dead member's partitions move.
_DEFAULTS = {
    "session.timeout.ms": 6000,
    "heartbeat.interval.ms": 1000,
    "fetch.queue.backoff.ms": 10,
    "receive.message.max.bytes": 2**31 - 1,  # also the most that a batch may unpack to
    "queued.max.messages.kbytes": 16384,
    "topic.metadata.refresh.interval.ms": 30_000,
}
_UNREADABLE = (KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG, KafkaError._NOT_IMPLEMENTED)
_LOOK_UP_SECONDS = 5.0
_SAVE_SECONDS = 2.0
_LEAVE_SECONDS = 2.0


def origin(message: Message) -> str:
    return f"{message.topic()}:{message.partition()}:{message.offset()}"


def why_unreadable(message: Message) -> str | None:
    """For what a reader returns in place of a record that the client cannot unpack. Its value means nothing."""
    error = message.error()
    return f"The record's batch cannot be unpacked, and is left on its topic: {error.str()}" if error else None


class Reader:
    """Offsets move only by `commit`, which covers all that `read` has returned."""

    def __init__(
        self,
        settings: Settings,
        group: str,
        topics: Sequence[str],
        on_assignment: Callable[[list[int]], None] = lambda partitions: None,
        start: str = "earliest",
        siblings: int = 1,
        saved: SavedPositions | None = None,
        watch: TopicWatch | None = None,
        on_refusal: Callable[[str, Cause], None] | None = None,
        tuning: Mapping[str, int] = {},
        repeatable: Sequence[Place] = (),
        gives_way: str | None = None,
    ) -> None:
        """`siblings` is how many readers the process has, this one included. `tuning` is for librdkafka.

        `on_refusal` hears of each topic that cannot be read. Without it, `read` raises `Unavailable`.
        The records of `repeatable` places may be handled twice, so they are read during a long rebalance too.
        When more has arrived than one read takes, the records of the topic that `gives_way` go after the others.
        """
        self._siding = Siding(gives_way)
        self._relief = ReliefReader(settings, group, repeatable)
        self._relief.stand_by()
        self._topics, self._on_refusal = topics, on_refusal
        self.mark: tuple[str, float] | None = None
        """It goes with each commit, in the `CommitNote`."""
        # Data ends a fetch at once. An empty one delays a new assignment if it is long, and costs CPU if it is short.
        fetch_wait_ms = min(500, max(100, 30 * siblings))
        self._on_assignment = on_assignment
        self._assigned: list[TopicPartition] = []
        self._assigned_places: set[Place] = set()
        self._read: list[Message] = []
        self.committed: dict[Place, int] = {}
        """For each assigned place that has an offset: the one that it began with, or was last given."""
        self._lost_at: dict[Place, float] = {}
        self._saved, self._save_at, self._watch = saved, 0.0, watch
        self._paused = False
        self._skipping: dict[Place, tuple[int, int]] = {}
        """For a batch that cannot be unpacked: its first offset, and the first that may lie beyond it."""
        self._client = make_client(
            confluent_kafka.Consumer,
            settings,
            _DEFAULTS | {"fetch.wait.max.ms": fetch_wait_ms, **tuning},
            {"group.id": group, "enable.auto.commit": False, "auto.offset.reset": start},
        )
        self._client.subscribe(list(topics), on_assign=self._assign, on_revoke=self._revoke, on_lost=self._lose)

    def read(self, limit: int, timeout: float) -> list[Message]:
        """Wait up to `timeout` for one record, then take whatever else has arrived."""
        if self._saved and (now := time.monotonic()) > self._save_at:
            self._save_at = now + _SAVE_SECONDS
            self._saved.save()
        for topic in self._watch.remade() if self._watch else ():
            self._give_up(topic)
        siding = self._siding
        wanted = max(1, siding.room_for_others(limit))
        taken = self._take(wanted, 0 if siding else timeout)
        if not (siding or (siding.topic and len(taken) == limit)):
            return taken
        others = siding.divert(taken)
        while (
            len(taken) == wanted and not siding.is_full and (wanted := siding.room_for_others(limit) - len(others)) > 0
        ):
            others += siding.divert(taken := self._take(wanted, 0))
        return siding.release(max(1, limit - len(others))) + others

    def _take(self, limit: int, timeout: float) -> list[Message]:
        first = self._client.poll(timeout)
        if first is None:
            return self._relief.read(limit)
        self._read = [first]
        # A rebalance during this call empties `_read`: those records will be read again by their next owner.
        rest = self._client.consume(limit - 1, 0) if limit > 1 else []
        # If it also ends during the call, `rest` may be from the new assignment, and the next commit covers that.
        messages, self._read = [*self._read, *rest] if self._read or self._assigned else [], []
        for message in messages:
            if message.error():
                stepped: set[Place] = set()
                return [message for message in messages if self._is_record(message, stepped)]
        return messages

    def _is_record(self, message: Message, stepped: set[Place]) -> bool:
        error = message.error()
        if error is None:
            return True
        if error.code() in _UNREADABLE and (first := message.offset()) is not None:
            place = message.topic() or "", message.partition() or 0
            if place in stepped:  # it is about the same fetch
                return False
            stepped.add(place)
            return self._step_over(place, first)
        if is_passing(error):
            log.warning("Kafka: %s", error.str())
            return False
        topic = message.topic() or self._topics[-1]
        self._refuse(topic, error)
        return False

    def _refuse(self, topic: str, error: KafkaError) -> None:
        cause = obstacle(topic, "read", error)
        if self._on_refusal is None:
            raise Unavailable(cause) from KafkaException(error)
        self._on_refusal(topic, cause)

    def _give_up(self, topic: str) -> None:
        """The client may never notice that a topic was made again. A new reader must read that from its start."""
        beginnings = {(each.topic, each.partition): 0 for each in self._assigned if each.topic == topic}
        self._assigned = [each for each in self._assigned if each.topic != topic]
        self._lost_at |= dict.fromkeys(beginnings, time.time())
        self.committed |= beginnings  # closing commits them
        self._refuse(topic, KafkaError(KafkaError.UNKNOWN_TOPIC_OR_PART))

    def _step_over(self, place: Place, first: int) -> bool:
        """Whether the batch is new. Nothing tells where it ends, so each of its offsets is tried in turn."""
        known, offset = self._skipping.get(place, (-1, 0))
        offset = (offset if known == first else max(first, self.committed.get(place, 0))) + 1
        with suppress(KafkaException):  # in a rebalance
            self._client.seek(TopicPartition(*place, offset))
            self._skipping[place] = first, offset
        return known != first

    @property
    def is_stalled(self) -> bool:
        """Whether a rebalance has gone on for longer than one among live members would."""
        return self._relief.is_due

    def owns(self, places: Sequence[Place]) -> bool:
        """Whether all of them are assigned to it."""
        return self._assigned_places.issuperset(places)

    def is_replayed(self, message: Message) -> bool:
        """Of a record that has been handled before: false if it has come again only because offsets were lost."""
        place = message.topic() or "", message.partition() or 0
        is_behind = (message.offset() or 0) < self.committed.get(place, 0)
        return not is_behind and message.timestamp()[1] > 1000 * self._lost_at.get(place, -1)

    def commit(self, wait: bool = False) -> None:
        """The offsets are committed once more before their partitions are given up."""
        moved, waiting = {}, self._siding.first_offsets()
        for position in self._client.position(self._assigned):
            place = position.topic, position.partition
            if position.offset < 0 and place in self._skipping:
                position.offset = self._skipping[place][1]
            if place in waiting:
                position.offset = min(position.offset, waiting[place])
            if position.offset >= 0 and position.offset != (before := self.committed.get(place, 0)):
                moved[place] = position.offset
                if position.offset < before:  # the offset was out of range, as when Kafka has lost records
                    self._lost_at[place] = time.time()
        if moved:
            self._client.commit(offsets=self._noted(moved), asynchronous=not wait)  # type: ignore[call-overload]
            self.committed.update(moved)
            if self._saved:
                self._saved.note(moved, self._topic_ids)

    def recommit(self) -> None:
        """Commit again, in case an outage swallowed a commit."""
        self.commit()
        if self.committed:
            self._client.commit(offsets=self._noted(self.committed), asynchronous=True)

    @property
    def _topic_ids(self) -> Mapping[str, str]:
        return self._watch.ids if self._watch else {}

    def _noted(self, offsets: dict[Place, int]) -> list[TopicPartition]:
        ids = self._topic_ids
        return [
            TopicPartition(
                *place, offset, CommitNote(self._lost_at.get(place, 0), self.mark, ids.get(place[0])).encode()
            )
            for place, offset in offsets.items()
        ]

    def pause(self, paused: bool) -> None:
        """Stop fetching without leaving the group. `read` must still be called."""
        if paused != self._paused:
            self._paused = paused
            if paused:
                self._client.pause(self._assigned)
                return
            self._client.resume(self._assigned)
            for place in self._client.position(self._assigned):
                if place.offset >= 0:
                    with suppress(KafkaException):
                        self._client.seek(place)  # or the first fetch comes up to a second late

    def _assign(self, client: confluent_kafka.Consumer, partitions: list[TopicPartition]) -> None:
        self._relief.stand_down()
        client.assign(self._starts(client, partitions))
        (client.pause if self._paused else client.resume)(partitions)
        self._assigned = [TopicPartition(place.topic, place.partition) for place in partitions]
        self._assigned_places = {(place.topic, place.partition) for place in partitions}
        self._on_assignment([place.partition for place in partitions])

    def _starts(self, client: confluent_kafka.Consumer, partitions: list[TopicPartition]) -> list[TopicPartition]:
        """Each with Kafka's offset, or else the saved one. Without either, the client finds out for itself."""
        starts = {(each.topic, each.partition): each for each in partitions}
        self._lost_at, missing = dict.fromkeys(starts, time.time()), []
        notes: dict[Place, CommitNote] = {}
        with suppress(KafkaException):
            for found in through_elections(lambda timeout: client.committed(partitions, timeout), _LOOK_UP_SECONDS):
                place = found.topic, found.partition
                if found.offset >= 0:
                    starts[place], self.committed[place] = found, found.offset
                    notes[place] = CommitNote.decode(found.metadata)
                elif not found.error:
                    missing.append(place)
        read_from = {place: note.topic_id for place, note in notes.items() if note.topic_id}
        if self._watch:
            self._watch.begin({topic for topic, _ in starts}, {place[0]: each for place, each in read_from.items()})
        # These were committed by a reader that had not noticed that its topic was made again.
        stale = {place: 0 for place, each in read_from.items() if self._topic_ids.get(place[0], each) != each}
        self._lost_at |= {place: note.lost_at for place, note in notes.items() if place not in stale}
        if recalled := stale | (self._saved.starts(missing, self._topic_ids) if self._saved else {}):
            starts.update({place: TopicPartition(*place, offset) for place, offset in recalled.items()})
            self.committed.update(recalled)
            client.commit(offsets=self._noted(recalled), asynchronous=True)
        if self._saved:
            self._saved.note(self.committed, self._topic_ids)
            self._save_at = 0.0
        return list(starts.values())

    def _revoke(self, client: confluent_kafka.Consumer, partitions: list[TopicPartition]) -> None:
        if self.committed:
            with suppress(KafkaException):  # then they are read again, which is harmless
                client.commit(offsets=self._noted(self.committed), asynchronous=False)
        self._lose(client, partitions)

    def _lose(self, _client: confluent_kafka.Consumer, _partitions: list[TopicPartition]) -> None:
        self._assigned, self._assigned_places, self._read = [], set(), []
        self.committed.clear()
        self._skipping.clear()
        self._siding.clear()
        self._relief.stand_by()
        self._on_assignment([])

    def _leave(self) -> None:
        """A client that is closed with a rebalance pending can hang in it for ever, and with the GIL."""
        until = time.monotonic() + _LEAVE_SECONDS
        with suppress(KafkaException):
            self._client.unsubscribe()
            while (self._client.poll(0.002) is not None or self._assigned_places) and time.monotonic() < until:
                pass

    def close(self) -> None:
        self._leave()
        self._client.close()
        self._relief.close()
        if self._saved:
            with suppress(Unavailable):
                self._saved.save()
