"""Over generated types: each value arrives equal and of its own type, and the door agrees with the reader."""

import contextlib
import json
import os
import random

import pytest
from generated_types import CALLS, Shapes, portrait
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from fanfold import Reject, Workflow
from fanfold.testing import simulate
from fanfold_schemas import marks, values
from fanfold_schemas.codec import admission
from fanfold_schemas.codec.origins import ListOf, Outside, ValueReader, Written
from fanfold_schemas.codec.typed import Codec, Misfit
from fanfold_schemas.errors import Refused
from fanfold_schemas.schema_changes import schema_changes
from fanfold_schemas.validation import Check

FIRST = int(os.environ.get("FUZZ_SEED", 0)) * 100_000
SEEDS = range(FIRST, FIRST + 150 * int(os.environ.get("FUZZ_SCALE", 1)))
VALUES_EACH = 4

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def examples(shape):
    """Each as its annotation converts it, which may make 1.0 into the 1 of a `Literal`, but keeps it equal."""
    convert = Codec(shape.annotation).converter(None).validate_python
    for _ in range(VALUES_EACH):
        try:
            value = shape.make()
        except ValidationError:  # a model that forbids other keys does so for its `TypedDict` too
            continue
        CALLS.clear()
        if (converted := convert(value, by_name=True)) == value:
            yield converted
        else:
            assert "Root" in repr(converted), "only a root model takes a value that is not its own instance"


def stored(schema):
    return json.loads(to_json(schema))


def check_arrival(seed, make_codec=Codec):
    shape = Shapes(random.Random(seed)).any()
    codec = make_codec(shape.annotation)
    check = Check("It", stored(codec.json_schema("serialization")), is_output=True, each=True)
    readers = (
        ValueReader(Codec(shape.annotation), Written(codec)),
        ValueReader(Codec(list[shape.annotation]), ListOf(Written(codec))),
    )
    for value in examples(shape):
        data = codec.encode(value)
        check.parse(listed := values.array_of([data]))
        (item,) = values.split_list(listed)[1]
        arrived = readers[0].read(item), *readers[1].read(listed)
        assert not CALLS, (seed, value)
        assert [portrait(each) for each in arrived] == [portrait(value)] * 2, (seed, value, data)


def test_a_value_arrives_as_it_was_sent_and_the_orchestrator_takes_it():
    for seed in SEEDS:
        check_arrival(seed)


def test_that_test_fails_without_marks():
    class Unmarked(Codec):
        def encode(self, value):
            return marks.plain(super().encode(value))

    with pytest.raises((AssertionError, Misfit)):
        for seed in SEEDS:
            check_arrival(seed, Unmarked)


def as_0_1_0_carried(adapter, value):
    """Its bytes, if 0.1.0 carried it correctly."""
    try:
        data = adapter.dump_json(adapter.validate_python(value, by_name=True), by_alias=True, warnings="error")
        return data if portrait(adapter.validate_json(data, by_name=True)) == portrait(value) else None
    except Exception:
        return None


def test_what_0_1_0_carried_correctly_keeps_its_bytes_and_its_meaning():
    kept = 0
    for seed in SEEDS:
        shape = Shapes(random.Random(seed)).any()
        codec, adapter = Codec(shape.annotation), TypeAdapter(shape.annotation)
        for mode in ("validation", "serialization"):
            assert schema_changes(stored(adapter.json_schema(mode=mode)), stored(codec.json_schema(mode))) == [], seed
        for value in examples(shape):
            if (old := as_0_1_0_carried(adapter, value)) and marks.SIGN not in old:
                assert portrait(codec.decode(old)) == portrait(value), (seed, value)
                new = codec.encode(value)
                if {"set", "frozenset"} & codec.traits.types:  # whose order was another in each process
                    assert sorted(marks.plain(new)) == sorted(old), (seed, value)
                else:
                    assert (marks.plain(new) if codec.traits.needs_its_code else new) == old, (seed, value)
                kept += 1
    assert kept > len(SEEDS)


