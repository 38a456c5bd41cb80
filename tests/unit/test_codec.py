"""One value across one edge, for the cases that people meet. `test_value_properties` covers their combinations."""

import dataclasses
import enum
import math
import os
import re
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import pytest
from generated_types import portrait
from openai.types.chat import ChatCompletion, ChatCompletionMessageParam
from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    SecretStr,
    SerializeAsAny,
    StringConstraints,
    computed_field,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)

from fanfold_schemas import marks, values
from fanfold_schemas.codec.origins import OUTSIDE, ListOf, ObjectOf, ValueReader, Written
from fanfold_schemas.codec.typed import ANY, Codec, Misfit
from fanfold_schemas.validation import Check

SAME = object()


def carried(value, written, read=SAME):
    codec = Codec(written)
    data = codec.encode(value)
    Check("It", codec.json_schema("serialization"), is_output=True).parse(data)
    return ValueReader(Codec(written if read is SAME else read), Written(codec)).read(data)


def shown(value, written):
    return values.parse_plain(Codec(written).encode(value))


class Approve(BaseModel):
    reason: str


class Refuse(BaseModel):
    reason: str


class Message(BaseModel, extra="forbid"):
    text: str


class ToolMessage(Message):
    call_id: str


class Thread(Message):
    first: Message


class Reply(BaseModel):
    to: "Reply | None" = None


class SignedReply(Reply):
    by: str


Cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


class Price(BaseModel):
    amount: Annotated[int, Field(le=10), AfterValidator(lambda dollars: dollars * 100)]


class Computed(BaseModel, extra="forbid"):
    text: str

    @computed_field
    @property
    def words(self) -> int:
        return len(self.text.split())


class Excluded(BaseModel):
    raw: str = Field("", exclude=True)
    needed: bytes = Field(exclude=True)


class ToolCall(BaseModel):
    arguments: Json[dict[str, int]]


class Stamped(BaseModel):
    at: datetime

    @field_serializer("at")
    def as_number(self, at):
        return at.toordinal()


class Flattened(BaseModel):
    parts: list[str]

    @model_serializer
    def joined(self):
        return "/".join(self.parts)


class Tags(BaseModel):
    tags: Annotated[list[str], BeforeValidator(lambda text: text.split(",")), PlainSerializer(",".join)]


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Unchecked(BaseModel):
    name: str = Field("", min_length=1)
    count: int = None
    share: float = 0


class Strict(BaseModel, strict=True):
    day: date
    pair: tuple[int, int]


class Tree(BaseModel):
    children: list["Tree | Approve | Refuse"] = []


class Guarded(BaseModel):
    name: str
    _lock: Any = PrivateAttr(default_factory=threading.Lock)

    def __eq__(self, other):
        return self.name == other.name and type(self._lock) is type(other._lock)


@dataclasses.dataclass
class Scaled:
    size: int
    by: dataclasses.InitVar[int]

    def __post_init__(self, by):
        self.size *= by
        self.note = f"times {by}"


class Slug(str):
    pass


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Approve | Refuse, Refuse(reason="fraud")),
        (list[Message], [Message(text="a"), ToolMessage(text="42", call_id="c1")]),
        (dict[str, SerializeAsAny[Message]], {"a": ToolMessage(text="42", call_id="c1")}),
        (Message, ToolMessage(text="42", call_id="c1")),
        (Thread, Thread(text="a", first=ToolMessage(text="42", call_id="c1"))),
        (Reply, Reply(to=SignedReply(by="support"))),
        (BaseModel, Refuse(reason="fraud")),
        (Price, Price(amount=5)),
        (Computed, Computed(text="a b")),
        (Excluded, Excluded(raw="page text", needed=b"\xff")),
        (ToolCall, ToolCall(arguments='{"a": 1}')),
        (Stamped, Stamped(at=datetime(2027, 3, 15, 8))),
        (Flattened, Flattened(parts=["a/b", "c"])),
        (Tags, Tags(tags="a,b")),
        (Access, Access.READ | Access.WRITE),
        (Strict, Strict(day=date(2027, 3, 15), pair=(1, 2))),
        (Tree, Tree(children=[Tree(children=[Refuse(reason="deep")])])),
        (Scaled, Scaled(2, by=3)),
        (Annotated[str, Field(pattern=r"^[\w\s-]+$")], "Zoë Müller"),
        (Annotated[str, Field(pattern=re.compile("^abc$", re.IGNORECASE))], "ABC"),
        (Annotated[str, Field(pattern=r"(?i)^abc$")], "ABC"),
        (Annotated[float, Field(multiple_of=0.1)], 0.1 + 0.2),
        (Annotated[bytes, Field(min_length=4)], "éé".encode()),
        (int | float | str | date, "2027-03-15"),
        (int | float | str | date, date(2027, 3, 15)),
        (float | int, 1),
        (Decimal | str, "1.5"),
        (dict[int | str, bytes], {1: b"\xff", "a": b"a"}),
        (Any, {1: (2, 3), "at": date(2027, 3, 15), "raw": b"\xff", "text": b"a", "set": {"b", "a"}}),
        (Any, [Counter("aab"), defaultdict(list, a=[1]), Fraction(1, 3), 1 + 2j, Slug("a"), re.compile("a", re.I)]),
        (Any, {"$fanfold": {"type": "datetime:date"}, "value": "2027-03-15"}),
        (Any, {"$base64": "/w=="}),
        (object, Price(amount=5)),
    ],
    ids=lambda each: repr(each)[:40],
)
def test_a_value_arrives_as_it_was_sent(annotation, value):
    assert portrait(carried(value, annotation)) == portrait(value)


