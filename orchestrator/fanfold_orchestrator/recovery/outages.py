"""The stretches of time in which a step could not be expected to answer, or a worker to show that it lives."""

import math

_RECONNECT_SECONDS = 2.0
_REMEMBERED = 100


class Outages:
    def __init__(self, worker_timeout: float) -> None:
        self.spans: list[tuple[float, float]] = []
        """In order, and apart. Deadlines stand still during them."""
        self._grace = (-math.inf, -math.inf)
        """The last stretch in which a heartbeat may not have got through."""
        self._worker_timeout = worker_timeout

    def begin(self, now: float, postgres_started_at: float) -> None:
        """Nothing is known of the time before, except when Postgres last started."""
        self._grace = (0.0, max(now + 1, postgres_started_at + self._worker_timeout))
        self.spans = [self._grace]

    def lease_cutoff(self, now: float) -> float:
        """A worker whose lease ran out before this is dead. An outage excuses none that was dead when it began."""
        start, end = self._grace
        return min(start, now) if now <= end else now

    def note(self, start: float, end: float, of_heartbeats: bool) -> None:
        # The longer it lasted, the further the others have backed off. A fixed grace would let blips add up to forever.
        end += min(self._worker_timeout, _RECONNECT_SECONDS + end - start)
        if of_heartbeats:
            began, until = self._grace
            self._grace = (min(began, start) if start <= until else start, max(until, end))
        while self.spans and self.spans[-1][1] >= start:
            earlier = self.spans.pop()
            start, end = min(start, earlier[0]), max(end, earlier[1])
        self.spans.append((start, end))
        if len(self.spans) > _REMEMBERED:
            self.spans[:2] = [(self.spans[0][0], self.spans[1][1])]
