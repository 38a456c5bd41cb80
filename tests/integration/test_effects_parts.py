"""Declaring effects, calling them outside a run, and the parts under the ledger."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psycopg
import pytest
from apps.effects_receiver import Receiver
from harness import until
from pydantic import BaseModel, Field, SecretStr

from fanfold import Context, Settings, Workflow, WorkflowError, effect, resource
from fanfold.workflow.loader import app_of
from fanfold_consumers.effects.errors import leaves_doubt
from fanfold_consumers.effects.functions import Function
from fanfold_consumers.handler.invocation import Invocation, Invoker
from fanfold_consumers.step.execution import Services
from fanfold_consumers.step.group_commit import Grouper
from fanfold_foundation.postgres import Database
from fanfold_schemas.ids import Ids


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
    function = Function(save)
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


def test_a_client_library_s_error_leaves_doubt_only_if_the_request_may_have_arrived():
    def doubt(url):
        with pytest.raises(RuntimeError) as raised, httpx2.Client(trust_env=False, timeout=0.2) as client:
            try:
                client.post(url, json=["write", None, True]).raise_for_status()
            except httpx2.HTTPError as error:
                raise RuntimeError("as an SDK wraps it") from error
        return leaves_doubt(raised.value)

    with contextlib.closing(Receiver()) as receiver, socket.socket() as deaf:
        receiver.plan("write", 400, 500, 502, "drop")
        receiver.gate("write")
        assert [doubt(receiver.url) for _ in range(5)] == [False, False, True, True, True]
        deaf.bind(("127.0.0.1", 0))
        assert not doubt(f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(psycopg.OperationalError) as refused:
            psycopg.connect(host="127.0.0.1", port=deaf.getsockname()[1])
    assert not leaves_doubt(refused.value)
    for later, earlier in [(TimeoutError(), ConnectionRefusedError()), (ConnectionRefusedError(), BrokenPipeError())]:
        later.__context__ = earlier
        assert leaves_doubt(ExceptionGroup("its own retry", [ValueError(), later]))
    assert leaves_doubt(asyncio.CancelledError())
    assert not leaves_doubt(ValueError())


def test_without_a_database_effects_are_recorded_in_memory():
    @effect
    def note(text: str, notebook) -> int:
        notebook.append(text)
        return len(notebook)

    @note.undo
    async def cross_out(result: int, notebook) -> None:
        notebook.append(-result)

    flow = Workflow("notes")

    @flow.task(effects=[note])
    async def write() -> int:
        return note("a", key=1) + note("b", key=2)

    services = Services(app_of(flow), Settings(), "worker", None, None, None)
    with contextlib.closing(Invoker(services)) as invoker:
        for node, output in [("write", b"3"), ("write", b"3"), ("@undo", b"null")]:
            step = {"step_id": "1.0.1", "key": "", "item": b""}
            work = {"workflow": "notes", "node": node, "generation": 1, "visit": 1, "arguments": {}, "steps": [step]}
            [outcome] = invoker.invoke(Invocation(invoker, Ids("run", "1.0.1", ""), work))["outcomes"]
            assert outcome["output"] == output, outcome["error"]
        assert list(invoker.resources.made.values()) == [["a", "b", -2, -1]]
    recorded = [(each.name, each.arguments, each.state) for each in services.shared["effects"]]
    assert recorded == [("note", {"text": "a"}, "undone"), ("note", {"text": "b"}, "undone")]


def test_requests_share_a_statement_through_a_lost_connection_and_a_bad_one_fails_alone(servers):
    sizes, released = [], threading.Event()

    def divide(session, numbers):
        sizes.append(len(numbers))
        if len(sizes) == 1:
            released.wait(60)
            session.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        return [row[0] for row in session.rows("SELECT 100 / n FROM unnest(%s::int[]) n", [numbers])]

    async def many():
        calls = [asyncio.create_task(grouper.acall(number)) for number in range(20)]
        await asyncio.sleep(0)
        calls.pop().cancel()
        released.set()
        return await asyncio.gather(*calls, return_exceptions=True)

    settings = Settings(database_url=servers.database_url)
    with contextlib.closing(Database(settings, "owner")) as database, ThreadPoolExecutor() as threads:
        grouper = Grouper(database, divide)
        first = threads.submit(grouper.call, 50)
        until(lambda: sizes)
        bad, *good = asyncio.run(many())
        assert first.result() == 2
    assert isinstance(bad, psycopg.errors.DivisionByZero)
    assert good == [100 // number for number in range(1, 19)]
    assert sizes[:3] == [1, 1, 20]