def test_what_pydantic_does_not_validate_is_not_refused_later():
    assert carried(Unchecked(), Unchecked) == Unchecked()
    assert carried("ABC", Annotated[str, StringConstraints(pattern="^[A-Z]+$", to_lower=True)]) == "abc"


def test_attributes_and_resources_that_a_class_makes_arrive():
    assert carried(Scaled(2, by=3), Scaled).note == "times 3"
    assert carried(Guarded(name="a"), Guarded) == Guarded(name="a")
    assert carried({"it": Guarded(name="a")}, Any) == {"it": Guarded(name="a")}


@pytest.mark.parametrize(
    ("annotation", "value", "plain"),
    [
        (Approve | Refuse, Refuse(reason="fraud"), {"reason": "fraud"}),
        (Message, ToolMessage(text="42", call_id="c1"), {"text": "42", "call_id": "c1"}),
        (Excluded, Excluded(raw="hidden", needed=b""), {}),
        (list[bytes], [b"text", b"\xff"], ["text", {"$base64": "/w=="}]),
        (Any, {"at": date(2027, 3, 15), "v": np.float32([0.5, 1])}, {"at": "2027-03-15", "v": [0.5, 1.0]}),
        (Any, pd.DataFrame({"a": [1, 2]}), [{"a": 1}, {"a": 2}]),
    ],
)
def test_the_plain_form_is_what_a_person_would_write(annotation, value, plain):
    assert shown(value, annotation) == plain


def test_a_types_code_runs_once():
    calls = Counter()

    class Busy(BaseModel):
        number: int
        made: int = Field(default_factory=lambda: calls.update(["factory"]) or 1)

        @field_validator("number", mode="wrap")
        @classmethod
        def around(cls, number, validate):
            calls["field"] += 1
            return validate(number)

        @model_validator(mode="wrap")
        @classmethod
        def whole(cls, data, validate):
            calls["wrap"] += 1
            return validate(data)

        @model_validator(mode="after")
        def after(self):
            calls["after"] += 1
            return self

    class Busier(Busy):
        model_config = ConfigDict(revalidate_instances="always")

        def model_post_init(self, _):
            calls["post_init"] += 1

    for cls in (Busy, Busier):
        for written, read in [(cls, cls), (cls, cls | None), (Any, cls), (cls, Busy), (cls | int, int | cls)]:
            calls.clear()
            value = cls(number=1)
            assert carried(value, written, read) == value
            assert set(calls.values()) == {1}, (written, read)


@pytest.mark.parametrize(
    ("written", "value", "read", "arrives"),
    [
        (Refuse, Refuse(reason="x"), Approve | Refuse, Refuse(reason="x")),
        (ToolMessage, ToolMessage(text="a", call_id="c"), Message, ToolMessage(text="a", call_id="c")),
        (str, "2027-03-15", date | str, "2027-03-15"),
        (Approve | Refuse, Refuse(reason="x"), Approve, Approve(reason="x")),
        (Approve | Refuse, Refuse(reason="x"), Any, {"reason": "x"}),
        (Approve | Refuse, Refuse(reason="x"), dict[str, str], {"reason": "x"}),
        (list[Approve], [Approve(reason="x")], list, [{"reason": "x"}]),
        (date, date(2027, 3, 15), Any, "2027-03-15"),
        (bytes, b"\xff", Any, b"\xff"),
        (Any, {"at": date(2027, 3, 15)}, dict[str, str], {"at": "2027-03-15"}),
        (Any, Refuse(reason="x"), dict, {"reason": "x"}),
        (Any, np.float32([0.5]), list[float], [0.5]),
        (dict, {"amount": 5}, Price, Price(amount=5)),
        (Cents, 5, Cents | None, 500),
        (int, 5, Cents, 500),
        (Base64Bytes, b"YQ==", Base64Bytes, b"a"),
    ],
)
def test_a_reader_with_another_annotation(written, value, read, arrives):
    assert portrait(carried(value, written, read)) == portrait(arrives)


def test_lists_and_run_outputs_hold_marked_values_beside_plain_ones():
    verdicts, codec, prices = [Approve(reason="a"), Refuse(reason="b")], Codec(Approve | Refuse), Codec(Price)
    listed = values.array_of(list(map(codec.encode, verdicts)))

    class Output(BaseModel):
        verdicts: list[Approve | Refuse]
        price: Price

    origin = ObjectOf({"verdicts": ListOf(Written(codec)), "price": Written(prices)})
    data = values.object_of({"verdicts": listed, "price": prices.encode(Price(amount=5))})
    assert ValueReader(Codec(Output), origin).read(data) == Output(verdicts=verdicts, price=Price(amount=5))
    assert ValueReader(ANY, origin).read(data) == {
        "verdicts": [{"reason": "a"}, {"reason": "b"}],
        "price": {"amount": 500},
    }


