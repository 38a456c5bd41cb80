"""The orchestrator's check of a value agrees with pydantic, from a schema alone."""

import enum
import json
import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from typing import Annotated, Literal
from uuid import UUID

import pytest
from pydantic import (
    UUID4,
    AfterValidator,
    AliasChoices,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    Field,
    FutureDate,
    HttpUrl,
    StrictInt,
    StringConstraints,
    TypeAdapter,
)

from fanfold_schemas import marks
from fanfold_schemas.codec.origins import ValueReader
from fanfold_schemas.codec.typed import Codec, Misfit
from fanfold_schemas.errors import Refused
from fanfold_schemas.schema_changes import meaning_of
from fanfold_schemas.validation import Check


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    age: int


class Aliased(BaseModel):
    doc_id: int = Field(validation_alias=AliasChoices("docId", "id"))


class Trimmed(BaseModel, str_strip_whitespace=True, str_min_length=2):
    name: str


class Noted(BaseModel):
    when: str = Field(json_schema_extra={"format": "date"})


class Level(enum.IntEnum):
    LOW = 1


CASES = [
    (date, ["2027-03-15", "2027-03-15T00:00:00"], ["15/03/2027", "2027-02-31", ""]),
    (date | None, [None, "2027-03-15"], ["15/03/2027"]),
    (datetime, ["2027-03-15 08:30", "2027-03-15"], ["2027-03-15T25:00:00", "tomorrow"]),
    (AwareDatetime, ["2027-03-15T08:30:00Z"], ["2027-03-15T08:30:00"]),
    (FutureDate, ["2999-01-01"], ["2001-01-01"]),
    (Annotated[date, Field(gt=date(2027, 1, 1))], ["2027-01-02"], ["2027-01-01"]),
    (time, ["08:30"], ["8.30"]),
    (timedelta, ["PT1S", "1 day, 00:00:01"], ["soon"]),
    (Decimal, ["1.50", 1.5, "1e3"], ["1,50", "NaN", ""]),
    (Annotated[Decimal, Field(gt=Decimal(0), decimal_places=2)], ["0.01"], ["0", "-1", "0.001", 0.001]),
    (UUID, ["0" * 32], ["0"]),
    (UUID4, [], ["0" * 32]),
    (HttpUrl, ["https://example.com/é"], ["ftp://example.com", "example"]),
    (IPv4Address, ["192.0.2.1"], ["192.0.2"]),
    (StrictInt, [1], [1.0]),
    (Annotated[float, Field(multiple_of=0.1)], [0.3, 0.1 + 0.2], [0.35]),
    (Annotated[str, Field(pattern=r"^[\w\s-]+$")], ["Zoë Müller"], ["Zoë!"]),
    (Annotated[str, Field(pattern=re.compile("^(?!x)[a-z]+$", re.IGNORECASE))], ["ABC"], ["Xy"]),
    (Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2)], [" ab "], ["  "]),
    (Annotated[bytes, Field(max_length=2)], ["ab", {"$base64": "/w=="}], ["éé", {"$base64": "?"}, {"$base64": "////"}]),
    (set[int], [[1, 1]], [["a"]]),
    (dict[int, str], [{"1": "a"}], [{"one": "a"}]),
    (dict[date, int], [{"2027-03-15": 1}], [{"15/03/2027": 1}]),
    (dict[Level, int], [{"1": 1}], [{"2": 1}]),
    (dict[Annotated[str, Field(pattern=r"^\w+$")], int], [{"ë": 1}], [{"!": 1}, {"ë": "x"}]),
    (Annotated[Cat | Dog, Field(discriminator="kind")], [{"kind": "dog", "age": 1}], [{}, {"kind": "dog"}]),
    (Aliased, [{"docId": 1}, {"id": 1}, {"doc_id": 1}], [{}, {"id": "x"}]),
    (Trimmed, [{"name": " ab "}], [{"name": " a "}]),
    (Noted, [{"when": "soon"}], [{"when": 1}]),
    (Annotated[date, BeforeValidator(lambda text: "-".join(text.split("/")[::-1]))], ["15/03/2027"], []),
]


def door_of(annotation):
    return Check("It", json.loads(json.dumps(Codec(annotation).json_schema("validation"))))


@pytest.mark.parametrize(("annotation", "good", "bad"), CASES, ids=[repr(case[0])[:50] for case in CASES])
def test_the_door_takes_what_the_reader_takes_and_no_more(annotation, good, bad):
    door, reader = door_of(annotation), ValueReader(Codec(annotation))
    for data in (json.dumps(value).encode() for value in good):
        door.parse(data)
        reader.read(data)
    for data in (json.dumps(value).encode() for value in bad):
        with pytest.raises(Misfit):
            reader.read(data)
        with pytest.raises(Refused):
            pytest.fail(f"{door.parse(data)!r} was let in")


def test_a_refusal_names_the_field_and_gives_pydantics_reason():
    class Verdict(BaseModel):
        due: date | None = None

    with pytest.raises(Refused, match=r"at due: '2027-02-31' is refused\. .*day value is outside expected range"):
        door_of(Verdict).parse(b'{"due":"2027-02-31"}')


def test_a_schema_that_0_1_0_stored_is_read_with_pydantics_meaning_too():
    class Person(BaseModel):
        name: Annotated[str, Field(pattern=r"^[\w\s-]+$")]
        code: Annotated[str, Field(pattern=re.compile("^(?!x)"))]
        born: date

    check = Check("It", TypeAdapter(Person).json_schema())
    check.parse('{"name":"Zoë Müller","code":"a","born":"2001-01-01"}'.encode())
    with pytest.raises(Refused, match="born"):
        check.parse(b'{"name":"Zoe","code":"a","born":"2001-02-31"}')


class Scored(BaseModel):
    score: Annotated[int, Field(le=10)]
    cents: Annotated[int, Field(le=10), AfterValidator(lambda dollars: dollars * 100)]
    day: date


@pytest.mark.parametrize("wrong", [{"score": 11}, {"score": "1"}, {"cents": "1"}, {"day": "soon"}, {"day": None}])
@pytest.mark.parametrize("mark", [None, {}, {"fits": ["any"]}], ids=["plain", "marked", "stamped"])
def test_a_result_that_does_not_fit_is_refused_with_a_mark_or_without(wrong, mark):
    check = Check("It", Codec(Scored).json_schema("serialization"), is_output=True)
    right = {"score": 1, "cents": 1, "day": "2027-03-15"}
    data, fitting = (json.dumps(each).encode() for each in (right | wrong, right))
    check.parse(fitting if mark is None else marks.marked(mark, fitting))
    with pytest.raises(Refused, match=next(iter(wrong))):
        check.parse(data if mark is None else marks.marked(mark, data))


def test_a_first_validator_makes_a_new_version_since_values_must_then_pass_through_it():
    plain, checked = (Codec(each).json_schema("validation") for each in (int, Annotated[int, AfterValidator(abs)]))
    assert meaning_of(plain) != meaning_of(checked)
