"""Declaring effects, calling them outside a run, and reading their arguments."""

import asyncio
import socket

import psycopg
import pytest
from pydantic import BaseModel, Field, SecretStr

from fanfold import Context, Workflow, WorkflowError, effect, resource
from fanfold.testing import simulate
from fanfold_consumers.effects.functions import EffectFunction


@resource
async def notebook():
    return []


def plain(value: int) -> None: ...
def connected(value: int, connection: psycopg.Connection) -> None: ...
async def wrongly_connected(connection: psycopg.Connection) -> None: ...
def with_socket(line: socket.socket) -> None: ...
def with_rest(*values: int) -> None: ...
def misnamed(amount: int) -> None: ...


@pytest.mark.parametrize(
    ("function", "options", "undo", "message"),
    [
        (plain, {}, None, "no way to be undone"),
        (plain, {"keep": "why"}, plain, "more than one"),
        (plain, {"manual": " "}, None, "a sentence for a person"),
        (plain, {"transactional": True}, plain, "annotated psycopg.Connection"),
        (connected, {}, plain, "transactional=True"),
        (wrongly_connected, {"transactional": True, "keep": "why"}, None, "as a psycopg.AsyncConnection"),
        (with_socket, {"keep": "why"}, None, "cannot be recorded as JSON"),
        (with_rest, {"keep": "why"}, None, "recorded by name"),
        (plain, {}, misnamed, "It may take value, result and ctx"),
    ],
)
def test_what_cannot_work_is_refused_at_load(function, options, undo, message):
    with pytest.raises(WorkflowError, match=message):
        declared = effect(**options)(function)
        if undo:
            declared.undo(undo)
        declared.check()


def test_outside_a_step_an_effect_calls_its_function():
    @effect(keep="why")
    def note(ctx: Context, text: str, notebook, times: int = 1) -> str:
        notebook.extend([text] * times)
        return ctx.idempotency_key

    @effect(keep="why")
    async def put(key: str, value: int) -> tuple[str, int]:
        return key, value

    pages = []
    assert note("a", key="ignored", notebook=pages) != note("b", times=2, notebook=pages)
    assert pages == ["a", "b", "b"]
    assert asyncio.run(put("k", 1)) == asyncio.run(put(key="k", value=1)) == ("k", 1)
    with pytest.raises(TypeError, match=r"put\(\): missing a required argument: 'value'"):
        put("k")


class Case(BaseModel):
    tags: set[str]
    title: str = Field("", serialization_alias="Title")


def save(case: Case, ratio: float = 0.5, password: SecretStr | None = None) -> None: ...


def test_arguments_are_compared_by_value_and_refused_unless_they_can_be_read_back():
    function = EffectFunction(save)
    arguments = {"case": Case(tags={"a", "b"}, title="x\0"), "ratio": 0.5, "password": None}
    encoded = function.encode(arguments)
    assert function.decode(encoded) == arguments
    for tags in (b'["a","b"]', b'["b","a"]'):
        assert function.same(b'{"case":{"Title":"x\\u0000","tags":%b}}' % tags, encoded)
    assert not function.same(b'{"case":{"tags":["a","b"]}}', encoded)
    assert not function.same(b'{"retired":1}', encoded)
    for wrong, message in [({"ratio": float("nan")}, "NaN"), ({"password": SecretStr("x")}, "holds a secret")]:
        with pytest.raises(ValueError, match=message):
            function.encode(arguments | wrong)


def test_a_def_effect_and_an_async_undo_share_a_resource_under_an_async_handler():
    pages = []

    @effect
    def note(text: str, notebook) -> int:
        notebook.append(text)
        return len(notebook)

    @note.undo
    async def cross_out(result: int, notebook) -> None:
        notebook.append(-result)
        pages[:] = notebook

    flow = Workflow("notes")

    @flow.task(effects=[note])
    async def write(ctx: Context) -> int:
        total = note("a", key=1) + note("b", key=2)
        assert ctx.attempt == 2
        return total

    flow.wait("review", after=write, payload=str)
    run = simulate(flow).cancel(undo=True)
    assert (run.output_of("write"), pages) == (3, ["a", "b", -2, -1])
    recorded = [(each.name, each.arguments, each.state) for each in run.effects]
    assert recorded == [("note", {"text": "a"}, "undone"), ("note", {"text": "b"}, "undone")]


def test_another_effect_is_refused_as_an_undo_or_update_when_it_is_declared():
    first, second = effect(lambda: None), effect(lambda: None)
    for declare, function in ((first.update, second), (first.undo, second), (first.undo, first)):
        with pytest.raises(WorkflowError, match="Give it a plain function"):
            declare(function)
