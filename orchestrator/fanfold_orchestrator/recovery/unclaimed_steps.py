"""Finds the steps that nobody has claimed, although their consumer's group has read past them."""

from collections import deque
from collections.abc import Mapping

from fanfold_foundation.failures import is_passing, kafka_error
from fanfold_foundation.fault_log import FaultLog, FaultSite
from fanfold_orchestrator.core.messages import StepLost
from fanfold_schemas.errors import Unavailable
from fanfold_topics.admin import Admin, Place
from fanfold_topics.names import Names
from fanfold_topics.obstacles import obstacle

_GROUPS_AT_A_TIME = 8
"""Each takes a Kafka client of its own."""


class UnclaimedSteps:
    """It asks about each consumer's topic and group, any of which may have a fault, so timers do not wait for it."""

    def __init__(self, admin: Admin, names: Names, faults: FaultLog) -> None:
        self.by_consumer: Mapping[str, Mapping[int, set[StepLost]]] = {}
        """And then by partition. Another thread sets it to those that have been published and are unclaimed."""
        self.passed: deque[set[StepLost]] = deque()
        """For that thread to take. A worker claims before it commits, so it must then look at the claims again."""
        self._admin, self._names, self._faults = admin, names, faults
        self._marks: dict[str, dict[Place, tuple[int, set[StepLost]]]] = {}
        """By consumer and partition: an end offset, and the unclaimed steps that had been published before it."""
        self._last = ""

    def look(self) -> None:
        unclaimed = self.by_consumer
        self._marks = {consumer: marks for consumer, marks in self._marks.items() if consumer in unclaimed}
        for consumer in sorted(unclaimed, key=lambda name: (name <= self._last, name))[:_GROUPS_AT_A_TIME]:
            self._last, topic = consumer, self._names.work(consumer)
            site = FaultSite(f"watch {topic}", consumer)
            try:
                self._look_at(consumer, {(topic, number): steps for number, steps in unclaimed[consumer].items()})
            except Unavailable as error:
                if is_passing(error) or not (refusal := kafka_error(error)):
                    raise
                self._marks.pop(consumer, None)
                self._faults.report(site, obstacle(topic, "read", refusal))
            else:
                self._faults.clear(site)

    def _look_at(self, consumer: str, unclaimed: dict[Place, set[StepLost]]) -> None:
        # A topic that was made again may have fewer partitions, and its offsets start again.
        topic = self._names.work(consumer)
        present = self._admin.partitions_of(topic)
        self.passed.extend(steps for place, steps in unclaimed.items() if place not in present)
        ends, old = self._admin.end_offsets(unclaimed.keys() & present), self._marks.get(consumer, {})
        marks = {
            place: old[place] if place in old and old[place][0] <= end else (end, unclaimed[place])
            for place, end in ends.items()
        }
        for place, position in self._admin.positions(self._names.group(consumer), list(marks)).items():
            if position >= marks[place][0]:
                self.passed.append(marks.pop(place)[1])
        self._marks[consumer] = marks
