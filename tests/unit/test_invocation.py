"""Binding, calling and encoding, which need no servers."""

import asyncio
import functools
import json
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, closing
from typing import Any

import pytest
from pydantic import BaseModel, Field

from fanfold import Context, History, Outputs, Refused, Reject, Workflow, resource
from fanfold.testing.memory import services_without_runs
from fanfold.workflow.loader import app_of
from fanfold_consumers.api.outputs import stored_outputs
from fanfold_consumers.errors import Held
from fanfold_consumers.handler.invocation import Invocation, Invoker
from fanfold_foundation.logs import current_ids
from fanfold_schemas import limits, values
from fanfold_schemas.causes import decode_cause
from fanfold_schemas.causes.effects import ArgumentsChanged
from fanfold_schemas.envelopes import RESULT
from fanfold_schemas.ids import Ids


class Blobs(dict):
    def put(self, blob):
        self[blob[:3]] = blob

    def get(self, *place):
        return self[place]


class Bench:
    def __init__(self, function, **options):
        flow = Workflow("bench")
        flow.fanout(over="input", name="node", **options)(function)
        self.store = Blobs()
        self.invoker = Invoker(services_without_runs(app_of(flow), self.store))

    def result(self, *items, node="node", arguments=None):
        steps = [
            {"step_id": f"1.{index}.1", "key": f"k{index}", "item": json.dumps(item).encode()}
            for index, item in enumerate(items)
        ]
        work = {"workflow": "bench", "node": node, "generation": 1, "visit": 1, "isolated": False, "steps": steps}
        work["arguments"] = arguments or {}
        return self.invoker.invoke(Invocation(self.invoker, Ids("run", "1.0.1", "trace"), work))

    def __call__(self, *items, **options):
        """For each item: its output, or the kind and first line of its failure."""
        return [
            json.loads(values.resolve(self.store, outcome["output"]))
            if outcome["kind"] == "succeeded"
            else (outcome["kind"], outcome["error"].partition("\n")[0])
            for outcome in self.result(*items, **options)["outcomes"]
        ]


@pytest.fixture
def bench():
    with ExitStack() as stack:

        def make(function, **options):
            made = Bench(function, **options)
            stack.enter_context(closing(made.invoker))
            return made

        yield make


class Point(BaseModel):
    x: float | None = None
    extra: Any = None


class Aliased(BaseModel):
    both: int = Field(0, alias="Both")
    written: int = Field(0, serialization_alias="Written")
    read: int = Field(0, validation_alias="Read")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no")


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (ValueError("bad\0\ud800"), ("error", "ValueError: bad\ufffd?")),
        (SystemExit(2), ("error", "SystemExit: 2")),
        (asyncio.CancelledError(), ("error", "CancelledError")),
        (Unprintable(), ("error", "Unprintable: (its __str__ raised)")),
        (Reject("empty"), ("rejected", "Reject: empty")),
        (ExceptionGroup("tasks", [Reject("empty")]), ("rejected", "Reject: empty")),
        (BaseExceptionGroup("tasks", [ValueError(), Held("in doubt")]), ("held", "Held: in doubt")),
    ],
)
def test_whatever_a_handler_raises_is_an_outcome(bench, error, outcome):
    def plain(item: int) -> int:
        raise error

    async def awaited(item: int) -> int:
        raise error

    assert bench(plain)(1) == bench(awaited)(1) == [outcome]


def test_an_async_handler_may_hide_behind_a_plain_decorator(bench):
    async def handler(item: int) -> str:
        return current_ids.get().run_id

    assert bench(functools.wraps(handler)(lambda item: handler(item)))(1) == ["run"]


def test_a_wrong_item_or_output_is_invalid_and_a_dict_may_stand_for_a_model(bench):
    def handler(item: int) -> Point:
        return [{"x": 1}, "text", Point(x=math.nan), Point(extra=[{"a": math.inf}]), Point(extra=object())][item]

    run = bench(handler)
    assert run(0) == [{"$fanfold": {"also": {"unset": ["extra"]}}, "value": {"x": 1, "extra": None}}]
    assert [run(item)[0][0] for item in (1, 2, 3, 4, "one")] == ["invalid"] * 5
    assert "NaN" in run(2)[0][1]
    assert run("one")[0][1].startswith("Invalid: The item does not fit")


def test_aliased_fields_come_back_as_they_went_in(bench):
    def echo(item: list[Aliased]) -> list[int]:
        return [item[0].both, item[0].written, item[0].read]

    def make(item: int) -> Aliased:
        return Aliased(Both=1, written=2, Read=3)

    assert bench(echo)(bench(make)(0)) == [[1, 2, 3]]


def test_each_call_gets_its_own_arguments_context_and_ids(bench):
    def handler(item: int, input: Any, ctx: Context) -> Any:
        input.append(item)
        return [input, ctx.key, ctx.attempt, ctx.error, current_ids.get().run_id]

    run = bench(handler)
    arguments = {"input": values.stow(run.store, "run", b"[0]", 0), "@run": b'{"cause":"first","error":"why"}'}
    assert run(1, arguments=arguments) == [[[0, 1], "k0", 1, "why", "first"]]
    run.store.clear()
    assert run(2, arguments=arguments)[0][0] == [0, 2]


