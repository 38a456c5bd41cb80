"""An effect that raises is in doubt, unless it is known not to have happened. Real clients raise the errors."""

import asyncio
import contextlib
import json
import smtplib
import socket
import urllib.request

import anthropic
import httpx2
import openai
import psycopg
import pytest
import requests
from apps.effects_receiver import Receiver

from fanfold import NotMade, Reject, Retry, Workflow, effect
from fanfold.testing import simulate

WRITE = ["write", None, True]


@pytest.fixture(scope="module")
def shared_receiver():
    with contextlib.closing(Receiver()) as receiver:
        yield receiver


@pytest.fixture
def receiver(shared_receiver):
    yield shared_receiver
    shared_receiver.reset()


@pytest.fixture(scope="module")
def deaf():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def run_of(call, **options):
    calls = []

    @effect(keep="It is a test", **options)
    def act() -> None:
        calls.append(1)
        call()

    flow = Workflow("doubt")

    @flow.task(effects=[act], retry=Retry(attempts=2))
    def step() -> None:
        try:
            raise TimeoutError("what the handler is dealing with says nothing of the effect")
        except TimeoutError:
            act()

    return simulate(flow), len(calls)


def is_in_doubt(call):
    run, calls = run_of(call)
    outcome = (run.status, calls, [each.state for each in run.effects])
    assert outcome in [("blocked", 1, ["in_doubt"]), ("blocked", 2, [])]
    return calls == 1


def raising(error, cause=None):
    def call():
        raise error from cause

    return call


def with_urllib(url):
    urllib.request.urlopen(url, json.dumps(WRITE).encode(), timeout=5).close()


def with_requests(url):
    requests.post(url, json=WRITE, timeout=5).raise_for_status()


def with_httpx(url):
    httpx2.post(url, json=WRITE, verify=False).raise_for_status()


def with_async_httpx(url):
    async def post():
        async with httpx2.AsyncClient(verify=False) as client:
            (await client.post(url, json=WRITE)).raise_for_status()

    asyncio.run(post())


def with_sdk(sdk, max_retries=0):
    def post(url):
        options = {"api_key": "none", "max_retries": max_retries, "http_client": httpx2.Client(verify=False)}
        with sdk(base_url=url, **options) as client:
            client.post("/", body=WRITE, cast_to=object)

    return post


CLIENTS = {
    "urllib": with_urllib,
    "requests": with_requests,
    "httpx": with_httpx,
    "async httpx": with_async_httpx,
    "openai": with_sdk(openai.OpenAI),
    "anthropic": with_sdk(anthropic.Anthropic),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_only_no_connection_and_a_refusal_are_known_not_to_have_happened(receiver, deaf, client):
    post = CLIENTS[client]
    doubts = {}
    for turn in (400, 429, 408, 409, 499, 500, 503, "drop"):
        receiver.reset()
        receiver.plan("write", turn, turn)
        doubts[turn] = is_in_doubt(lambda: post(receiver.url))
    assert [turn for turn, doubt in doubts.items() if not doubt] == [400, 429]
    assert not is_in_doubt(lambda: post(f"http://127.0.0.1:{deaf}"))


@pytest.mark.parametrize("client", CLIENTS)
def test_a_harmless_failure_after_a_request_that_got_through_leaves_doubt(receiver, deaf, client):
    post = CLIENTS[client]
    assert is_in_doubt(lambda: (post(receiver.url), post(f"http://127.0.0.1:{deaf}")))
    receiver.plan("write", None, 404)
    assert is_in_doubt(lambda: (post(receiver.url), post(receiver.url)))
    assert receiver.writes == ["write"] * 2


def test_a_refusal_of_a_clients_own_retry_leaves_doubt(receiver):
    receiver.plan("write", "drop", 429)
    assert is_in_doubt(lambda: with_sdk(openai.OpenAI, max_retries=1)(receiver.url))


def test_a_reply_that_cannot_be_parsed_leaves_doubt():
    assert is_in_doubt(lambda: json.loads("<html>Thank you</html>"))


@pytest.mark.parametrize(
    ("first", "second", "doubt"),
    [
        (TimeoutError, ConnectionRefusedError, True),
        (ConnectionRefusedError, ValueError, True),
        (ConnectionRefusedError, ConnectionRefusedError, False),
        (TimeoutError, NotMade, False),
        (NotMade, ValueError, True),
    ],
)
def test_an_error_raised_while_handling_another(first, second, doubt):
    def call():
        try:
            raise first()
        except first:
            raise second()  # noqa: B904

    assert is_in_doubt(call) == doubt


class ClientError(Exception):
    """As botocore's."""

    def __init__(self, status):
        self.response = {"ResponseMetadata": {"HTTPStatusCode": status}}


@pytest.mark.parametrize(
    ("call", "doubt"),
    [
        (raising(RuntimeError("as an SDK wraps it"), ConnectionRefusedError()), False),
        (raising(ExceptionGroup("both", [ConnectionRefusedError(), NotMade()])), False),
        (raising(ExceptionGroup("one", [ConnectionRefusedError(), TimeoutError()])), True),
        (raising(ConnectionError()), True),
        (raising(ClientError(403)), False),
        (raising(ClientError(500)), True),
        (raising(smtplib.SMTPRecipientsRefused({})), False),
        (raising(smtplib.SMTPServerDisconnected()), True),
        (raising(smtplib.SMTPResponseException(421, b"while saying goodbye")), True),
        (raising(psycopg.OperationalError("the connection is lost")), True),
        (raising(psycopg.errors.UniqueViolation()), True),
        (raising(Reject("the receipt looks wrong")), True),
    ],
)
def test_other_errors(call, doubt):
    assert is_in_doubt(call) == doubt


def test_a_database_or_a_mail_server_that_cannot_be_reached_leaves_no_doubt(deaf):
    assert not is_in_doubt(lambda: psycopg.connect(host="127.0.0.1", port=deaf))
    assert not is_in_doubt(lambda: smtplib.SMTP("127.0.0.1", deaf))


def test_the_function_has_the_last_word(receiver):
    assert not is_in_doubt(lambda: (with_urllib(receiver.url), raising(NotMade("it only looked"))()))
    run, calls = run_of(raising(Reject("declined"), NotMade()))
    assert (calls, run.effects, [letter.reason for letter in run.letters]) == (1, [], ["rejected"])


def test_an_idempotent_effect_is_called_again_and_is_not_forgotten_if_that_fails_too():
    run, calls = run_of(raising(ValueError()), idempotent=True)
    assert (calls, [each.state for each in run.effects], len(run.letters)) == (2, ["in_doubt"], 1)
