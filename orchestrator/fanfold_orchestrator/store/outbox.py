"""Records wait in Postgres from their transaction's commit until Kafka has them."""

from collections.abc import Callable, Sequence

from pydantic_core import from_json, to_json

from fanfold_foundation.postgres import Session
from fanfold_orchestrator.store.tables import as_json, selecting
from fanfold_topics.producer import Producer
from fanfold_topics.records import Record

INSERT = "INSERT INTO ns.outbox (id, created_at, records) VALUES (%s, %s, %b)"

_LARGEST_RECORD = 990_000
"""With its key and headers, it stays under Kafka's default limit."""


def encode(records: Sequence[Record]) -> bytes:
    """Raises before the commit, because a row that Kafka refuses would stop every orchestrator for good."""
    for record in records:
        if len(record.value) > _LARGEST_RECORD:
            raise ValueError(f"A record of {len(record.value):,} bytes for {record.topic} is too large for Kafka.")
    return to_json(records, bytes_mode="hex")


def _decode(data: bytes) -> list[Record]:
    return [
        Record(topic, key, bytes.fromhex(value), [(name, text) for name, text in headers], partition)
        for topic, key, value, headers, partition in from_json(data)
    ]


def publish(session: Session, producer: Producer, row: int, records: list[Record], give_up: Callable[[], bool]) -> None:
    """Send `records`, then drop their row and note where each dead letter landed."""
    places = [place for place, record in enumerate(records) if record.headers[-1][0] == "letter_id"]
    offsets = producer.deliver(records, give_up=give_up, offsets=bool(places))
    if letters := [(int(records[place].headers[-1][1] or 0), offsets[place]) for place in places]:
        session.execute(
            f"""UPDATE ns.letters SET dlq_offset = c1 FROM ({selecting(["int8", "int8"])}) published
                WHERE id = c0 AND dlq_offset IS NULL""",
            [as_json(letters)],
        )
    # Should this delete be lost in a crash, the records are only published twice.
    session.execute(
        "DELETE FROM ns.outbox WHERE id = %s AND set_config('synchronous_commit', 'off', true) IS NOT NULL", [row]
    )


def publish_abandoned(session: Session, producer: Producer, older_than: float, give_up: Callable[[], bool]) -> None:
    """Publish what an orchestrator committed and did not live to send. Rows are found by age, never by a cursor."""
    sql = "SELECT id, records FROM ns.outbox WHERE created_at < ns.now() - %s ORDER BY created_at LIMIT 16"
    while rows := session.rows(sql, [older_than]):
        for row, data in rows:
            publish(session, producer, row, _decode(data), give_up)
