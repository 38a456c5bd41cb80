"""Keeps each `triage` group at its consumer's oldest open letter, so that Kafka's lag monitors see DLQ lag."""

import logging
import math
import time

from confluent_kafka import TopicPartition

from fanfold_foundation.failures import is_passing
from fanfold_foundation.postgres import Session
from fanfold_orchestrator.store.registry import consumer_names
from fanfold_orchestrator.store.sweeps import oldest_open_letters
from fanfold_schemas.errors import Unavailable
from fanfold_topics.admin import Admin
from fanfold_topics.names import Names

log = logging.getLogger("fanfold.orchestrator")

_GROUPS_AT_A_TIME = 8
"""Each takes a Kafka client of its own."""
_NEVER = (-1, -math.inf)


class TriageGroups:
    def __init__(self, admin: Admin, names: Names) -> None:
        self._admin, self._names = admin, names
        self._committed: dict[str, tuple[int, float]] = {}

    def update(self, session: Session, verify: bool) -> bool:
        """False if more is to be done, or a letter is still on its way to Kafka. `verify` mends what others moved."""
        # A topic that is missing has no lag to show. Whoever writes to it reports that.
        topics = self._admin.partition_counts()
        places = {name: (topic, 0) for name in consumer_names(session) if (topic := self._names.dlq(name)) in topics}
        self._committed = {name: known for name, known in self._committed.items() if name in places}
        # The ends first: a letter written after this lies beyond them.
        ends = self._admin.end_offsets(places.values())
        oldest = oldest_open_letters(session)
        offsets = {name: offset for name, place in places.items() if (offset := oldest.get(name, ends[place])) >= 0}
        known = {name: self._committed.get(name, _NEVER) for name in offsets}
        moved = {name for name, offset in offsets.items() if offset != known[name][0]}
        urgent = {name for name in moved if ends[places[name]]}  # an empty topic has no lag to show
        due = sorted(offsets if verify else moved, key=lambda name: (name not in urgent, known[name][1]))
        failure = None
        for name in due[:_GROUPS_AT_A_TIME]:
            # Moving it to where it is also keeps Kafka from forgetting the offset of a group without members.
            try:
                self._admin.move(self._names.triage_group(name), {places[name]: offsets[name]})
                self._committed[name] = offsets[name], time.monotonic()
            except Unavailable as error:
                if is_passing(error):
                    raise
                failure, self._committed[name] = error, (-1, time.monotonic())
        if failure:
            raise failure
        return len(urgent) <= _GROUPS_AT_A_TIME and -1 not in oldest.values()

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
