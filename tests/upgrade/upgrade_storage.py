"""Copies a namespace out of Postgres and Kafka and into them again, without Fanfold's help."""

import contextlib
import json
import lzma
import re
import time
import uuid

import psycopg
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

# Bytes are kept as Latin-1 text, so that one replacement finds the namespace in rows and records alike.
_BYTES = "latin-1"

# What 0.1.0's migrator does around the migrations.
_BEFORE_MIGRATIONS = """
    CREATE SCHEMA {schema};
    CREATE TABLE {schema}.migrations (name text PRIMARY KEY, at timestamptz NOT NULL DEFAULT now())"""
_AFTER_MIGRATIONS = """
    GRANT USAGE ON SCHEMA {schema} TO fanfold_orchestrator, fanfold_worker;
    GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO fanfold_orchestrator, fanfold_worker;
    GRANT INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO fanfold_orchestrator;
    GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schema} TO fanfold_orchestrator;
    REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA {schema} FROM PUBLIC;
    GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA {schema} TO fanfold_orchestrator, fanfold_worker"""

_COLUMNS = """
    SELECT table_name::text, json_object_agg(column_name, udt_name ORDER BY ordinal_position)
    FROM information_schema.columns JOIN information_schema.tables USING (table_schema, table_name)
    WHERE table_schema = %s AND table_type = 'BASE TABLE' GROUP BY 1 ORDER BY 1"""


@contextlib.contextmanager
def empty_namespace(endpoints):
    """A name that nothing uses, always of one length. Its topics and its schema are removed at the end."""
    namespace = f"u{uuid.uuid4().hex[:12]}"
    try:
        yield namespace
    finally:
        admin = _admin(endpoints)
        if topics := list(_partition_counts(admin, namespace)):
            _results(admin.delete_topics(topics))
        with psycopg.connect(endpoints.database_url) as connection:
            connection.execute(f"DROP SCHEMA IF EXISTS {namespace} CASCADE")


def write_fixture(path, fixture):
    path.write_bytes(lzma.compress(json.dumps(fixture).encode(), preset=9))


def read_fixture(path, namespace):
    """The fixture as if it had been made in `namespace`. Avro counts a string's bytes, so the length must stay."""
    text = lzma.decompress(path.read_bytes()).decode()
    original = json.loads(text)["namespace"]
    assert len(original) == len(namespace)
    # The outbox holds its records in hex.
    return json.loads(text.replace(original, namespace).replace(original.encode().hex(), namespace.encode().hex()))


def dump_postgres(endpoints, namespace):
    tables = {}
    with psycopg.connect(endpoints.database_url) as connection:
        for table, types in connection.execute(_COLUMNS, [namespace]).fetchall():
            columns = ", ".join(f'"{name}"' if kind == "bytea" else f'"{name}"::text' for name, kind in types.items())
            rows = connection.execute(f"SELECT {columns} FROM {namespace}.{table}")
            tables[table] = {"columns": types, "rows": [[_text(value) for value in row] for row in rows]}
        used = "SELECT sequencename, last_value FROM pg_sequences WHERE schemaname = %s AND last_value IS NOT NULL"
        return {"tables": tables, "sequences": dict(connection.execute(used, [namespace]).fetchall())}


def restore_postgres(endpoints, fixture):
    schema = f'"{fixture["namespace"]}"'
    with psycopg.connect(endpoints.database_url) as connection:
        connection.execute(_BEFORE_MIGRATIONS.format(schema=schema))
        for script in fixture["migrations"].values():
            connection.execute(re.sub(r"\bns\.", f"{schema}.", script))
        connection.execute(_AFTER_MIGRATIONS.format(schema=schema))
        for table, content in fixture["tables"].items():
            connection.execute(f"DELETE FROM {schema}.{table}")  # a migration makes a secret of its own
            columns = ", ".join(f'"{name}"' for name in content["columns"])
            with connection.cursor().copy(f"COPY {schema}.{table} ({columns}) FROM STDIN") as copy:
                for row in content["rows"]:
                    typed = zip(row, content["columns"].values(), strict=True)
                    copy.write_row([_bytes(value) if kind == "bytea" else value for value, kind in typed])
        for sequence, value in fixture["sequences"].items():
            connection.execute("SELECT setval(%s, %s)", [f"{schema}.{sequence}", value])


