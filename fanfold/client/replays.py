"""Moving a consumer's offsets back, while its workers step out of their groups."""

import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from fanfold.client.backend import Backend, new_command
from fanfold.client.control import require_consumer
from fanfold.client.operation import Operation, poll_intervals
from fanfold.queries.filters import epoch
from fanfold_foundation.postgres import Session
from fanfold_schemas.commands import ControlConsumer
from fanfold_schemas.errors import Refused, Unavailable
from fanfold_topics.admin import Admin
from fanfold_topics.positions import known_positions

Target = str | int | datetime | timedelta
"""`"earliest"`, an offset, or a time: a `datetime`, ISO 8601, or how long ago."""


@dataclass(frozen=True)
class PartitionMove:
    """How far a replay moves one partition's offset back."""

    group: str
    """The Kafka group whose offset moves."""
    topic: str
    """The topic that the group reads."""
    partition: int
    """The partition's number."""
    position: int
    """The offset before the move."""
    target: int
    """The offset after the move."""
    expired: int
    """How many records were asked for and are gone. For a replay to a time, this is an upper bound."""


@dataclass(frozen=True)
class ReplayReport:
    """What a replay reads again."""

    consumer: str
    """The consumer's name."""
    dry_run: bool
    """Whether no offset was really moved."""
    records: int
    """How many records are read again."""
    expired: int
    """How many records were asked for and are gone."""
    partitions: list[PartitionMove]
    """The move in each partition."""


def replay(
    backend: Backend, consumer: str, to: Target, *, dry_run: bool = False, by: str | None = None, why: str = ""
) -> Operation[ReplayReport]:
    """Have a consumer read its records again. Offsets only move back, so nothing is skipped.

    `to` is `"earliest"`, an offset, or a time: a `datetime`, ISO 8601 text, or how long ago. `dry_run` only reports.
    """
    where = _parsed(to)
    topics = yield from backend.read(lambda session: _groups(backend, session, consumer))
    moves = yield from backend.read(partial(_plan, backend.admin, topics, where))
    if not dry_run and any(move.target < move.position for move in moves):
        # The step out ends by itself, in case this process dies.
        out = new_command(ControlConsumer(consumer=consumer, step_out_seconds=2 * backend.patience), by, why)
        back = new_command(ControlConsumer(consumer=consumer, step_out_seconds=0), by, why)
        try:
            yield from backend.ask(out)
            moves = yield from _move_when_empty(backend, topics, where)
        except BaseException:
            with suppress(Unavailable):
                backend.producer.deliver([backend.record(back)], timeout=5)
            raise
        yield from backend.ask(back)
    records = sum(move.position - move.target for move in moves)
    return ReplayReport(consumer, dry_run, records, sum(move.expired for move in moves), moves)


def _parsed(to: Target) -> int | datetime:
    if to == "earliest":
        return 0
    if isinstance(to, int) or (isinstance(to, str) and to.isdecimal()):
        if int(to) >= 0:
            return int(to)
    else:
        with suppress(Refused):
            return datetime.fromtimestamp(max(0, epoch(to) or 0)).astimezone()
    raise Refused(f"Cannot replay to {to!r}. Give 'earliest', an offset, how long ago ('2h') or an ISO 8601 time.")


def _groups(backend: Backend, session: Session, consumer: str) -> dict[str, str]:
    """The topic that each group reads. A subscriber's work is made from its subscriptions, so those are replayed."""
    require_consumer(session, consumer)
    names = backend.names
    subscriptions = session.rows("SELECT name, topic FROM ns.subscriptions WHERE consumer = %s ORDER BY 1", [consumer])
    topics = {names.subscription_group(name): topic for name, topic in subscriptions}
    return topics or {names.group(consumer): names.work(consumer)}


def _plan(admin: Admin, topics: dict[str, str], where: int | datetime, session: Session) -> list[PartitionMove]:
    moves = []
    for group, topic in topics.items():
        places = admin.places([topic])
        first, known = admin.first_offsets(places), known_positions(session, admin, group, places)
        positions = {place: max(offset, known.get(place, 0)) for place, offset in first.items()}
        timed = admin.offsets_at(places, where.timestamp()) if isinstance(where, datetime) else {}
        for place in places:
            if isinstance(where, int):
                wanted = where
            else:
                wanted = positions[place] if timed[place] < 0 else 0 if timed[place] == first[place] else timed[place]
            target = min(max(wanted, first[place]), positions[place])
            moves.append(PartitionMove(group, *place, positions[place], target, max(0, first[place] - wanted)))
    return moves


def _move_when_empty(backend: Backend, topics: dict[str, str], where: int | datetime) -> Operation[list[PartitionMove]]:
    admin, deadline, schedule = backend.admin, time.monotonic() + backend.patience, poll_intervals()
    while busy := [group for group in topics if admin.member_count(group)]:
        if time.monotonic() > deadline:
            raise Unavailable(
                f"The group {busy[0]} still has members after {backend.patience:g} s, so nothing was moved. "
                "Only Fanfold's workers step out by themselves: stop any others, then try again."
            )
        yield max(next(schedule), 0.02)
    moves = yield from backend.read(partial(_plan, admin, topics, where))
    for group in topics:
        if offsets := {(m.topic, m.partition): m.target for m in moves if m.group == group and m.target < m.position}:
            admin.move(group, offsets)
    return moves
