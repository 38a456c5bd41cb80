"""Which workers join a consumer's group, when there are more of them than partitions and their code differs.

Kafka would leave any of them without a partition, perhaps the only one that can serve some run. So each worker works
out the same seating from the heartbeats, and stays out of the group while it has no seat.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from fanfold_foundation import catalog
from fanfold_foundation.postgres import Session
from fanfold_schemas.routing import Offer, queue_parts

TURN_SECONDS = 5.0
"""With fewer partitions than kinds of code, those that have work take turns of this length."""

_CONTENDED = """
    SELECT c.name, c.partitions, ns.now(), jsonb_agg(jsonb_build_array(
        w.id, code, coalesce((s.value ->> 'needed_at')::float8, 0)) ORDER BY w.started_at, w.id)
    FROM ns.live_workers w, jsonb_each(w.serving) s JOIN ns.consumers c ON c.name = s.key,
         md5(concat(s.value -> 'versions', s.value -> 'trial', s.value -> 'only', w.source_deployed_at)) code
    WHERE c.name = ANY (%s) AND (SELECT count(*) FROM ns.live_workers) > (SELECT min(partitions) FROM ns.consumers)
    GROUP BY c.name HAVING count(*) > c.partitions AND count(DISTINCT code) > 1"""


class Contender(NamedTuple):
    worker: str
    code: str
    needed_at: float
    """When it last saw work in line that it could take."""


def seated(contenders: Sequence[Contender], partitions: int, now: float) -> list[str]:
    """`contenders` are in the order in which they started, so that a newcomer with the same code displaces nobody."""
    by_code: dict[str, list[Contender]] = {}
    for each in contenders:
        by_code.setdefault(each.code, []).append(each)
    groups = list(by_code.values())
    if len(groups) > partitions:
        busy = [group for group in groups if _needed_at(group) > now - TURN_SECONDS]
        turn = int(now // TURN_SECONDS) % len(busy) if busy else 0
        idle = sorted((group for group in groups if group not in busy), key=_needed_at, reverse=True)
        groups = [*busy[turn:], *busy[:turn], *idle]
    return [each.worker for rank in zip_longest(*groups) for each in rank if each][:partitions]


def _needed_at(group: list[Contender]) -> float:
    return max(each.needed_at for each in group)


class Seating:
    """One worker's seats."""

    def __init__(self, worker_id: str, offers: dict[str, Offer]) -> None:
        """`offers` is by consumer."""
        self.needed_at = dict.fromkeys(offers, 0.0)
        self._worker_id, self._offers = worker_id, offers

    def without_seat(self, session: Session) -> set[str]:
        """The consumers whose groups this worker must stay out of."""
        unseated = set()
        for consumer, partitions, now, rows in session.rows(_CONTENDED, [list(self._offers)]):
            contenders = [Contender(*row) for row in rows]
            if self._worker_id not in seated(contenders, partitions, now):
                unseated.add(consumer)
            if len({each.code for each in contenders}) > partitions and self._has_work(session, consumer):
                self.needed_at[consumer] = now
        return unseated

    def _has_work(self, session: Session, consumer: str) -> bool:
        sql = "SELECT DISTINCT queue FROM ns.visits WHERE queue > %s AND queue < %s"
        for (queue,) in session.rows(sql, [f"{consumer}/", f"{consumer}0"]):  # "0" follows "/"
            version, node, trial = queue_parts(queue)
            graph = catalog.graph_of_version(session, version)
            if graph and self._offers[consumer].obstacle(graph, node, trial) is None:
                return True
        return False
