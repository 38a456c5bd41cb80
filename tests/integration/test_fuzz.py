"""Any bytes decode, or are refused; on a topic they become a dead letter or a counted repeat. All of it is seeded."""

import contextlib
import json
import math
import os
import random
import socket
import struct
from collections import Counter

import pytest
from harness import until
from hypothesis import HealthCheck, Phase, example, given, seed, settings
from hypothesis import strategies as st

from fanfold import Consumer, Event, Outputs, Workflow
from fanfold.workflow.loader import app_of
from fanfold_orchestrator.core.messages import CommandMessage, Unusable, interpret
from fanfold_schemas import commands, limits, values
from fanfold_schemas.envelopes import COMMAND, EVENT, LETTER, REFUSAL, RESULT, WORK, Undecodable
from fanfold_schemas.errors import NotFound, Refused
from fanfold_schemas.ids import Ids, complete, parse_step_id, read_ids
from fanfold_schemas.validation import Check
from fanfold_topics.names import Names
from fanfold_topics.producer import Record

SEED, SCALE = int(os.environ.get("FUZZ_SEED", 1)), int(os.environ.get("FUZZ_SCALE", 1))
ENVELOPES = WORK, RESULT, REFUSAL, COMMAND, EVENT, LETTER
TRACEPARENT = f"00-{'a' * 32}-{'b' * 16}-01"
# Deleting a run would also delete the letters that account for its records.
STEERING = [body for body in commands.Body.__args__ if body not in (commands.Trigger, commands.Signal, commands.Delete)]


def fuzzed(examples, **options):
    chosen = settings(
        max_examples=examples * SCALE, deadline=None, database=None, suppress_health_check=list(HealthCheck), **options
    )
    return lambda test: seed(SEED)(chosen(test))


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


# What records are made of: mostly what is nearly right, because that gets furthest.

ODD_TEXTS = ["", "\0", "a\0b", "@", "'", '"', "%s", "{}", "\n", "é😀", "x" * 5000, "../..", "-1", "1.0.1", "0.0.0"]
ODD_TEXTS += [f"{10**18 - 1}.{10**9 - 1}.{10**9 - 1}", f"{2**63}.0.1", "1.-1.1"]
NUMBERS = st.sampled_from([0, 1, 2, -1, 2**31 - 1, 2**31, 2**63 - 1, 2**63, -(2**63), 10**40, 1e308, 0.5])
TEXTS = st.sampled_from(ODD_TEXTS) | st.text(max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=4,
)
ODD_VALUES = [b"", b"NaN", b"1e999", b"9" * 5000, b'"\\ud800"', b"\xff", b"[" * 5000, b"[" * 150 + b"]" * 150, b"[1]"]
ODD_VALUES += [b"@", b"@1", b"@[]", b"@null", b"@@{}", b"@{}", b'@{"array":["@{}"]}', b'@{"object":{"a":1}}', b"[1] 2"]


def dumped(value):
    return json.dumps(value).encode()


def mostly(texts):
    return st.tuples(st.integers(0, 4), st.sampled_from(texts), TEXTS).map(lambda one: one[1] if one[0] < 4 else one[2])


