"""Any record on a topic takes effect, or becomes a dead letter or a counted repeat."""

import math
import random
import socket
import struct
from collections import Counter

import pytest
from fuzz_records import ODD_VALUES, SCALE, SEED, TRACEPARENT, Records, fuzzed
from harness import kafka_config, until
from hypothesis import Phase, given
from hypothesis import strategies as st

from fanfold import Consumer, Event, Outputs, Workflow
from fanfold_orchestrator.core.messages import interpret
from fanfold_schemas import commands, limits
from fanfold_schemas.envelopes import COMMAND, EVENT, LETTER, REFUSAL, RESULT, WORK
from fanfold_schemas.ids import Ids, parse_step_id
from fanfold_topics.records import Record

# Connection pools and services draw jitter from `random` in their threads. If that happens while a sample is drawn,
# Hypothesis blames the strategy, and prints megabytes of it. The samples do not depend on `random`.
pytestmark = pytest.mark.filterwarnings("ignore:Do not use the `random` module inside strategies")

# Deleting a run would also delete the letters that account for its records.
STEERING = [body for body in commands.Body.__args__ if body not in (commands.Trigger, commands.Signal, commands.Delete)]


flow = Workflow("fuzzed", input=list[int], owner="tests", respond_within="1h")
outside = Consumer("outside", external=True, slots=1000)
listeners = Consumer("listeners", owner="tests", respond_within="1h")


@flow.fanout(over="input", consumer=Consumer("squares"))
def square(number: int) -> int:
    return number * number


@flow.task()
def total(square: Outputs[int]) -> int:
    return sum(square)


@listeners.subscribe(flow.events("run.succeeded"))
def listen(event: Event) -> None:
    assert event.type == "run.succeeded"


held = Workflow("held", input=list[int], owner="tests", respond_within="1h")


@held.fanout(over="input", consumer=outside, concurrency=1000)
def several(number: int) -> list[int]: ...


held.wait("approval", payload=int)


def sample(strategy, count):
    found = []
    fuzzed(count, phases=[Phase.generate])(given(strategy)(lambda one: found.append(one)))()
    return found


def produce_with_header_name(cluster, topic, name, value):
    """One record, written by hand, because this client will not write a header's name that is not UTF-8."""

    def sized(data):
        assert len(data) < 64  # so that its length is one byte
        return bytes([2 * len(data)]) + data

    record = sized(b"\0\0\0\1" + sized(value) + b"\2" + sized(name) + sized(b""))
    tail, crc = struct.pack(">hiqqqhii", 0, 0, -1, -1, -1, -1, -1, 1) + record, 0xFFFFFFFF
    for byte in tail:  # CRC-32C
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    batch = struct.pack(">qiibI", 0, len(tail) + 9, -1, 2, crc ^ 0xFFFFFFFF) + tail
    request = struct.pack(">hhihhhiih", 0, 3, 1, -1, -1, -1, 30_000, 1, len(topic)) + topic.encode()
    request += struct.pack(">iii", 1, 0, len(batch)) + batch
    handshake = struct.pack(">hhihh", 17, 0, 0, -1, 5) + b"PLAIN"
    login = "\0{}\0{}".format(*map(kafka_config(cluster.settings).get, ("sasl.username", "sasl.password")))
    host, port = cluster.settings.kafka.split(":")
    with socket.create_connection((host, int(port))) as connection, connection.makefile("rb") as answer:
        for message in (handshake, login.encode(), request):
            connection.sendall(struct.pack(">i", len(message)) + message)
            response = answer.read(int.from_bytes(answer.read(4)))
    error, offset = struct.unpack_from(">hq", response, 18 + len(topic))
    assert error == 0
    return f"{topic}:0:{offset}"


