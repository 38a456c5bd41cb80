"""A model's unset fields and a datetime's zone arrive as they were sent, and change no key."""

import dataclasses
from datetime import UTC, datetime, time, timedelta
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import pandas as pd
import pytest
from approval_flows import new_flow
from openai.types.chat import ChatCompletionMessage
from pydantic import BaseModel, Field, RootModel, TypeAdapter

from fanfold import END, Outputs, effect
from fanfold.testing import simulate
from fanfold_consumers.effects.functions import EffectFunction
from fanfold_consumers.effects.identity.likeness import of_arguments
from fanfold_schemas import marks, values
from fanfold_schemas.codec import admission
from fanfold_schemas.codec.origins import ListOf, Outside, ValueReader, Written
from fanfold_schemas.codec.typed import Codec, Misfit
from fanfold_schemas.validation import Check

BERLIN = ZoneInfo("Europe/Berlin")
DUE = datetime(2027, 10, 30, tzinfo=BERLIN)
TWICE = datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=BERLIN)


class Patch(BaseModel):
    email: str | None = None
    iban: str | None = None


class Wider(Patch):
    value: int = 0


class Order(BaseModel):
    value: Patch = Field(alias="change")
    due: datetime = DUE


@dataclasses.dataclass(frozen=True)
class Slot:
    at: datetime


class Pair(NamedTuple):
    patch: Patch
    at: datetime


def portrait(value):
    if isinstance(value, BaseModel):
        return type(value), sorted(value.model_fields_set), portrait(value.__dict__)
    if isinstance(value, dict):
        return list(map(portrait, value.items()))
    return list(map(portrait, value)) if isinstance(value, list | tuple) else repr(value)


CASES = [
    (Patch, Patch(iban=None)),
    (Patch, Wider(email="a")),
    (Patch | None, Patch()),
    (Order, Order(change=Patch(email='},"value":'))),
    (list[Patch], [Patch(email="a", iban="b"), Patch(iban="c")]),
    (RootModel[list[Patch]], RootModel[list[Patch]]([Patch(email="a")])),
    (dict[int, Patch], {7: Patch(email="a")}),
    (ChatCompletionMessage, ChatCompletionMessage(role="assistant", content="x")),
    *((annotation, moment) for annotation in (datetime, Any) for moment in (DUE, TWICE, TWICE.replace(tzinfo=None))),
    (datetime, datetime(2027, 3, 28, 2, 30, tzinfo=BERLIN)),  # the clocks skip it
    (time, time(2, 30, fold=1)),
    (Slot, Slot(TWICE)),
    (Pair, Pair(Patch(), DUE)),
    (set[datetime], {DUE}),
    (dict[datetime, int], {DUE: 1}),
    (Any, pd.Timestamp(TWICE)),
]


@pytest.mark.parametrize(("annotation", "value"), CASES)
def test_it_arrives_by_every_way_with_the_key_that_it_had(annotation, value):
    codec = Codec(annotation)
    data = codec.encode(value)
    listing = Codec(list[annotation])
    [key], [item] = values.split_list(listing.encode([value]))
    given = Check("It", codec.json_schema("validation")).simplest(admission.sent(value))
    arrived = [
        codec.decode(data),
        codec.decode(item),
        *ValueReader(listing, ListOf(Written(codec))).read(b"[%b]" % data),
        ValueReader(codec, Outside(codec)).read(given),
        ValueReader(codec, Outside(codec)).read(admission.given(codec, value)),
    ]
    assert list(map(portrait, arrived)) == [portrait(value)] * 5
    old = TypeAdapter(annotation).dump_json(value, by_alias=True, serialize_as_any=type(value) is Wider)
    assert (marks.plain(data), [key]) == (old, values.split_list(b"[%b]" % old)[0])


def test_a_value_that_has_nothing_to_lose_has_no_mark():
    assert Codec(Patch).encode(Patch(email="a", iban=None)) == b'{"email":"a","iban":null}'
    assert Codec(datetime).encode(datetime(2027, 1, 1, tzinfo=UTC)) == b'"2027-01-01T00:00:00Z"'
    assert not Codec(RootModel[list[str]]).traits.has_details


def test_a_sender_cannot_move_an_instant_by_its_zone_or_name_one_that_does_not_exist():
    read = ValueReader(Codec(datetime)).read
    noon = b'"2027-01-01T12:00:00Z"'
    assert read(marks.marked({"also": {"zone": "Asia/Tokyo"}}, noon)) == read(noon)
    with pytest.raises(Misfit, match="Nowhere"):
        read(marks.marked({"also": {"zone": "Nowhere"}}, noon))


def test_an_effect_that_0_1_0_recorded_has_the_same_arguments():
    def call(patch: Patch, at: datetime) -> None: ...

    function = EffectFunction(call)
    given = function.encode({"patch": Patch(email="a"), "at": TWICE})
    recorded = b'{"patch":{"email":"a","iban":null},"at":"2027-10-31T02:30:00+01:00"}'
    assert function.same(recorded, given)
    assert of_arguments(function, recorded) == of_arguments(function, given)


def test_a_patch_stays_a_patch_through_a_run_an_edit_and_an_update():
    flow, saved = new_flow(input=Order), []

    @effect(keep="It is saved.")
    def save(patch: Patch, due: datetime) -> None:
        saved.append((patch.model_dump(exclude_unset=True), (due + timedelta(days=2)).isoformat()))

    save.update(save)

    @flow.task()
    def orders(input: Order) -> list[Order]:
        return [input]

    @flow.fanout(over=orders, key="due")
    def check(order: Order) -> Order:
        return order

    @flow.task(effects=[save])
    def apply(check: Outputs[Order]) -> None:
        [order] = check
        save(order.value, order.due)

    flow.wait("done", after=apply, edges={"approve": END})
    simulate(flow, Order(change=Patch(email="a"), due=DUE)).rerun(set={"change.email": "b"})
    assert saved == [({"email": email}, "2027-11-01T00:00:00+01:00") for email in "ab"]
