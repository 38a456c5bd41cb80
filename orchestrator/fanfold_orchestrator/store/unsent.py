"""The records that Kafka has not taken from the orchestrator. They wait here, so that no others wait for them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from fanfold_foundation.postgres import Session
from fanfold_orchestrator.store.tables import as_json, selecting
from fanfold_schemas.causes import decode_cause
from fanfold_schemas.causes.faults import RecordRefused
from fanfold_schemas.errors import Cause
from fanfold_schemas.ids import parse_step_id
from fanfold_topics.names import Names
from fanfold_topics.records import Record

_ALONE_RETRY_SECONDS = 5

_ADD = f"""INSERT INTO ns.unsent (topic, run_id, visit, record, cause, alone)
           {selecting(["text", "text", "int8", "bytea", "text", "bool"])}"""
_HEADS = """
    WITH RECURSIVE topics (name) AS (
        SELECT min(topic) FROM ns.unsent
        UNION ALL
        SELECT (SELECT min(topic) FROM ns.unsent WHERE topic > name) FROM topics WHERE name IS NOT NULL
    )
    SELECT name, head.* FROM topics, LATERAL (
        SELECT run_id, cause, alone, due_at > 0 FROM ns.unsent WHERE topic = name ORDER BY due_at, id LIMIT 1) head"""
_REFUSED = f"""
    UPDATE ns.unsent SET cause = c1, alone = c2,
        due_at = CASE WHEN c2 AND alone THEN ns.now() + {_ALONE_RETRY_SECONDS} ELSE 0 END
    FROM ({selecting(["int8", "text", "bool"])}) refused WHERE id = c0"""


class Head(NamedTuple):
    """The next record for a topic."""

    topic: str
    run_id: str
    cause: Cause
    alone: bool
    """Kafka had nothing against the topic."""
    was_sent_alone: bool


class UnsentRecord(NamedTuple):
    id: int
    record: Record
    alone: bool


def record_from(fields: Sequence[Any]) -> Record:
    """From the JSON array that it was stored as."""
    topic, key, value, headers, partition = fields
    return Record(topic, key, bytes.fromhex(value), [(name, text) for name, text in headers], partition)


def add(session: Session, refused: Sequence[tuple[Record, Cause]]) -> None:
    work, rows = Names(session.namespace).work(""), []
    for record, cause in refused:
        headers = {name: text.decode() if isinstance(text, bytes) else text for name, text in record.headers}
        data = to_json(record._replace(headers=list(headers.items())), bytes_mode="hex")
        step = parse_step_id(str(headers.get("step_id"))) if record.topic.startswith(work) else None
        place = record.topic, headers.get("run_id") or "", step and step.visit
        rows.append((*place, data, cause.encode(), isinstance(cause, RecordRefused)))
    session.execute(_ADD, [as_json(rows)])


def heads(session: Session) -> list[Head]:
    return [Head(topic, run_id, decode_cause(cause), *rest) for topic, run_id, cause, *rest in session.rows(_HEADS)]


def drop_needless_work(session: Session) -> None:
    session.execute(
        """DELETE FROM ns.unsent u WHERE visit IS NOT NULL
           AND (SELECT state FROM ns.visits WHERE id = u.visit) IS DISTINCT FROM 'open'"""
    )


@contextmanager
def next_in_line(session: Session, topic: str, limit: int) -> Iterator[list[UnsentRecord]]:
    """Those that are due. There are none while another orchestrator is sending them."""
    with session.transaction():
        session.execute("SET LOCAL idle_in_transaction_session_timeout = '10s'")
        is_our_turn = session.value("SELECT pg_try_advisory_xact_lock(hashtextextended(%s, 0))", [topic])
        sql = """SELECT id, record, alone FROM ns.unsent WHERE topic = %s AND due_at <= ns.now()
                 ORDER BY due_at, id LIMIT %s"""
        rows = session.rows(sql, [topic, limit]) if is_our_turn else []
        yield [UnsentRecord(row, record_from(from_json(data)), alone) for row, data, alone in rows]


def settle(session: Session, sent: Sequence[int], refused: Sequence[tuple[int, Cause]]) -> None:
    session.execute("DELETE FROM ns.unsent WHERE id = ANY (%s::int8[])", [list(sent)])
    if refused:
        rows = ((row, cause.encode(), isinstance(cause, RecordRefused)) for row, cause in refused)
        session.execute(_REFUSED, [as_json(rows)])
