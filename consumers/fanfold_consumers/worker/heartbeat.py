"""The worker's one heartbeat: it shows that the worker lives, releases claims, and learns what to stop."""

import json
import os
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence

from fanfold_consumers.step.services import Services
from fanfold_consumers.worker import claims, liveness
from fanfold_consumers.worker.claims import RecordClaim, StepRange
from fanfold_consumers.worker.intake import Intake
from fanfold_consumers.worker.restore_watch import RestoreWatch
from fanfold_consumers.worker.roster import Roster
from fanfold_consumers.worker.scheduler import Scheduler
from fanfold_consumers.worker.seats import Seating
from fanfold_foundation.postgres import Database, Session
from fanfold_schemas.routing import Offer

# An unchanged `serving` is left as it is, because a long one would be written to the log again at each beat.
_BEAT = """
    WITH beat AS (
        INSERT INTO ns.workers AS old (id, host, pid, expires_at, serving, source)
        VALUES (%s, %s, %s, ns.now() + %s, %s::jsonb, %s)
        ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at, beaten_at = excluded.beaten_at,
            steady_since = CASE WHEN 3 * (excluded.beaten_at - old.beaten_at) < old.expires_at - old.beaten_at
                                THEN old.steady_since ELSE excluded.beaten_at END,
            serving = CASE old.serving WHEN excluded.serving THEN old.serving ELSE excluded.serving END
    )
    SELECT name, paused OR step_out_until > ns.now(), xmin::text FROM ns.consumer_controls"""

_WORK = """
    WITH RECURSIVE queues (name) AS (
        SELECT min(queue) FROM ns.visits WHERE queue IS NOT NULL
        UNION ALL
        SELECT (SELECT min(queue) FROM ns.visits WHERE queue > name) FROM queues WHERE name IS NOT NULL
    )
    SELECT ARRAY(SELECT DISTINCT split_part(name, '/', 1) FROM queues WHERE name <> ''),
           ARRAY(SELECT DISTINCT consumer FROM ns.loads WHERE calls > 0)"""

_RECOMMIT_SECONDS = 10
_RELEASE_LIMIT = 100_000


class Heartbeat:
    def __init__(
        self,
        services: Services,
        database: Database,
        scheduler: Scheduler,
        released: deque[list[RecordClaim]],
        offers: dict[str, Offer],
        restores: RestoreWatch,
    ) -> None:
        """`offers` is by consumer."""
        self.intakes: Sequence[Intake] = ()
        self.roster: Roster | None = None
        self.beaten_at = 0.0
        self.soon = threading.Event()
        """Set it to have a beat at once."""
        self._services = services
        self._database = database
        self._scheduler = scheduler
        self._released = released
        self._unsettled: list[StepRange] = []
        self._controls: set[tuple[str, str]] = set()
        self._ending = False
        self._give_up_at = float("inf")
        self._recommit_at = time.monotonic() + _RECOMMIT_SECONDS
        self._seating = Seating(services.worker_id, offers)
        self._offers = offers
        self._last_serving: tuple[object, str] = None, ""
        self._restores = restores

    def run(self) -> None:
        while not self._ending:
            self.soon.wait(liveness.beat_seconds(self._services.settings))
            self.soon.clear()
            self.beat()
        self._database.patiently(self._last_beat, self._gives_up)

    def end(self, patience: float) -> None:
        """Makes `run` release the last claims, mark the worker stopped, and return."""
        self._give_up_at = time.monotonic() + patience
        self._ending = True
        self.soon.set()

    def _gives_up(self) -> bool:
        return time.monotonic() > self._give_up_at

    def beat(self) -> None:
        self._database.patiently(self._beat, self._gives_up)

    def _beat(self, session: Session) -> None:
        services = self._services
        serving = self._serving()
        row = [services.worker_id, socket.gethostname(), os.getpid(), services.settings.worker_timeout, serving]
        controls = session.rows(_BEAT, [*row, services.app.source])
        paused = {name for name, is_paused, _ in controls if is_paused}
        self.beaten_at = now = time.monotonic()
        unseated = self._seating.without_seat(session)
        for intake in self.intakes:
            intake.paused, intake.unseated = intake.consumer in paused, intake.consumer in unseated
        if self.roster and self.roster.has_dormant:
            self._tell_roster(session, self.roster, {(name, change) for name, _, change in controls})
        self._restores.check(session)
        self._fence(session)
        self._release(session)
        if now > self._recommit_at:
            self._recommit_at = now + _RECOMMIT_SECONDS
            for intake in self.intakes:
                intake.recommit = True

    def _tell_roster(self, session: Session, roster: Roster, controls: set[tuple[str, str]]) -> None:
        """A pause and its resume can both come between two beats, so any change of a consumer's control counts."""
        roster.queued, roster.in_flight = map(set, session.rows(_WORK)[0])
        for consumer, _ in controls - self._controls:
            roster.look_again(consumer)
        self._controls = controls

    def _serving(self) -> str:
        """As JSON. With hundreds of consumers, writing it anew would be most of a beat's work."""
        needed_at = self._seating.needed_at
        replays = Counter(call.slots.consumer for call in list(self._scheduler.held) if call.replay)
        rows = [
            (name := each.consumer, each.slots.count, each.partitions, each.in_relief, needed_at[name], replays[name])
            for each in self.intakes
            if not each.slots.closed
        ]
        if rows != self._last_serving[0]:
            serving = {
                consumer: {
                    "slots": slots,
                    "partitions": partitions,
                    "versions": {name: graph.version for name, graph in self._offers[consumer].graphs.items()},
                    "trial": self._offers[consumer].trial,
                    "code": self._services.app.code,
                    "needed_at": needed,
                    **({"only": sorted(only)} if (only := self._offers[consumer].only) else {}),
                    **({"in_relief": True} if in_relief else {}),
                    **({"replays": replaying} if replaying else {}),
                }
                for consumer, slots, partitions, in_relief, needed, replaying in rows
            }
            self._last_serving = rows, json.dumps(serving)
        return self._last_serving[1]

    def _fence(self, session: Session) -> None:
        held = [call for call in list(self._scheduler.held) if call.claim]
        if superseded := claims.superseded(session, [step for call in held for step in call.steps]):
            # In reverse, or each freed slot would start a call that is about to be dropped.
            for call in reversed(held):
                if superseded.issuperset(call.steps):
                    self._scheduler.drop(call)

    def _release(self, session: Session) -> None:
        while self._released and len(self._unsettled) < _RELEASE_LIMIT:
            for claim in self._released.popleft():
                claim.open_calls -= 1
                if claim.open_calls <= 0:
                    self._unsettled += claim.ranges
        self._unsettled = claims.release(session, self._services.worker_id, self._unsettled)

    def _last_beat(self, session: Session) -> None:
        self._release(session)
        while self._released:
            self._unsettled = []
            self._release(session)
        liveness.mark_stopped(session, self._services.worker_id)
