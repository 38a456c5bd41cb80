"""Values come back as they went in, by every way that they travel. What JSON cannot hold gets a clear outcome."""

import asyncio
import math
import sys
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any

import pytest
from harness import until
from pydantic import AfterValidator, BaseModel, ConfigDict, SecretStr

from fanfold import Consumer, Context, Event, Outputs, Refused, Retry, Workflow
from fanfold_schemas import limits


def workflow(name, **options):
    return Workflow(name, owner="tests", respond_within="1h", **options)


def nested(levels):
    value = "core"
    for level in range(levels):
        value = [value] if level % 2 else {"in": value}
    return value


TEXTS = ["", "\0", "a\0b", "é漢😀\u2028\ufeff\U0010ffff", ",\n", "\\", "'; --%s {}", "null", "NaN", "ns.runs", "@"]
TEXTS += ['@{"blob":"0","run":"x"}', '@{"array":[]}']
NUMBERS = [0, -1, 2**53 + 1, 2**63, -(2**64), 2**80 + 1, 10**4000, 1.0, -0.0, 0.1, 1e22, 5e-324, sys.float_info.max]
SHAPES = [None, True, [], {}, [[]], {"b": 1, "a": 2, "": 3, "\0": 4, "@run": 5}, {"blob": "0", "run": "x"}]
VALUES = [*TEXTS, *NUMBERS, *SHAPES, nested(limits.NESTING - 5)]


def same(one, other):
    """Unlike ==, it tells 1 from 1.0, 0.0 from -0.0, and one order of keys from another."""
    return repr(one) == repr(other)


@pytest.mark.parametrize("padding", [0, limits.INLINE_BYTES], ids=["inline", "by reference"])
def test_json_values_come_back_by_every_way(cluster, padding):
    given, seen = [*VALUES, "é\0" * padding], {}
    child, flow = workflow("child", input=Any), workflow("ways", input=list[Any])

    @child.task()
    def echo(input: Any) -> Any:
        return input

    @flow.task()
    def chunks(input: list[Any]) -> Iterator[Any]:
        seen["input"] = input
        yield from input

    @flow.fanout(over=chunks)
    async def items(value: Any) -> Any:
        return value

    @flow.fanout(over="input", batch=8)
    def batches(values: list[Any]) -> list[Any]:
        return values

    @flow.fanout(over=items)
    def yielded(value: Any) -> Iterator[Any]:
        yield value

    flow.fanout("children", over=yielded, run=child)
    flow.wait("asked", payload=list[Any], show=chunks)

    @flow.task()
    def gather(children: Outputs[Any], batches: Outputs[Any], asked: list[Any]) -> list[Any]:
        seen.update(children=[output["echo"] for output in children], batches=list(batches), signal=asked)
        return asked

    client = cluster.serve(flow, child)
    run = client.trigger(flow, given)
    client.wait(run, until=["waiting", "blocked", "failed"], timeout=60)
    client.signal(run, "asked", given)
    view = client.wait(run, timeout=60)
    assert view.status == "succeeded", view.reason
    seen.update({node: client.output(run, node) for node in ("chunks", "items", "yielded")})
    seen["output"] = client.output(run)["gather"]
    assert len(seen) == 8
    assert [way for way, found in seen.items() if not same(found, given)] == []


