"""Records wait in Postgres from their transaction's commit until Kafka has them."""

from collections.abc import Callable, Sequence
from io import BytesIO
from typing import Any, cast

from fastavro import parse_schema, schemaless_reader, schemaless_writer

from fanfold_foundation.postgres import Session
from fanfold_orchestrator.store.tables import as_json, selecting
from fanfold_topics.producing import Producer, Record

INSERT = "INSERT INTO ns.outbox (id, created_at, records) VALUES (%s, %s, %b)"

_LARGEST_RECORD = 990_000
"""With its key and headers, it stays under Kafka's default limit."""

_SCHEMA = parse_schema(
    {
        "type": "array",
        "items": {
            "type": "record",
            "name": "Pending",
            "fields": [
                {"name": "topic", "type": "string"},
                {"name": "key", "type": "string"},
                {"name": "value", "type": "bytes"},
                {"name": "headers", "type": {"type": "map", "values": "string"}},
                {"name": "partition", "type": "int"},
            ],
        },
    }
)


def encode(records: Sequence[Record]) -> bytes:
    """Raises before the commit, because a row that Kafka refuses would stop every orchestrator for good."""
    for record in records:
        if len(record.value) > _LARGEST_RECORD:
            raise ValueError(f"A record of {len(record.value):,} bytes for {record.topic} is too large for Kafka.")
    buffer = BytesIO()
    schemaless_writer(buffer, _SCHEMA, [record._asdict() | {"headers": dict(record.headers)} for record in records])
    return buffer.getvalue()


def _decode(data: bytes) -> list[Record]:
    pending = cast(list[dict[str, Any]], schemaless_reader(BytesIO(data), _SCHEMA, None))
    return [Record(**fields)._replace(headers=list(fields["headers"].items())) for fields in pending]


def publish(session: Session, producer: Producer, row: int, records: list[Record], give_up: Callable[[], bool]) -> None:
    """Send `records`, then drop their row and note where each dead letter landed."""
    offsets = producer.deliver(records, give_up=give_up)
    letters = [
        (int(record.headers[-1][1] or 0), offset)
        for record, offset in zip(records, offsets, strict=True)
        if record.headers[-1][0] == "letter_id"
    ]
    if letters:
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