def test_an_input_that_a_client_writes_is_taken_and_arrives_as_it_was_sent():
    for seed in SEEDS:
        shape = Shapes(random.Random(seed)).any()
        codec = Codec(shape.annotation)
        check, reader = Check("It", stored(codec.json_schema("validation"))), ValueReader(codec, Outside(codec))
        for value in examples(shape):
            if marks.SIGN not in admission.sent(value):
                continue  # it is JSON, and means what pydantic makes of that JSON
            data = check.simplest(admission.given(codec, value))
            check.parse(data)
            assert check.is_admitted(data), (seed, value)
            assert portrait(reader.read(data)) == portrait(value), (seed, value, data)
            assert not CALLS, (seed, value)


def passed_through_a_run(annotation, value):
    """What the last node gets of `value` as the input, as a signal, and as a corrected output."""
    flow, arrived = Workflow("doors", input=annotation), []

    @flow.task()
    def mended() -> annotation:
        raise Reject("A person must give it.")

    flow.wait("answer", payload=annotation)

    @flow.task()
    def last(input: annotation, answer: annotation, mended: annotation) -> None:
        arrived.extend([input, answer, mended])

    with simulate(flow, value) as run:
        run.signal("answer", value).resolve(run.letters[0], output=value)
    return arrived


def test_from_a_sender_without_its_type_a_value_arrives_by_every_door_or_is_refused():
    arrivals = 0
    for seed in SEEDS[::3]:
        shape = Shapes(random.Random(seed)).any()
        value = next(examples(shape), None)
        data, traits = admission.sent(value), Codec(shape.annotation).traits
        is_vague = traits.is_loose or b'".private"' in data or "is-instance" in traits.types  # the last is a Sequence
        if marks.SIGN not in data or is_vague:
            continue  # from outside, a value may arrive as its JSON where the annotation does not name its class
        with contextlib.suppress(Refused):
            assert list(map(portrait, passed_through_a_run(shape.annotation, value))) == [portrait(value)] * 3, seed
            arrivals += 1
    assert arrivals > len(SEEDS) // 15


STRANGERS = [
    None,
    True,
    1,
    1.5,
    1.0,
    -1,
    "",
    "x!",
    "15/03/2027",
    "2027-02-31",
    "1",
    [],
    [1],
    {},
    {"x": 1},
    {"$base64": "?"},
]


def mutated(parsed, random):
    """With one part replaced, dropped or renamed."""
    places = list(parsed) if isinstance(parsed, dict) else range(len(parsed)) if isinstance(parsed, list) else ()
    if not places or random.random() < 0.1:
        return random.choice(STRANGERS)
    copy, place = parsed.copy(), random.choice(places)
    if random.random() < 0.8:
        copy[place] = mutated(copy[place], random)
    elif (dropped := [copy.pop(place)]) and isinstance(copy, dict) and random.random() < 0.5:
        copy[random.choice([place[:1], "x!"])] = dropped[0]
    return copy


def test_the_door_lets_nothing_in_that_the_reader_cannot_take():
    outcomes = set()
    for seed in SEEDS:
        shape = Shapes(chance := random.Random(seed), plain=True).any()
        codec = Codec(shape.annotation)
        check = Check("It", stored(codec.json_schema("validation")))
        for value in () if check.holds_code else examples(shape):
            parsed = values.parse_plain(codec.encode(value))
            for _ in range(5):
                data = marks.literal(to_json(mutated(parsed, chance)))
                try:
                    check.parse(data)
                except Refused:
                    outcomes.add("refused")
                    continue
                outcomes.add("taken")
                try:
                    ValueReader(codec).read(data)
                except Misfit as misfit:
                    pytest.fail(f"Seed {seed}: {data} {misfit}")
    assert outcomes == {"refused", "taken"}