def test_an_iterable_arrives_as_a_list_that_can_be_read_twice():
    class Chat(BaseModel):
        lines: Iterable[str]

    history = [
        {"role": "user", "content": [{"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}]},
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": ""}}],
        },
    ]
    assert carried(history, list[ChatCompletionMessageParam]) == history
    assert carried(Chat(lines=iter("ab")), Chat).lines == ["a", "b"]
    assert carried({"lines": iter([b"\xff", b"b"])}, Any) == {"lines": [b"\xff", b"b"]}


def test_an_sdks_answer_arrives():
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "hi"}}
    answer = ChatCompletion.construct(id="c", object="chat.completion", created=1, model="m", choices=[choice], own=1)
    object.__setattr__(answer, "_request_id", "req_1")
    assert marks.SIGN not in marks.without_details(Codec(ChatCompletion).encode(answer))
    assert carried(answer, ChatCompletion) == answer == carried({"reply": answer}, Any)["reply"]


VECTOR = np.array([0.1, 0.5], dtype=np.float32)


@pytest.mark.parametrize(
    "value",
    [VECTOR, VECTOR.max(), VECTOR.argmax(), VECTOR[0] > 0, np.float64(0.5), np.str_("a"), np.zeros((0, 3)), np.eye(2)],
    ids=repr,
)
def test_numpy_arrives_under_a_loose_annotation(value):
    arrived = carried({"v": value}, dict[str, Any])["v"]
    assert (type(arrived), arrived.dtype, arrived.shape) == (type(value), value.dtype, value.shape)
    assert np.array_equal(arrived, value)


def test_numpy_arrives_in_a_dataclass_and_by_a_types_own_serializer():
    @dataclasses.dataclass
    class Hit:
        score: float
        vector: list[float]

    class Embedded(BaseModel):
        vector: Annotated[Any, PlainValidator(np.float32), PlainSerializer(np.ndarray.tolist, list[float])]

    assert carried(Hit(VECTOR.max(), VECTOR), Hit).vector.dtype == np.float32
    assert np.array_equal(carried(Embedded(vector=VECTOR), Embedded).vector, VECTOR)


def test_pandas_arrives():
    frame = pd.DataFrame({"text": ["a", "b"], "at": pd.to_datetime(["2027-03-15", "2027-03-16"])}, index=[7, 9])
    pd.testing.assert_frame_equal(carried(frame, Any), frame)
    for series in (frame["text"], frame["at"], pd.Series([0.5, 1.5])):
        pd.testing.assert_series_equal(carried(series, Any), series)
    assert carried(frame["text"], Any, list[str]) == ["a", "b"]


class Login(BaseModel):
    password: SecretStr = Field(exclude=True)


class Connected(BaseModel):
    client: Any = Field(None, exclude=True)


def mutated():
    value = Approve(reason="x")
    value.reason = 1
    return value


@pytest.mark.parametrize(
    ("annotation", "value", "words"),
    [
        (Any, {1: "a", "1": "b"}, "same text"),
        (Any, np.array([math.nan]), "NaN"),
        (Login, Login(password="hunter2"), "secret"),
        (Connected, Connected(client=threading.Lock()), "unknown type"),
        (Any, defaultdict(lambda: 1), "factory"),
        (Approve, mutated(), "reason"),
        (Literal["a"], "b", "'a'"),
    ],
)
def test_what_cannot_arrive_is_refused_where_it_is_written(annotation, value, words):
    with pytest.raises(Misfit, match=words) as refusal:
        Codec(annotation).encode(value)
    assert "hunter2" not in str(refusal.value)


def test_a_reader_does_not_guess_at_a_class_that_is_gone():
    codec = Codec(Approve | Refuse)
    with pytest.raises(Misfit, match="Declined, a class that this worker does not have"):
        codec.decode(codec.encode(Refuse(reason="x")).replace(b"Refuse", b"Declined"))


def test_a_mark_from_outside_makes_only_the_classes_that_the_annotation_names():
    data = ANY.encode(Refuse(reason="x"))
    assert ValueReader(Codec(Approve | Refuse), OUTSIDE).read(data) == Refuse(reason="x")
    assert ValueReader(ANY, OUTSIDE).read(data) == {"reason": "x"}
    assert ValueReader(ANY, OUTSIDE).read(marks.literal(data)) == values.parse(data)


def test_a_set_has_the_same_bytes_in_every_process():
    script = (
        "from fanfold_schemas.codec.typed import ANY, Codec; members = set('abcdefg');"
        "print(Codec(set[str]).encode(members), ANY.encode({'in': members | {None, (1, 'a')}}))"
    )
    runs = ({**os.environ, "PYTHONHASHSEED": seed} for seed in "12")
    assert len({subprocess.check_output([sys.executable, "-c", script], env=env) for env in runs}) == 1