def test_work_for_other_code_is_handed_back(bench):
    def handler(item: int, input: list[int]) -> int:
        return item

    run = bench(handler)
    assert [run(1)[0][0], run(1, node="newer")[0][0]] == ["returned", "returned"]


@pytest.mark.parametrize("awaited", [False, True])
def test_a_batch_is_split_to_find_its_culprits(bench, awaited):
    def plain(items: list[int]) -> list[int]:
        if any(item % 10 == 7 for item in items):
            raise ValueError("seven")
        return [Reject("zero") if item == 0 else item for item in items]

    async def waiting(items: list[int]) -> list[int]:
        return plain(items)

    outcomes = bench(waiting if awaited else plain, batch=128)(*range(127), "text")
    assert outcomes[0] == ("rejected", "Reject: zero")
    assert outcomes[1:127] == [("error", "ValueError: seven") if n % 10 == 7 else n for n in range(1, 127)]
    assert outcomes[127][0] == "invalid"


@pytest.mark.parametrize(("error", "most_calls"), [(ValueError("é" * 9000), 41), (Held("wait"), 1)])
def test_a_batch_that_always_fails_costs_few_calls_and_fits_one_record(bench, error, most_calls):
    calls = []

    def handler(items: list[int]) -> list[int]:
        calls.append(items)
        raise error

    result = bench(handler, batch=1000).result(*range(1000))
    assert len(calls) <= most_calls
    assert len(RESULT.encode(result)) <= limits.RECORD_BYTES
    assert len({outcome["kind"] for outcome in result["outcomes"]}) == 1


def test_a_batch_must_answer_for_each_item_and_its_large_outputs_go_by_reference(bench):
    def short(items: list[int]) -> list[int]:
        return []

    def large(items: list[int]) -> list[str]:
        return [str(item) * 100_000 for item in items]

    assert {kind for kind, _ in bench(short, batch=4)(1, 2)} == {"error"}
    run = bench(large, batch=20)
    assert len(RESULT.encode(run.result(*range(20)))) <= limits.RECORD_BYTES
    assert run(*range(20)) == large(range(20))


def test_generators_are_stored_in_chunks_and_their_keys_checked(bench):
    def plain(count: int) -> Iterator[dict[str, int]]:
        if count < 0:
            raise Refused("the handler's own")
        yield from ({"id": number % 2400} for number in range(count))

    async def awaited(count: int) -> AsyncIterator[dict[str, int]]:
        for element in plain(count):
            yield element

    for run in (bench(plain), bench(awaited)):
        assert run(0) + run(2500) == [[], list(plain(2500))]
        assert len(run.store) == 3
        [(kind, error)] = run(2401, arguments={"@run": b'{"unique":["id"]}'})
        assert (kind, "Duplicate keys in 'id': '0'" in error) == ("invalid", True)
        assert run(-1) == [("error", "Refused: the handler's own")]


LIFE = []


@resource
async def connection() -> AsyncIterator[str]:
    LIFE.append("try")
    if len(LIFE) == 1:
        raise OSError("refused")
    yield "open"
    LIFE.append("closed")


def test_a_resource_is_tried_again_then_kept_then_torn_down():
    def handler(item: int, connection: str) -> str:
        return connection

    run = Bench(handler)
    assert run(1) == [("error", "FanfoldError: The resource 'connection' could not be made: OSError: refused")]
    assert run(1) == run(2) == ["open"]
    run.invoker.close()
    assert LIFE == ["try", "try", "closed"]


def test_outputs_and_history_for_unit_tests():
    async def gather(outputs):
        return [output async for output in outputs]

    outputs = Outputs.of({"a": 1, "b": 2}, failed={"c": "boom"})
    assert (list(outputs), len(outputs), dict(outputs.items())) == ([1, 2], 2, {"a": 1, "b": 2})
    assert [(item.key, item.error) for item in outputs.failed] == [("c", "boom")]
    assert asyncio.run(gather(Outputs.of(range(600)))) == list(range(600))
    assert list(stored_outputs(Blobs(), b"[]", int)) == []
    assert (History([1, 2])[-1], list(History([1, 2])), bool(History())) == (2, [1, 2], False)


@pytest.mark.parametrize(("items", "key"), [(1, "k"), (limits.BATCH, "k" * limits.KEY_CHARS)])
def test_an_outcome_carries_its_errors_cause_and_still_fits_a_record(bench, items, key):
    cause = ArgumentsChanged("r" * limits.RUN_ID_CHARS, "charge", key)

    def hold(numbers: list[int]) -> list[int]:
        raise Held(cause)

    result = bench(hold, batch=items).result(*range(items))
    assert {(outcome["kind"], decode_cause(outcome["cause"])) for outcome in result["outcomes"]} == {("held", cause)}
    assert len(RESULT.encode(result)) <= limits.RECORD_BYTES
