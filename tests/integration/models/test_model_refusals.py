"""A provider that refuses for a while slows its callers down, and costs them no attempt."""

import threading
import time

import anthropic
import openai
import pytest
from model_server import ModelServer, Reply, aws_frames, server_sent
from model_steps import (
    GPT,
    anthropic_async,
    anthropic_stream,
    ask,
    chat,
    gpt,
    messages,
    openai_async_stream,
    openai_whole,
    workflow,
)

from fanfold import Context, Quota, Retry, http_client
from fanfold_consumers.errors import Halted
from fanfold_consumers.models import patience

LIMIT = {"message": "Rate limit exceeded upstream", "code": 429}
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
ALIBABA = {"code": "insufficient_quota", "message": "Allocated quota exceeded, please increase your quota limit."}
BRIEFLY = Reply(status=429, headers={"retry-after-ms": 1})


@pytest.fixture(autouse=True)
def brief_pauses(monkeypatch):
    monkeypatch.setattr(patience, "_LONGEST_BACKOFF", 0.02)
    monkeypatch.setattr("fanfold_consumers.models.admission.random.uniform", lambda least, most: least)


@pytest.mark.parametrize(
    ("way", "refusal"),
    [
        (anthropic_async, Reply(status=529)),
        (openai_whole, Reply(status=503)),
        (openai_whole, Reply(status=429, error=ALIBABA)),
        (openai_whole, Reply(raw={"error": LIMIT})),
        (openai_whole, Reply(raw={"choices": [{"error": LIMIT}]})),
        (openai_async_stream, Reply(raw={"error": LIMIT})),
        (
            openai_async_stream,
            Reply(raw=b': wait\n\ndata: {"error": {"code": 429}}\n\n', content_type="text/event-stream"),
        ),
        (anthropic_stream, server_sent(OVERLOADED)),
        (anthropic_stream, aws_frames(("throttlingException", {"message": "Too many tokens"}))),
    ],
)
def test_each_way_to_say_not_now_is_waited_out(run, server, way, refusal):
    server.script.extend([refusal] * 4)
    with run.step():
        assert ask(way, server) == "answer 5"
    assert run.cluster.sql("SELECT 1 FROM ns.model_slowdowns WHERE consumer = %s", run.id)
    assert (run.sums()[0], run.sums()[-1]) == (1, 0)


def test_an_empty_account_inside_a_200_blocks_the_run(run, server):
    server.script.append(Reply(raw={"error": {"code": 402, "message": "Insufficient credits"}}))
    with pytest.raises(Halted, match="out of credit"), run.step():
        openai_whole(server)


def test_a_request_that_alone_gets_a_503_is_given_up(run, server):
    target = f"{server.url}/chat/completions {GPT}"
    server.answer = lambda request: run.services.model_log.note_answer(run.id, target) or Reply(status=503)
    with pytest.raises(openai.InternalServerError), run.step():
        openai_whole(server)
    assert len(server.requests) == 9


@pytest.mark.parametrize(
    ("refusal", "error", "is_asked_again"),
    [
        (Reply(status=429, headers={"retry-after": 86400}), openai.RateLimitError, False),
        (Reply(raw={"error": LIMIT}, headers={"retry-after": 60}), openai.RateLimitError, False),
        (Reply(status=503, headers={"retry-after": 60}), openai.InternalServerError, False),
        (Reply(status=429, error={"code": "insufficient_quota"}), openai.RateLimitError, True),
        (Reply(status=429, error={"message": "Request too large"}), openai.RateLimitError, True),
    ],
)
def test_a_handler_falls_back_after_the_wait_that_it_chooses(run, server, refusal, error, is_asked_again):
    server.script.extend([BRIEFLY, BRIEFLY])
    server.answer = lambda request: refusal if request.body["model"] == GPT else Reply("from another model")
    first = gpt(server, max_wait="30s")
    with ModelServer() as second:
        for worker in (run.services, run.new_worker()):
            with run.step(worker=worker, cache=False):
                with pytest.raises(error):
                    chat(first)
                assert chat(gpt(second)).startswith("answer")
                assert chat(first, model="gpt-4o") == "from another model"
    assert len(server.requests) == 2 + 1 + 2 + is_asked_again


def test_max_wait_bounds_many_short_refusals(run, server):
    server.answer = lambda request: BRIEFLY
    with pytest.raises(openai.RateLimitError), run.step():
        chat(gpt(server, max_wait=0.5))
    assert 1 < len(server.requests) <= 11


class Issuer:
    """Gives tokens that are good until the provider has told a caller to wait, or for `lifetime`."""

    def __init__(self, server, lifetime=1e9):
        self.good_from, self.lifetime, self.refusals = 0, lifetime, {}
        server.answer = self.answer

    def token(self):
        return f"token-{time.monotonic()}"

    def answer(self, request):
        issued = float(request.headers["authorization"].partition("-")[2])
        if issued < max(self.good_from, request.at - self.lifetime):
            return Reply(status=401, error={"message": "The token has expired"})
        if self.refusals.pop(request.prompt, None):
            self.good_from = time.monotonic()
            return BRIEFLY
        return Reply()


def test_the_sdk_renews_credentials_that_expired_in_a_wait(run, server):
    issuer = Issuer(server)
    issuer.refusals["hi"] = True
    with run.step():
        assert chat(gpt(server, key=issuer.token)) == "answer 3"
    assert run.calls("status") == [(429,), (401,), (200,)]


def test_the_renewed_request_does_not_queue_for_its_quota_again(run, server):
    client = gpt(server, key=Issuer(server, lifetime=0.5).token, quota=Quota(run.id, requests_per_minute=60))
    run.cluster.sql("INSERT INTO ns.model_quotas VALUES (%s, ns.now() + 0.8, 0)", run.id)
    with run.step():
        assert chat(client)
    assert run.calls("status")[-2:] == [(401,), (200,)]


def test_credentials_that_are_simply_wrong_are_reported(run, server):
    server.script.append(BRIEFLY)
    server.answer = lambda request: Reply(status=401)
    with pytest.raises(openai.AuthenticationError), run.step():
        chat(gpt(server))
    assert len(server.requests) == 3


def test_a_step_that_cannot_ask_again_by_itself_is_handed_back_and_uses_no_attempt(cluster, server):
    flow, issuer, once, turn = workflow(), Issuer(server), Retry(attempts=1), threading.Lock()
    issuer.refusals = {"no sdk": True, "no retries": True}
    web = http_client(base_url=server.url)

    @flow.task(retry=once)
    def without_an_sdk(ctx: Context) -> int:
        with turn:
            headers, body = {"authorization": issuer.token()}, {"model": GPT, "messages": messages("no sdk")}
            web.post("/chat/completions", json=body, headers=headers).raise_for_status()
        return ctx.attempt

    @flow.task(retry=once)
    def without_retries(ctx: Context) -> int:
        with turn:
            chat(gpt(server, key=issuer.token).with_options(max_retries=0), "no retries")
        return ctx.attempt

    with ModelServer() as claude:
        claude.script.append(Reply(error=OVERLOADED["error"]))

        @flow.task(retry=once)
        def broken_off(ctx: Context) -> int:
            try:
                anthropic_stream(claude)
            except anthropic.APIError as error:
                raise RuntimeError("a library's own error") from error
            return ctx.attempt

        assert list(cluster.serve(flow).run(flow, timeout=60).values()) == [2, 2, 2]