def dump_kafka(endpoints, namespace):
    """Each topic is a list of partitions, and each of those a list of records from offset 0."""
    admin = _admin(endpoints)
    topics = {name: [[] for _ in range(count)] for name, count in _partition_counts(admin, namespace).items()}
    ends = _end_offsets(admin, topics)
    config = {**_connection(endpoints), "group.id": "upgrade-dump", "enable.auto.commit": False}
    with contextlib.closing(Consumer(config)) as consumer:
        consumer.assign([TopicPartition(place.topic, place.partition, 0) for place in ends])
        for _ in range(sum(ends.values())):
            message = consumer.poll(30)
            records = topics[message.topic()][message.partition()]
            assert message.offset() == len(records)
            records.append(
                {
                    "key": _text(message.key()),
                    "value": _text(message.value()),
                    "headers": [(name, _text(value)) for name, value in message.headers() or ()],
                    "timestamp": message.timestamp()[1],
                }
            )
    groups = {}
    for group in sorted(listed.group_id for listed in admin.list_consumer_groups().result().valid):
        if group.startswith(f"{namespace}."):
            [found] = _results(admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])).values()
            if offsets := sorted((place.topic, place.partition, place.offset) for place in found.topic_partitions):
                groups[group] = offsets
    return {"topics": topics, "groups": groups}


def restore_kafka(endpoints, fixture):
    admin, topics = _admin(endpoints), fixture["topics"]
    # The records keep their old timestamps, so any limit on retention would delete them.
    new = [NewTopic(name, len(partitions), config={"retention.ms": "-1"}) for name, partitions in topics.items()]
    _results(admin.create_topics(new))
    deadline = time.monotonic() + 60
    while topics.keys() - _partition_counts(admin, fixture["namespace"]).keys():
        assert time.monotonic() < deadline, "Kafka does not list the topics that it made"
        time.sleep(0.02)
    producer = Producer({**_connection(endpoints), "enable.idempotence": True})
    for topic, partitions in topics.items():
        for partition, records in enumerate(partitions):
            for record in records:
                headers = [(name, _bytes(value)) for name, value in record["headers"]]
                key, value, timestamp = _bytes(record["key"]), _bytes(record["value"]), record["timestamp"]
                producer.produce(topic, value, key, partition, timestamp=timestamp, headers=headers)
    producer.flush(60)
    assert all(len(topics[place.topic][place.partition]) == end for place, end in _end_offsets(admin, topics).items())
    for group, offsets in fixture["groups"].items():
        request = ConsumerGroupTopicPartitions(group, [TopicPartition(*offset) for offset in offsets])
        [moved] = _results(admin.alter_consumer_group_offsets([request])).values()
        assert not any(place.error for place in moved.topic_partitions)


def _connection(endpoints):
    """0.1.0's local Kafka has no login."""
    return {"bootstrap.servers": endpoints.kafka, **getattr(endpoints, "librdkafka", {})}


def _admin(endpoints):
    return AdminClient(_connection(endpoints))


def _results(futures):
    return {name: future.result() for name, future in futures.items()}


def _partition_counts(admin, namespace):
    topics = sorted(admin.list_topics(timeout=30).topics.items())
    return {name: len(topic.partitions) for name, topic in topics if name.startswith(f"{namespace}.")}


def _end_offsets(admin, topics):
    places = [TopicPartition(name, number) for name, partitions in topics.items() for number in range(len(partitions))]
    ends = _results(admin.list_offsets(dict.fromkeys(places, OffsetSpec.latest())))
    return {place: end.offset for place, end in ends.items()}


def _text(value):
    return value.decode(_BYTES) if isinstance(value, bytes) else value


def _bytes(text):
    return None if text is None else text.encode(_BYTES)
