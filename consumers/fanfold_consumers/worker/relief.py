"""Takes lost steps from outside their group, while that is stuck in a rebalance.

A rebalance waits for each dead member, and crashes tend to come together, so the steps of the first would wait for all.
The claims keep a step from running in two workers, and from running again when its group comes to read it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from confluent_kafka import Message

from fanfold_consumers.connections import Connections
from fanfold_consumers.worker.intake import Intake
from fanfold_schemas.errors import Unavailable
from fanfold_schemas.ids import parse_step_id, read_ids
from fanfold_topics.doorbell import Doorbell
from fanfold_topics.headers import headers_of

_TICK = 0.2
_MOST_WAITING = 1024


class Relief:
    """One client serves all of a worker's consumers, and only while one of them is stalled."""

    def __init__(self, intakes: Sequence[Intake], connections: Connections, on_change: Callable[[], None]) -> None:
        self._intakes, self._connections, self._on_change = intakes, connections, on_change
        self._waiting: dict[str, deque[Message]] = {}
        """By topic. A step is claimed only for a free slot, since another worker may have one sooner."""

    def run(self) -> None:
        stopping = self._connections.stopping
        while not stopping.wait(_TICK):
            if stalled := next((intake for intake in self._intakes if intake.is_stalled), None):
                with closing(Doorbell(self._connections.settings, stalled.group)) as bell:
                    while not stopping.is_set() and any(one.is_stalled or one.in_relief for one in self._intakes):
                        with suppress(Unavailable):  # the group's reader reports it
                            self._follow_stalls(bell)
                        self._relieve(bell.records(_TICK))

    def _follow_stalls(self, bell: Doorbell) -> None:
        admin = self._connections.admin
        for intake in sorted(self._intakes, key=lambda intake: intake.is_stalled):
            if (is_stalled := intake.is_stalled) == intake.in_relief or self._connections.stopping.is_set():
                continue
            positions = admin.positions(intake.group, admin.places([intake.topic])) if is_stalled else {}
            bell.watch({intake.topic: {number: offset for (_, number), offset in positions.items()}})
            self._waiting[intake.topic] = deque(maxlen=_MOST_WAITING)
            intake.in_relief = is_stalled
            self._on_change()

    def _relieve(self, messages: list[Message]) -> None:
        for message in messages:
            if (step := parse_step_id(read_ids(headers_of(message)).step_id)) and step.attempt > 1:
                self._waiting[message.topic() or ""].append(message)
        for intake in self._intakes:
            while intake.in_relief and intake.may_read() and intake.slots.free and self._waiting[intake.topic]:
                intake.relieve(self._waiting[intake.topic].popleft())
