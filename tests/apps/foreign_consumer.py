"""A consumer that follows docs/how-to/use-another-language.md. It uses the .avsc files, but no Fanfold and no database.

Usage: foreign_consumer.py BROKERS NAMESPACE SCHEMA_FOLDER [worked|produced]
With the last argument, it says when it has reached that point and hangs there, to be killed.
"""

import io
import json
import signal
import sys
import time
from pathlib import Path

import fastavro
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from fastavro.schema import fingerprint, to_parsing_canonical_form

NAME = "counters"
connection, namespace, schemas, *hang_at = sys.argv[1:]


class Envelope:
    def __init__(self, name):
        self.schema = json.loads(Path(schemas, f"{name}.v1.avsc").read_bytes())
        self.prefix = b"\xc3\x01" + bytes.fromhex(fingerprint(to_parsing_canonical_form(self.schema), "CRC-64-AVRO"))

    def encode(self, record):
        body = io.BytesIO()
        fastavro.schemaless_writer(body, self.schema, record)
        return self.prefix + body.getvalue()

    def decode(self, data):
        if not data.startswith(self.prefix):
            raise ValueError("It has another schema's fingerprint, or none.")
        return fastavro.schemaless_reader(io.BytesIO(data[10:]), self.schema)


WORK, RESULT, REFUSAL = map(Envelope, ("work", "result", "refusal"))
producer = Producer({**json.loads(connection), "acks": "all", "linger.ms": 0})
HANDLERS = {
    "count": lambda item, arguments: len(item.split()),
    "repeat": lambda item, arguments: "x" * item,
    "total": lambda item, arguments: sum(arguments["numbers"]),
}


class Reject(Exception):
    pass


def value_of(data):
    if data.startswith(b"@"):
        raise Reject("A value is too large to reach this consumer. Pass the address of a file.")
    return json.loads(data) if data else None


def outcome(step, kind, output=b"", error=""):
    return {"step_id": step["step_id"], "kind": kind, "output": output, "error": error}


def attempt(work, step):
    if work["node"] not in HANDLERS:
        return outcome(step, "returned", error="This consumer does not know the node.")
    try:
        arguments = {name: value_of(data) for name, data in work["arguments"].items()}
        return outcome(
            step, "succeeded", json.dumps(HANDLERS[work["node"]](value_of(step["item"]), arguments)).encode()
        )
    except Reject as error:
        return outcome(step, "rejected", error=str(error))
    except Exception as error:
        return outcome(step, "error", error=f"{type(error).__name__}: {error}")


def send(value, headers):
    errors = []
    producer.produce(
        f"{namespace}.results", value, headers.get("run_id"), headers=headers, on_delivery=lambda e, _: errors.append(e)
    )
    producer.flush()
    if errors[0]:
        raise KafkaException(errors[0])


def refuse(message, headers, reason, error):
    record = message.value() or b""
    refusal = {
        "consumer": NAME,
        "reason": reason,
        "error": error,
        "origin": f"{message.topic()}:{message.partition()}:{message.offset()}",
        "record": record if len(record) <= 256 * 1024 else b"",
        "record_blob": "",
    }
    send(REFUSAL.encode(refusal), headers)


def reach(point):
    if point in hang_at:
        print(point, flush=True)
        signal.pause()


def handle(message):
    headers = {name: value for name, value in message.headers() or () if name in ("run_id", "step_id", "traceparent")}
    try:
        work = WORK.decode(message.value() or b"")
    except Exception as error:
        return refuse(message, headers, "undecodable", f"Not a Work record: {error}")
    if not (headers.get("run_id") and headers.get("step_id")):
        return refuse(message, headers, "missing_ids", "It has no run_id or no step_id header.")
    started_at = time.time()
    outcomes = [attempt(work, step) for step in work["steps"]]
    result = {"worker": NAME, "started_at": started_at, "seconds": time.time() - started_at, "replay": False}
    reach("worked")
    try:
        send(RESULT.encode({**result, "outcomes": outcomes}), headers)
    except KafkaException as error:
        if error.args[0].code() != KafkaError.MSG_SIZE_TOO_LARGE:
            raise
        outcomes = [outcome(step, "rejected", error="The output is too large for Kafka.") for step in work["steps"]]
        send(RESULT.encode({**result, "outcomes": outcomes}), headers)
    return reach("produced")


consumer = Consumer(
    {
        **json.loads(connection),
        "group.id": f"{namespace}.{NAME}",
        "group.instance.id": "only",  # so that a restart takes over at once
        "auto.offset.reset": "earliest",
        "enable.auto.commit": False,
        "fetch.wait.max.ms": 20,
    }
)
consumer.subscribe([f"{namespace}.work.{NAME}"])
while True:
    if (message := consumer.poll(1)) is not None:
        if message.error():
            raise KafkaException(message.error())
        handle(message)
        consumer.commit(message, asynchronous=False)
