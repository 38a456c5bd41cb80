"""The person on call: approves each wait once, and settles effects in doubt from the receiver's log."""

import contextlib
import threading
import time
from collections import Counter, defaultdict

from chaos.jobs import approval_of
from chaos.outside import receipt
from fanfold_schemas.errors import Refused

_IN_TRANSIT_SECONDS = 5
"""A worker that has been awake for this long has sent any call that it was about to."""

_OPEN_WAITS = "SELECT run_id, node FROM ns.visits WHERE kind = 'wait' AND state = 'open' AND node <> 'rest'"


class Operator:
    def __init__(self, cluster, client, outside, workers, threads):
        self.done = Counter()
        self._cluster, self._client, self._outside = cluster, client, outside
        self._workers, self._threads = workers, threads
        self._approved, self._under_way = set(), set()
        self._doubts = defaultdict(lambda: (time.time(), set(workers)))
        """For each call in doubt: since when, and the workers that may still be about to send it."""
        self._lock = threading.Lock()

    def work(self):
        while not self._threads.closing.wait(0.5):
            for wait in self._cluster.sql(_OPEN_WAITS):
                if (place := (wait["run_id"], wait["node"])) not in self._approved:
                    self._approved.add(place)
                    self._act("approved", self._client.signal, *place, approval_of(wait["run_id"]))
            # One that was under way at any time during the look may have changed since.
            busy = set(self._under_way)
            for effect in self._client.effects(needs_person=True):
                if effect.id not in busy:
                    self._settle(effect)

    def _settle(self, effect):
        [subject] = effect.arguments.values()
        if self._outside.calls.get((effect.name, subject)):
            self._act("found made", self._client.resolve_effect, effect.id, "made", receipt(effect.name, subject))
            return
        since, unsure = self._doubts[effect.id, effect.claimed_at]
        unsure -= {one for one in unsure if time.time() - max(since, one.awake_since) > _IN_TRANSIT_SECONDS}
        if not unsure:
            self._act("found not made", self._client.resolve_effect, effect.id, "not_made")

    def _act(self, deed, action, subject, *arguments):
        def act():
            with contextlib.suppress(Refused):  # it has changed since we looked
                action(subject, *arguments)
                with self._lock:
                    self.done[deed] += 1
            self._under_way.discard(subject)

        self._under_way.add(subject)
        self._threads.start(act)
