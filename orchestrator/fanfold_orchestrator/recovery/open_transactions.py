"""What an open Kafka transaction keeps the orchestrator from reading. Only the runs that it concerns wait for it."""

import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from fanfold_foundation.fault_log import FaultLog, FaultSet, FaultSite
from fanfold_foundation.settings import Settings
from fanfold_orchestrator.core.messages import CommandMessage, interpret
from fanfold_orchestrator.core.rules.deferrals import run_needed_by
from fanfold_schemas.causes.faults import TransactionOpen
from fanfold_schemas.errors import Unavailable
from fanfold_schemas.ids import read_ids
from fanfold_topics.admin import Admin, Place
from fanfold_topics.config import make_client
from fanfold_topics.headers import headers_of
from fanfold_topics.names import ORCHESTRATOR, Names
from fanfold_topics.reader import origin

_READING_SECONDS = 3.0


def readable_ends(admin: Admin, topics: Iterable[str]) -> tuple[dict[Place, int], dict[Place, int]]:
    """How far each partition can be read now, and the true ends of those that a transaction holds back."""
    places = admin.places(topics)
    written = admin.written_offsets(places)
    readable = admin.end_offsets(places)
    return readable, {place: end for place, end in written.items() if readable[place] < end}


class TransactionWatch:
    """Shows a transaction that is open at two calls in a row."""

    def __init__(self, admin: Admin, names: Names, faults: FaultLog) -> None:
        self._admin, self._names, self._shown = admin, names, FaultSet(faults)
        self._seen: set[TransactionOpen] = set()

    def look(self) -> None:
        readable, held = readable_ends(self._admin, self._names.inbox)
        earlier, self._seen = self._seen, {TransactionOpen(*place, readable[place]) for place in held}
        self._shown.update({FaultSite(f"unblock {one.topic} {one.partition}"): one for one in earlier & self._seen})


@dataclass
class _Stretch:
    cause: TransactionOpen
    next_offset: int
    run_ids: set[str] = field(default_factory=set)


class HeldBackRuns:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._names = settings, Names(settings.namespace)
        self._stretches: dict[Place, _Stretch] = {}

    def find(
        self, readable: Mapping[Place, int], held: Mapping[Place, int], token_secret: bytes
    ) -> dict[str, TransactionOpen]:
        """The runs that are named by a record in or behind an open transaction."""
        old, self._stretches = self._stretches, {}
        for place, end in held.items():
            cause = TransactionOpen(*place, readable[place])
            stretch = old[place] if place in old and old[place].cause == cause else _Stretch(cause, cause.offset)
            self._stretches[place] = stretch
            if stretch.next_offset < end:
                self._read_on(place, stretch, end, token_secret)
        return {run_id: stretch.cause for stretch in self._stretches.values() for run_id in stretch.run_ids}

    def _read_on(self, place: Place, stretch: _Stretch, end: int, token_secret: bytes) -> None:
        required = {
            "group.id": self._names.group(ORCHESTRATOR),  # which it neither joins nor commits for
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "auto.offset.reset": "earliest",
            "isolation.level": "read_uncommitted",
        }
        deadline = time.monotonic() + _READING_SECONDS
        with closing(make_client(Consumer, self._settings, {"fetch.wait.max.ms": 10}, required)) as client:
            client.assign([TopicPartition(*place, stretch.next_offset)])
            while stretch.next_offset < end:
                if time.monotonic() > deadline:
                    raise Unavailable(stretch.cause)
                if (record := client.poll(0.1)) is None:
                    continue
                if not (error := record.error()):
                    stretch.run_ids.add(self._run_of(record, token_secret))
                    stretch.next_offset = (record.offset() or 0) + 1
                elif error.code() == KafkaError._PARTITION_EOF:
                    stretch.next_offset = end

    def _run_of(self, record: Message, token_secret: bytes) -> str:
        ids = read_ids(headers_of(record))
        if record.topic() == self._names.results:
            return ids.run_id
        message = interpret(self._names, record.topic() or "", ids, origin(record), record.value() or b"")
        needed = run_needed_by(token_secret, message.command.body) if isinstance(message, CommandMessage) else None
        return needed or message.ids.run_id