class Scan(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    image: bytes


class Typed(BaseModel):
    text: bytes
    scan: Scan
    moments: list[datetime]
    day: date
    lasting: timedelta
    amount: Decimal
    by_number: dict[int, tuple[int, str]]


def test_annotated_values_come_back_as_their_types(cluster):
    moment = datetime(2026, 3, 29, 2, 30, 0, 1)
    moments = [moment, moment.replace(tzinfo=UTC), moment.replace(tzinfo=timezone(timedelta(hours=5, minutes=45)))]
    given = Typed(
        text="é\0".encode(),
        scan=Scan(image=bytes(range(256))),
        moments=moments,
        day=date(1, 1, 1),
        lasting=timedelta(days=-400, microseconds=1),
        amount=Decimal("0.10000000000000000000000000000001"),
        by_number={2: (1, "a"), 1: (2**70, "")},
    )
    seen, child, flow = [], workflow("child", input=Typed), workflow("typed", input=list[Typed])

    @child.task()
    def inner(input: Typed) -> None:
        seen.append(input)

    @flow.fanout(over="input")
    def each(value: Typed) -> Typed:
        seen.append(value)
        return value

    flow.fanout("children", over=each, run=child)
    flow.wait("asked", payload=Typed)

    @flow.task()
    def gather(each: Outputs[Typed], asked: Typed) -> None:
        seen.extend([*each, asked])

    client = cluster.serve(flow, child)
    run = client.trigger(flow, [given])
    client.wait(run, until=["waiting", "running"], timeout=60)
    client.signal(run, "asked", given)
    assert client.wait(run, timeout=60).status == "succeeded"
    assert seen == [given] * 4
    assert all([at.utcoffset() for at in one.moments] == [at.utcoffset() for at in moments] for one in seen)


class Unspeakable(Exception):
    def __str__(self):
        raise self

    __repr__ = __str__


class Sly(Exception):
    def __getattribute__(self, name):
        raise RuntimeError(name)


class Login(BaseModel):
    password: SecretStr


def circular():
    value = []
    value.append(value)
    return value


def recurse():
    return recurse()


def raising(error):
    def behave():
        raise error

    return behave


def grouped(levels):
    error = ValueError("innermost")
    for _ in range(levels):
        error = ExceptionGroup("group", [error])
    return error


MISDEEDS = {
    "nan": (lambda: {"a": [math.nan]}, "invalid", "NaN"),
    "infinity": (lambda: -math.inf, "invalid", "infinity"),
    "surrogate": (lambda: "\ud800", "invalid", "surrogate"),
    "surrogate key": (lambda: {"\udfff": 1}, "invalid", "surrogate"),
    "secret": (lambda: Login(password="hunter2"), "invalid", "secret"),
    "object": (object, "invalid", "object"),
    "circular": (circular, "invalid", "Circular"),
    "deep": (lambda: nested(limits.NESTING + 1), "invalid", "100 levels"),
    "abyss": (lambda: nested(5000), "invalid", "depth"),
    "digits": (lambda: 10**5000, "invalid", "out of range"),
    "long error": (raising(ValueError("é" * 5_000_000)), "exhausted", "ValueError: ééé"),
    "odd error": (raising(ValueError("\0\ud800%s")), "exhausted", "ValueError"),
    "unspeakable": (raising(Unspeakable()), "exhausted", "Unspeakable"),
    "sly": (raising(Sly()), "exhausted", "Sly"),
    "groups": (raising(grouped(2000)), "exhausted", ""),
    "recursion": (recurse, "exhausted", "RecursionError"),
    "exit": (raising(SystemExit(0)), "exhausted", "SystemExit"),
    "interrupt": (raising(KeyboardInterrupt()), "exhausted", "KeyboardInterrupt"),
    "cancelled": (raising(asyncio.CancelledError()), "exhausted", "CancelledError"),
    "memory": (raising(MemoryError()), "exhausted", "MemoryError"),
    "stop": (raising(StopIteration()), "exhausted", "StopIteration"),
}


def behave(name):
    return MISDEEDS[name][0]() if name in MISDEEDS else name


def test_whatever_a_handler_returns_or_raises_has_an_outcome_and_spares_its_neighbours(cluster):
    flow = workflow("misdeeds", input=list[dict])
    options = {"over": "input", "key": "name", "tolerate": "100%", "retry": Retry(attempts=1)}

    @flow.fanout(**options)
    def plain(item: dict) -> Any:
        return behave(item["name"])

    @flow.fanout(**options)
    async def awaited(item: dict) -> Any:
        return behave(item["name"])

    @flow.fanout(**options, batch=4)
    def batched(items: list[dict]) -> list[Any]:
        return [behave(item["name"]) for item in items]

    @flow.fanout(**options)
    def listed(item: dict) -> Iterator[Any]:
        yield behave(item["name"])

    neighbours = [f"next to {name}" for name in MISDEEDS]
    names = [name for pair in zip(MISDEEDS, neighbours, strict=True) for name in pair]
    client = cluster.serve(flow)
    output = client.run(flow, [{"name": name} for name in names], timeout=30)
    assert output == dict.fromkeys(("plain", "awaited", "batched", "listed"), neighbours)
    letters = cluster.sql("SELECT node, key, class, error FROM ns.letters")
    assert len(letters) == 4 * len(MISDEEDS)
    for letter in letters:
        _, letter_class, words = MISDEEDS[letter["key"]]
        assert letter["class"] == letter_class and words in letter["error"], letter
        assert len(letter["error"]) <= limits.ERROR_CHARS and "hunter2" not in letter["error"]


def test_a_client_refuses_what_json_cannot_hold_and_sends_nothing(cluster):
    flow = workflow("refusing", input=Any)
    flow.wait("asked", payload=Any)
    client = cluster.serve(flow)
    run = client.trigger(flow, None)
    client.wait(run, until=["waiting"], timeout=60)
    for name, (make, letter_class, _) in MISDEEDS.items():
        if letter_class == "invalid":
            with pytest.raises(Refused):
                pytest.fail(f"{name}: {client.trigger(flow, make())}")
            with pytest.raises(Refused):
                pytest.fail(f"{name}: {client.signal(run, 'asked', make())}")
    assert [(one.id, one.status) for one in client.runs()] == [(run, "waiting")]


class Approve(BaseModel):
    reason: str


class Refuse(BaseModel):
    reason: str


class Priced(BaseModel):
    cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


Parcel = Approve | Refuse | Priced | bytes


@pytest.mark.parametrize("padding", [0, limits.INLINE_BYTES], ids=["inline", "by reference"])
def test_handlers_get_marked_values_as_they_were_sent_and_everyone_else_gets_plain_json(cluster, padding):
    text = "x" * padding
    sent = [Refuse(reason=text), Approve(reason=text), Priced(cents=5), b"\xff"]
    plain = [{"reason": text}, {"reason": text}, {"cents": 500}, {"$base64": "/w=="}]
    flow, audit, seen = workflow("marked"), Consumer("audit", owner="tests", respond_within="1h"), {}
    topic = f"{cluster.settings.namespace}.verdicts"

    @flow.task()
    def parcels() -> list[Parcel]:
        return sent

    @flow.fanout(over=parcels)
    def each(parcel: Parcel) -> Parcel:
        return parcel

    @flow.task()
    def gather(each: Outputs[Parcel], ctx: Context) -> list[Parcel]:
        ctx.emit(topic, Refuse(reason="emitted"))
        return list(each)

    @audit.subscribe(flow.events("run.succeeded"))
    def ended(event: Event[dict[str, list[Parcel]]]) -> None:
        seen["event"] = event.payload["gather"]

    @audit.subscribe(topic)
    def emitted(verdict: Approve | Refuse) -> None:
        seen["record"] = verdict

    client = cluster.serve(flow, audit)
    assert client.run(flow, run_id="r", timeout=60) == {"gather": plain}
    assert [item.output for item in client.items("r", "each")][2:] == plain[2:]
    until(lambda: len(seen) == 2)
    assert seen == {"event": sent, "record": Refuse(reason="emitted")}
    assert [record.value() for record in cluster.records(topic)] == [b'{"reason":"emitted"}']
    assert not any(b"$fanfold" in record.value() for record in cluster.records(cluster.names.events("marked")))
