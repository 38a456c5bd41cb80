"""Hypothesis strategies for records that are right, nearly right or random. All of it is seeded."""

import json
import math
import os

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st

from fanfold_schemas import commands
from fanfold_schemas.envelopes import COMMAND, EVENT, LETTER, REFUSAL, RESULT, WORK
from fanfold_schemas.ids import Ids

SEED, SCALE = int(os.environ.get("FUZZ_SEED", 1)), int(os.environ.get("FUZZ_SCALE", 1))
ENVELOPES = WORK, RESULT, REFUSAL, COMMAND, EVENT, LETTER
TRACEPARENT = f"00-{'a' * 32}-{'b' * 16}-01"


def fuzzed(examples, **options):
    chosen = settings(
        max_examples=examples * SCALE, deadline=None, database=None, suppress_health_check=list(HealthCheck), **options
    )
    return lambda test: seed(SEED)(chosen(test))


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