class Records:
    """Strategies for records that mention `names`: runs, nodes, steps and so on."""

    def __init__(self, runs=("run",), steps=("1.0.1",)):
        self.runs, self.steps = runs, steps
        self.run = run = mostly(runs)
        self.step = mostly(steps)
        number = st.sampled_from([0, 1, 2]) | JSON
        shapes = [
            {"blob": TEXTS | JSON, "run": run},
            {"chunks": TEXTS, "run": run, "parts": number, "count": number, "digest": TEXTS},
            {"outputs": number, "flatten": st.booleans(), "chained": st.booleans(), "digest": TEXTS},
            {"run": run, "array": JSON},
            {"object": JSON},
        ]
        references = st.one_of([st.fixed_dictionaries(shape) for shape in shapes]).map(lambda to: b"@" + dumped(to))
        self.value = st.sampled_from(ODD_VALUES) | JSON.map(dumped) | references

    def avro(self, schema, name=""):
        kind = schema["type"] if isinstance(schema, dict) else schema
        if kind == "record":
            return st.fixed_dictionaries({f["name"]: self.avro(f["type"], f["name"]) for f in schema["fields"]})
        if kind == "array":
            few = st.lists(self.avro(schema["items"]), min_size=1, max_size=3)
            return few | few.map(lambda some: some[:1] * 20) | st.just([])
        if kind == "map":
            facts = st.dictionaries(st.sampled_from(["shadow", "root", "cause", "unique", "error"]), JSON).map(dumped)
            return st.dictionaries(st.sampled_from(["input", "square", "@run", "\0"]), self.value | facts, max_size=2)
        if kind == "enum":
            return st.just(schema["symbols"][0]) | st.sampled_from(schema["symbols"])
        if kind == "string":
            return self.text(name)
        return {
            "bytes": self.value,
            "boolean": st.booleans(),
            "double": st.sampled_from([0.0, -1.0, 1e308, math.nan, math.inf, -math.inf]),
            "int": st.sampled_from([0, 1, -1, 2**31 - 1, -(2**31)]),
            "long": st.sampled_from([0, 2**63 - 1, -(2**63)]),
        }[kind]

    def text(self, name):
        known = {
            "workflow": ["fuzzed", "held"],
            "node": ["square", "total", "several", "approval", "@undo"],
            "consumer": ["outside", "orchestrator"],
            "type": ["run.succeeded"],
        }
        if name in ("id", "origin"):
            return st.builds("{}{}".format, st.uuids(), TEXTS)
        if name in ("input", "payload", "value", "output", "result"):
            return self.value.map(lambda value: value.decode(errors="replace"))
        if name in ("run_id", "parent", "root"):
            return self.run
        if name in ("step_id", "parent_step"):
            return self.step
        return mostly(known[name]) if name in known else TEXTS

    def body(self, models):
        def field(name, schema):
            if "const" in schema or "enum" in schema:
                return st.sampled_from(schema.get("enum") or [schema["const"]])
            if "anyOf" in schema:
                return st.one_of([field(name, option) for option in schema["anyOf"]])
            lists = st.lists(NUMBERS, max_size=2)
            by_type = {"string": self.text(name), "boolean": st.booleans(), "null": st.none(), "array": lists}
            return by_type.get(schema.get("type"), NUMBERS if schema.get("type") else st.just({}) | JSON)

        def of(model):
            schema = model.model_json_schema()
            fields = {name: field(name, part) for name, part in schema["properties"].items()}
            required = {name: fields.pop(name) for name in ["kind", *schema.get("required", ())]}
            return st.fixed_dictionaries(required, optional=fields)

        return st.one_of([of(model) for model in models])

    def valid(self, envelope, bodies=commands.Body.__args__):
        records = self.avro(envelope._schema)
        if envelope is COMMAND:
            records = st.builds(lambda record, body: record | {"body": dumped(body)}, records, self.body(bodies))
        return records.map(envelope.encode)

    def plain(self):
        fields = {name: self.text(name) | JSON for name in ("run_id", "workflow", "node", "id", "by", "token")}
        fields |= dict.fromkeys(("input", "payload", "labels", "priority", "budget", "visit"), JSON)
        return st.lists(st.sampled_from(list(fields)), max_size=4).flatmap(
            lambda names: st.fixed_dictionaries({name: fields[name] for name in names}).map(dumped)
        )

    def data(self, *envelopes):
        return self.near(st.one_of([self.valid(envelope) for envelope in envelopes]))

    def near(self, whole):
        edit = st.tuples(
            st.integers(10, 200), st.integers(0, 3), st.sampled_from([b"", b"\xff" * 9 + b"\1", b"\1", b"\0"])
        )
        damaged = st.builds(lambda data, e: data[: e[0]] + e[2] + data[e[0] + e[1] :], whole, edit)
        prefixed = st.builds(lambda data, rest: data[:10] + rest, whole, st.binary(max_size=40))
        return st.one_of(whole, damaged, prefixed | st.binary(max_size=40), self.plain())

    def right_headers(self):
        return st.builds(Ids, st.sampled_from(self.runs), st.sampled_from(self.steps), st.just(TRACEPARENT)).map(
            Ids.headers
        )

    def headers(self):
        odd = st.tuples(st.sampled_from([*Ids._fields, "letter_id", ""]), st.none() | st.binary() | TEXTS)
        return st.builds(list.__add__, self.right_headers(), st.lists(odd, max_size=1)) | st.lists(odd, max_size=3)


ANY = Records()


@fuzzed(150)
@given(ANY.data(*ENVELOPES))
@example(
    RESULT.encode({"worker": "", "started_at": 0, "seconds": 0, "replay": False, "outcomes": []})[:-1] + b"\xfe" * 9
)
def test_any_bytes_are_an_envelope_or_undecodable(data):
    for envelope in ENVELOPES:
        with contextlib.suppress(Undecodable):
            once = envelope.encode(envelope.decode(data))
            assert envelope.encode(envelope.decode(once)) == once


@fuzzed(100)
@given(ANY.headers(), TEXTS)
def test_any_headers_give_three_ids_that_can_be_written(headers, text):
    wire = [(name, value.encode() if isinstance(value, str) else value) for name, value in headers]
    ids = complete(read_ids(wire), text)
    assert all(ids) and "\0" not in "".join(ids)
    assert read_ids([(name, value.encode()) for name, value in ids.headers()]) == ids
    visit, index, attempt = parse_step_id(text) or (0, 0, 0)
    assert visit < 2**63 and max(index, attempt) < 2**31


@fuzzed(150)
@given(ANY.data(COMMAND, RESULT, REFUSAL))
def test_any_bytes_in_the_inbox_are_a_message(data):
    names = Names("test")
    for topic in names.inbox:
        message = interpret(names, topic, Ids("", "", ""), "origin", data)
        assert all(message.ids) and message.record == data
        if isinstance(message, CommandMessage):
            assert commands.decode_command(message.command.encode()).body == message.command.body
        elif isinstance(message, Unusable):
            assert message.error


class NoValues:
    def get(self, run_id, blob_id, part):
        assert "\0" not in run_id + blob_id
        raise NotFound("It is gone.")

    def outputs(self, visit, chained):
        assert 0 <= visit < 2**63
        return iter(())


GRAPH = app_of(flow).graphs["fuzzed"]


@fuzzed(150)
@given(ANY.value)
def test_any_value_fits_or_is_refused(value):
    with contextlib.suppress(Refused):
        parsed = Check(GRAPH, "input")(NoValues(), value)
        assert all(number == int(number) for number in parsed) and values.fingerprint(value)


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
    host, port = cluster.settings.kafka.split(":")
    with socket.create_connection((host, int(port))) as connection, connection.makefile("rb") as answer:
        connection.sendall(struct.pack(">i", len(request)) + request)
        error, offset = struct.unpack_from(">hq", answer.read(int.from_bytes(answer.read(4))), 18 + len(topic))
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
    running = "SELECT visit, index FROM ns.items WHERE state = 'running' AND key <> '' ORDER BY index"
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
