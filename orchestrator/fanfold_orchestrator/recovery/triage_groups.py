"""Keeps each `triage` group at its consumer's oldest open letter, so that Kafka's lag monitors see DLQ lag."""

import logging
import time

from confluent_kafka import TopicPartition

from fanfold_foundation.postgres import Session
from fanfold_orchestrator.store.registry import consumer_names
from fanfold_orchestrator.store.sweeps import oldest_open_letters
from fanfold_topics.admin import Admin
from fanfold_topics.names import Names

log = logging.getLogger("fanfold.orchestrator")

# Kafka forgets the offsets of a group without members some days after its last commit.
_RECOMMIT_SECONDS = 600


class TriageGroups:
    def __init__(self, admin: Admin, names: Names) -> None:
        self._admin, self._names = admin, names
        self._committed: dict[str, tuple[int, float]] = {}

    def update(self, session: Session, verify: bool) -> bool:
        """False if a letter is still on its way to Kafka. With `verify`, mend what others may have moved."""
        places = {name: (self._names.dlq(name), 0) for name in consumer_names(session)}
        # The ends first: a letter written after this lies beyond them.
        ends = self._admin.end_offsets(places.values())
        oldest = oldest_open_letters(session)
        for name, place in places.items():
            offset, group = oldest.get(name, ends[place]), self._names.triage_group(name)
            last, at = self._committed.get(name, (-1, 0.0))
            if verify and offset == last:
                last = self._admin.committed(group, [place]).get(place, -1)
            if offset >= 0 and (offset != last or time.monotonic() - at > _RECOMMIT_SECONDS):
                self._admin.move(group, {place: offset})
                self._committed[name] = offset, time.monotonic()
        return -1 not in oldest.values()

    def trim(self, retention: float) -> None:
        """DLQ topics have no time limit, for the sake of open letters. Closed ones expire here, as on other topics."""
        cursors = {(self._names.dlq(name), 0): offset for name, (offset, _) in self._committed.items()}
        first = self._admin.first_offsets(cursors)
        recent = self._admin.offsets_at(cursors, time.time() - retention)
        keep_from = {place: min(at, recent[place]) if recent[place] >= 0 else at for place, at in cursors.items()}
        if due := [TopicPartition(*place, offset) for place, offset in keep_from.items() if offset > first[place]]:
            for place, deletion in self._admin.client.delete_records(due, request_timeout=3).items():
                if error := deletion.exception():
                    log.warning("Closed letters stay on %s, because Kafka did not delete them: %s", place.topic, error)
