"""Notices that Postgres has gone back in time, and prepares its recovery.

Each of an orchestrator's transactions leaves a mark in Postgres, and the latest mark goes to Kafka with its offsets. A
mark that Kafka has and Postgres lacks shows that commits are gone, whether by a restore or by a failover.
"""

import time
from collections.abc import Iterator
from contextlib import suppress

from confluent_kafka import Message

from fanfold_foundation.postgres import Session
from fanfold_foundation.settings import Settings
from fanfold_orchestrator.store import doubts, restores
from fanfold_orchestrator.store.doubts import SentStep
from fanfold_orchestrator.store.registry import consumer_names
from fanfold_orchestrator.store.restores import Mark, Restore
from fanfold_schemas import limits, values
from fanfold_schemas.causes.servers import DatabaseRestored, NoSignOfRestore
from fanfold_schemas.envelopes import FACTS, WORK, Undecodable
from fanfold_schemas.errors import Refused
from fanfold_schemas.ids import parse_step_id, read_ids
from fanfold_topics.admin import Admin, Place
from fanfold_topics.headers import headers_of
from fanfold_topics.names import ORCHESTRATOR, Names
from fanfold_topics.positions import CommitNote
from fanfold_topics.ranges import read_range

CLOCK_SKEW_SECONDS = 60.0
"""Records are stamped by their producer's clock, and the backup by the database's."""
_LONGEST_LOSS_SECONDS = 365 * 86400.0


def witnessed_marks(admin: Admin, names: Names) -> set[Mark]:
    notes = map(CommitNote.decode, admin.commit_metadata(names.group(ORCHESTRATOR), admin.places(names.inbox)))
    return {note.mark for note in notes if note.mark}


def find_restore(session: Session, admin: Admin | None) -> DatabaseRestored | None:
    """It changes nothing. Without an `admin`, it finds only what an orchestrator has noticed."""
    if restore := restores.open_restore(session):
        return restore.cause
    if admin and restores.last_lost(session, witnessed_marks(admin, Names(session.namespace))):
        return DatabaseRestored(restores.backup_time(session))
    return None


def offsets_since(admin: Admin, ends: dict[Place, int], moment: float) -> dict[Place, int]:
    found = admin.offsets_at(ends, max(0, moment - CLOCK_SKEW_SECONDS))
    return {place: end if found[place] < 0 else found[place] for place, end in ends.items()}


def approve(
    session: Session, settings: Settings, admin: Admin, by: str, since: float | None = None, takes_in: bool = True
) -> Restore:
    """Note which steps may have run since the backup, and leave the rest to an orchestrator. It is safe to repeat.

    `session` must be the owner's. `since` is the time of the backup, for a restore that has left no sign.
    """
    names = Names(settings.namespace)
    lost_until = restores.last_lost(session, witnessed_marks(admin, names))
    if lost_until or since is not None:
        restores.note_restore(session, lost_until or 0, since and min(since, restores.backup_time(session)))
    if (restore := restores.open_restore(session)) is None:
        raise Refused(NoSignOfRestore())
    if restore.approved_by is not None:
        return restore
    topics = [name for name in admin.partition_counts() if name.startswith(names.work(""))]
    ends = admin.end_offsets(admin.places(topics))
    starts = offsets_since(admin, ends, restore.backup_at)
    for messages in read_range(settings, names.group("recovery"), starts, ends):
        if steps := [step for message in messages for step in _steps_in(message)]:
            doubts.doubt_sent(session, steps)
    doubts.doubt_running(session)
    has_gaps = _has_gaps(session, admin, names, starts)
    first_id = doubts.skip_ids(session, min(max(0, time.time() - restore.backup_at), _LONGEST_LOSS_SECONDS))
    session.execute(
        "UPDATE ns.restores SET approved_by = %s, takes_in = %s, has_gaps = %s, first_new_id = %s WHERE id = %s",
        [by, takes_in, has_gaps, first_id, restore.id],
    )
    return restore._replace(approved_by=by, takes_in=takes_in, has_gaps=has_gaps)


def _steps_in(message: Message) -> Iterator[SentStep]:
    """None for a record that no worker would run, or whose run makes no effects."""
    run_id = read_ids(headers_of(message)).run_id
    with suppress(Undecodable, ValueError, AttributeError):
        work = WORK.decode(message.value() or b"")
        facts = values.parse(work["arguments"].get(FACTS, b"{}"))
        root, node = limits.bounded(str(facts.get("root", run_id)), 400), limits.bounded(work["node"], 400)
        for step in work["steps"] if run_id and not facts.get("shadow") else ():
            if (ref := parse_step_id(step["step_id"])) and "\0" not in step["key"]:
                yield SentStep(run_id, root, work["generation"], node, *ref, step["key"][: limits.KEY_CHARS])


def _has_gaps(session: Session, admin: Admin, names: Names, starts: dict[Place, int]) -> bool:
    """Whether work that was sent since the backup may have expired, or gone with its topic."""
    expected = {names.work(name) for name in consumer_names(session) if name != ORCHESTRATOR}
    ids = admin.topic_ids({topic for topic, _ in starts})
    sql = "SELECT topic, partition, topic_id, position FROM ns.group_positions WHERE topic = ANY (%s)"
    saved = session.rows(sql, [list(expected)])
    if expected - ids.keys() or any(ids[topic] != topic_id for topic, _, topic_id, _ in saved):
        return True
    read = {(topic, partition): position for topic, partition, _, position in saved}
    return any(read.get(place, 0) < first >= starts[place] for place, first in admin.first_offsets(starts).items())