@pytest.mark.timeout(180 * SCALE)
def test_any_record_on_any_topic_is_accounted_for_and_work_goes_on(cluster):
    names, rng = cluster.names, random.Random(SEED)
    orchestrator, worker = cluster.orchestrator(), cluster.worker(flow, held, listeners)
    client = cluster.client
    client.wait(client.trigger(flow, [1, 2], run_id="ended"))
    client.trigger(held, list(range(40)), run_id="live")
    until(lambda: len(cluster.records(names.work("outside"))) == 40)
    steps = [
        f"{row['visit']}.{row['index']}.1" for row in cluster.sql("SELECT visit, index FROM ns.items ORDER BY 1, 2")
    ]
    known = Records(("live", "live", "ended", "new"), steps)
    carried = {
        names.triggers: known.valid(COMMAND, [commands.Trigger]),
        names.signals: known.valid(COMMAND, [commands.Signal]),
        names.commands: known.valid(COMMAND, STEERING),
        names.results: known.valid(RESULT) | known.valid(REFUSAL),
        names.work("squares"): known.valid(WORK),
        names.events("fuzzed"): known.valid(EVENT),
    }
    keys = [None, b"", b"\xff\0", b"k" * 5000]
    records = [
        Record(topic, rng.choice(keys), data, headers, rng.randrange(2))
        for topic, valid in carried.items()
        for data, headers in [
            *sample(st.tuples(valid, known.right_headers()), 100 if topic in (names.results, names.commands) else 40),
            *sample(st.tuples(known.near(valid), known.headers()), 20),
        ]
    ]
    outcomes = [{"step_id": f"1.{index}.1", "kind": "error", "output": b"", "error": ""} for index in range(20_000)]
    crowded = RESULT.encode({"worker": "", "started_at": 0, "seconds": 0, "replay": False, "outcomes": outcomes})
    extremes = [(None, []), (rng.randbytes(990_000), []), (b"x", [("run_id", b"\xff")] * 5000)]
    records += [Record(topic, None, value, headers, 0) for topic in carried for value, headers in extremes]
    records.append(Record(names.results, None, crowded, Ids("live", "1.0.1", TRACEPARENT).headers(), 0))
    offsets = cluster.producer.deliver(records, timeout=60)
    sent = {f"{one.topic}:{one.partition}:{offset}": one for one, offset in zip(records, offsets, strict=True)}
    sent |= {
        produce_with_header_name(cluster, topic, b"\xff", b"?"): Record(topic, None, b"?", []) for topic in carried
    }

    subscription = cluster.sql("SELECT name FROM ns.subscriptions")[0]["name"]
    groups = {
        names.subscription_group(subscription): [names.events("fuzzed")],
        names.group("squares"): [names.work("squares")],
        names.group("orchestrator"): names.inbox,
    }

    def caught_up():
        assert not (orchestrator.error or worker.error)
        places = {group: cluster.admin.places(topics) for group, topics in groups.items()}
        return all(cluster.admin.positions(group, at) == cluster.admin.end_offsets(at) for group, at in places.items())

    until(caught_up, 60 * SCALE)
    until(lambda: not cluster.sql("SELECT id FROM ns.deferred_commands"))
    assert client.run(flow, [3, 4], timeout=60) == {"total": 25}

    rows = cluster.sql("SELECT id, consumer, origin, reason, error, record FROM ns.letters")
    letters = {row["origin"].removesuffix(f"#{subscription}"): row for row in rows}
    answered = {row["id"] for row in cluster.sql("SELECT id FROM ns.commands")}
    assert [row["error"] for row in letters.values() if row["reason"] == "unprocessable"] == []
    for origin, record in sent.items():
        if origin in letters:
            assert letters[origin]["record"] == (record.value or b"")
        else:
            assert took_effect(names, origin, record, letters, answered, steps), (origin, record)

    def published():
        topics = {names.dlq(row["consumer"]) for row in rows}
        return {LETTER.decode(record.value())["id"] for topic in topics for record in cluster.records(topic)}

    until(lambda: published() >= {row["id"] for row in rows})
    reasons = Counter(row["reason"] for row in rows)
    print(f"{len(sent)} records, {len(answered)} commands answered, and letters: {reasons}")
    assert reasons.keys() >= {"undecodable", "missing_ids", "orphan", "refused"}


def took_effect(names, origin, record, letters, answered, steps):
    """Whether a record with no letter of its own is a command that was answered, or is about a step that exists."""
    data = record.value or b""
    if record.topic == names.events("fuzzed"):
        return bool(EVENT.decode(data))
    if WORK.holds(data):
        return any(parse_step_id(step["step_id"])[0] in visits_of(steps) for step in WORK.decode(data)["steps"])
    if RESULT.holds(data):
        return all(outcome["step_id"] in steps for outcome in RESULT.decode(data)["outcomes"])
    if REFUSAL.holds(data):
        return limits.bounded(REFUSAL.decode(data)["origin"], 400) in letters
    command = interpret(names, record.topic, Ids("", "", ""), origin, data).command
    identity = command.id.removesuffix("@0")
    return command.body.kind == "child_changed" or any(one.startswith(identity) for one in answered)


def visits_of(steps):
    return {parse_step_id(step)[0] for step in steps}


def test_any_output_settles_its_step_and_sent_again_is_a_counted_repeat(cluster):
    outputs = [*ODD_VALUES, *sample(Records(["live"]).value, 60)]
    client = cluster.serve(held)
    client.trigger(held, list(range(len(outputs))), run_id="live")
    running = "SELECT visit, index FROM ns.all_items WHERE state = 'running' AND key <> '' ORDER BY index"
    steps = until(lambda: len(rows := cluster.sql(running)) == len(outputs) and rows)
    records = []
    for sent in (outputs, outputs[::-1]):
        for step, output in zip(steps, sent, strict=True):
            ids = Ids("live", f"{step['visit']}.{step['index']}.1", TRACEPARENT)
            outcome = {"step_id": ids.step_id, "kind": "succeeded", "output": output, "error": ""}
            result = {
                "worker": "\0",
                "started_at": math.nan,
                "seconds": math.inf,
                "replay": False,
                "outcomes": [outcome],
            }
            records.append(Record(cluster.names.results, "live", RESULT.encode(result), ids.headers()))
    cluster.producer.deliver(records, timeout=60)
    counted = "SELECT succeeded, failed, repeats FROM ns.node_stats WHERE minute = 0 AND node = 'several'"
    unprocessable = "SELECT error FROM ns.letters WHERE reason <> 'schema'"
    until(lambda: cluster.sql(unprocessable) or sum(row["repeats"] for row in cluster.sql(counted)) == len(outputs))
    assert cluster.sql(unprocessable) == []
    (counts,) = cluster.sql(counted)
    assert counts["succeeded"] > 0 and counts["succeeded"] + counts["failed"] == len(outputs)
