"""An effect's arguments reach its undo, and its result its handler, as they were sent."""

import math
from datetime import date
from typing import Annotated, Any

import numpy as np
import pytest
from generated_types import portrait
from pydantic import AfterValidator, BaseModel, Field

from fanfold import Workflow, effect
from fanfold.testing import simulate
from fanfold_consumers.effects.functions import EffectFunction


class Approve(BaseModel):
    reason: str


class Refuse(BaseModel):
    reason: str


class Price(BaseModel):
    cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


class Page(BaseModel):
    raw: str = Field("", exclude=True)
    notes: dict[str, Any] = {}


@pytest.mark.parametrize(
    ("annotation", "sent"),
    [
        (Approve | Refuse, Refuse(reason="fraud")),
        (Price, Price(cents=5)),
        (Page, Page(raw="text")),
        (bytes, b"\xff"),
        (Any, {"on": date(2027, 3, 15), 1: (2,)}),
    ],
)
def test_arguments_and_results_arrive(annotation, sent):
    flow, seen = Workflow("filing"), []

    @effect()
    def file(value: annotation) -> annotation:
        seen.append(value)
        return value

    @file.undo
    def unfile(value, result) -> None:
        seen.extend([value, result])

    @flow.task(effects=[file])
    def act() -> None:
        seen.append(file(sent))

    flow.wait("hold", after=act)
    run = simulate(flow)
    assert run.cancel(undo=True).rerun().rerun().status == "waiting"
    assert list(map(portrait, seen)) == [portrait(sent)] * 7


def recording(annotation):
    def call(value: annotation) -> annotation: ...

    return EffectFunction(call)


@pytest.mark.parametrize(
    ("annotation", "recorded", "given", "is_same"),
    [
        (Approve | Refuse, Approve(reason="x"), Refuse(reason="x"), False),
        (Page, Page(), Page(raw="text"), False),
        (Any, np.array([1, 2]), np.array([1, 3]), False),
        (Any, Approve(reason="x"), Refuse(reason="x"), False),
        (Any, b'{"value":{"on":"2027-03-15"}}', {"on": date(2027, 3, 15)}, True),
        (Any, b'{"value":{"reason":"x"}}', Refuse(reason="x"), True),
        (Any, b'{"value":{"on":"2027-03-15"}}', {"on": date(2027, 3, 16)}, False),
        (set[str], b'{"value":["b","a"]}', {"a", "b"}, True),
    ],
)
def test_whether_arguments_have_changed_also_since_0_1_0_recorded_them(annotation, recorded, given, is_same):
    function = recording(annotation)
    recorded = recorded if isinstance(recorded, bytes) else function.encode({"value": recorded})
    assert function.same(recorded, function.encode({"value": given})) is is_same


def test_a_result_is_never_refused():
    class Reply(dict):
        pass

    reply = Reply(id=1)
    reply.client, loose = object(), recording(Any)
    assert loose.decode_result(loose.encode_result(reply)) == {"id": 1}
    assert math.isnan(loose.decode_result(loose.encode_result(math.nan)))
    assert loose.encode_result(object()) is None
    with pytest.raises(ValueError, match="recorded result"):
        recording(Price).decode_result(recording(Price).encode_result({"cents": "five"}))
