"""No model call escapes the record, whatever its API and whichever thread makes it."""

import asyncio
import base64
import json
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import openai
import pytest
from model_server import Reply, aws_frames, json_lines, server_sent
from model_steps import CLAUDE, GPT, KEY, chat, gpt, openai_stream, workflow

from fanfold import Context, Price, Retry, effect, http_client, resource
from fanfold_consumers.errors import Halted, Stopped

GEMINI, NOVA = "/v1beta/models/gemini-2.5-flash", "/model/amazon.nova-pro-v1:0"
THINKING = {"promptTokenCount": 10, "candidatesTokenCount": 2, "thoughtsTokenCount": 3}
GEMINI_EVENTS = [
    {"candidates": [{"content": {}}], "usageMetadata": {"promptTokenCount": 10}},
    {"candidates": [{"finishReason": "STOP"}], "usageMetadata": THINKING},
]
AWS_USAGE, OLLAMA_END = {"inputTokens": 10, "outputTokens": 5}, {"done": True, "prompt_eval_count": 10, "eval_count": 5}
AWS_EVENTS = [
    ("contentBlockDelta", {"contentBlockIndex": 0}),
    ("messageStop", {"stopReason": "end_turn"}),
    ("metadata", {"usage": AWS_USAGE}),
]
CLAUDE_EVENTS = [
    {"type": "message_start", "message": {"usage": {"input_tokens": 10, "output_tokens": 1}}},
    {"type": "message_delta", "usage": {"output_tokens": 5}},
    {"type": "message_stop"},
]
COHERE_USAGE = {"billed_units": {"input_tokens": 10, "output_tokens": 5}}
COHERE_EVENTS = [{"type": "message-start"}, {"type": "message-end", "delta": {"usage": COHERE_USAGE}}]
AWS_HEADERS = {"x-amzn-bedrock-input-token-count": 10, "x-amzn-bedrock-output-token-count": 5}


def invocation(*events):
    return aws_frames(*(("chunk", {"bytes": base64.b64encode(json.dumps(each).encode()).decode()}) for each in events))


STREAMED = {
    "gemini": (f"{GEMINI}:streamGenerateContent?alt=sse", None, server_sent, GEMINI_EVENTS),
    "converse": (f"{NOVA}/converse-stream", None, aws_frames, AWS_EVENTS),
    "invoke": (f"{NOVA}/invoke-with-response-stream", None, invocation, CLAUDE_EVENTS),
    "ollama": ("/api/chat", "ours", json_lines, [{"done": False}, OLLAMA_END]),
    "cohere": ("/v2/chat", "command-r-08-2024", server_sent, COHERE_EVENTS),
}
APIS = {
    "gemini": (f"{GEMINI}:generateContent", None, Reply(raw=GEMINI_EVENTS[1])),
    "gemini array": (f"{GEMINI}:streamGenerateContent", None, Reply(raw=GEMINI_EVENTS)),
    "converse": (f"{NOVA}/converse", None, Reply(raw={"usage": AWS_USAGE})),
    "invoke": (f"{NOVA}/invoke", None, Reply(raw={"generation": "hi"}, headers=AWS_HEADERS)),
    "ollama": ("/api/chat", "ours", Reply(raw=OLLAMA_END)),
    "cohere": ("/v2/chat", "command-r-08-2024", Reply(raw={"usage": COHERE_USAGE})),
    "decisions": ("/v1/decisions", "gpt-6-luna", Reply(raw={"usage": {"input_tokens": 10, "output_tokens": 5}})),
    **{f"{name} stream": (path, model, frame(*events)) for name, (path, model, frame, events) in STREAMED.items()},
}


def post(server, path, model=None, prompt="hi", **options):
    """The body of the answer, read as a stream."""
    client = http_client(base_url=server.url, **{"prices": {"ours": Price(1, 1)}, **options})
    with client.stream("POST", path, json={"prompt": prompt} | ({"model": model} if model else {})) as response:
        return b"".join(response.iter_bytes())


@pytest.mark.parametrize("api", APIS)
def test_each_api_is_counted_cached_and_held_to_the_budget(run, server, api):
    path, model, reply = APIS[api]
    server.answer = lambda request: reply
    run.budget(dollars=1, tokens=15)
    with run.step():
        answer = post(server, path, model)
    sent = reply.raw if isinstance(reply.raw, bytes) else json.dumps(reply.raw).encode()
    assert answer == (sent.replace(b"\r\n", b"\n") if reply.content_type == "text/event-stream" else sent)
    with pytest.raises(Halted, match="15 tokens"), run.step():
        assert post(server, path, model) == answer
        post(server, path, model, "more")
    calls, cached, read, written, cost, unpriced = run.sums()
    assert (calls, cached, read, written, cost > 0, unpriced, len(server.requests)) == (2, 1, 10, 5, True, 0, 1)


@pytest.mark.parametrize("api", STREAMED)
def test_each_apis_stream_fails_if_it_is_cut_short(run, server, api):
    path, model, frame, events = STREAMED[api]
    server.script.append(frame(events[0]))
    with pytest.raises(Exception, match="ended before"), run.step():
        post(server, path, model)
    assert run.calls("cost", "cache_key") == [(None, None)]


def test_an_unknown_endpoint_is_charged_but_neither_cached_nor_stored(run, server):
    run.budget(tokens=1100)
    token = {"access_token": KEY, "error": "none"}
    server.script.extend([Reply(raw={**token, "usage": {"input_tokens": 70, "output_tokens": 30}}), Reply(raw=token)])
    for _ in range(2):
        with run.step():
            assert json.loads(post(server, "/v9/think", headers={"x-api-key": KEY})).items() >= token.items()
    with pytest.raises(Halted, match="budget"), run.step():
        post(server, "/v9/think")
    with pytest.raises(Stopped), run.step(replay=True):
        post(server, "/v9/think")
    assert run.calls("input_tokens", "cost", "request", "response") == [(70, None, b"", b""), (None, None, b"", b"")]
    assert (run.sums(), len(server.requests)) == ((2, 0, 70, 30, 0, 2), 2)


def test_an_unknown_endpoint_gets_its_own_streams_and_errors(run, server):
    replies = [
        server_sent({"choices": []}),
        Reply(raw=b"\0" * 200, content_type="image/png"),
        Reply(raw=b"no", status=503),
    ]
    server.script.extend([*replies, Reply(raw=b"pay", status=402)])
    with run.step():
        answers = [post(server, "/v9/think") for _ in range(4)]
    assert answers == [b'data: {"choices": []}\n\n', b"\0" * 200, b"no", b"pay"]
    assert (run.sums(), len(server.requests)) == ((2, 0, 0, 0, 0, 2), 4)


def test_a_call_that_a_gateway_gave_up_on_may_have_been_billed(run, server):
    for status in (500, 504):
        server.script.append(Reply(status=status))
        with pytest.raises(openai.InternalServerError), run.step():
            chat(gpt(server))
    assert run.calls("cost") == [(0,), (None,)]


def test_a_user_declares_what_an_endpoint_is(run, server):
    for _ in range(2):
        with run.step():
            post(server, "/v9/think", model_endpoints=["/think"], prices={"/v9/think": Price(1e6, 0)})
            post(server, "/v9/think", other_endpoints=["/v9/*"])
    assert (run.sums(), len(server.requests)) == ((2, 1, 10, 5, 10, 0), 3)


def test_under_a_budget_in_dollars_an_unknown_endpoint_needs_a_price_once_it_shows_itself_a_model(run, server):
    run.budget(dollars=0.01)
    server.script.extend([Reply(raw={"ok": True}), Reply(raw={"ok": True}), Reply(input_tokens=100_000)])
    with run.step():
        for path, model in (("/hook", None), ("/hook", None), ("/v9/think", None), ("/v9/ask", GPT)):
            post(server, path, model)
    for path, model in (("/v9/think", None), ("/v9/ask", "new")):
        with pytest.raises(Halted, match=f"price of '{model or path}'.*other_endpoints"), run.step():
            post(server, path, model)
    server.script.append(Reply(input_tokens=100_000))
    with pytest.raises(Halted, match="reached its budget"), run.step():
        for _ in range(2):
            post(server, "/v9/ask", GPT)
    assert len(server.requests) == 5


def test_what_is_free_or_runs_no_model_passes_a_spent_budget(run, server):
    run.budget(dollars=1)
    client = gpt(server)
    server.answer = lambda request: Reply(raw={"model": "omni-moderation-latest", "results": []})
    with run.step() as execution:
        Context(execution).usage(model="local", cost=1)
        client.uploads.complete("upload_1", part_ids=[])
        client.files.create(file=b"data", purpose="batch")
        client.moderations.create(input="hi")
        client.moderations.create(input="hi", model="omni-moderation-latest")
    assert run.sums() == (3, 0, 0, 0, 1, 0)


@pytest.mark.parametrize("status", ["completed", "failed"])
def test_a_background_call_is_charged_once_when_a_poll_sees_it_end(run, server, status):
    common = {"id": "resp_1", "model": GPT, "output": []}
    ended = Reply(raw={**common, "status": status, "usage": {"input_tokens": 1000, "output_tokens": 100}})
    server.script.extend([*(Reply(raw={**common, "status": each}) for each in ("queued", "in_progress")), ended, ended])
    server.answer = lambda request: Reply(raw={**common, "id": "resp_2", "status": "queued"})
    run.budget(dollars=1)
    responses = gpt(server).responses
    with run.step():
        assert responses.retrieve(responses.create(model=GPT, input="hi", background=True).id).status == "in_progress"
    assert run.sums() == (1, 0, 0, 0, 0, 1)
    with run.step("another item"):
        assert [responses.retrieve("resp_1").status for _ in range(2)] == [status] * 2
    assert run.sums() == (1, 0, 1000, 100, pytest.approx(0.00021), 0)
    sql = "SELECT estimated_tokens, round(estimated_cost::numeric, 9) cost, unmeasured_calls FROM ns.model_tree_totals"
    assert [set(row.values()) for row in run.cluster.sql(f"{sql} WHERE root = %s", run.id)] == [{0}]
    with run.step():
        again = responses.create(model=GPT, input="hi", background=True)
    assert (again.id, again.status) == (("resp_1", status) if status == "completed" else ("resp_2", "queued"))


@pytest.mark.parametrize("where", ["node", "client"])
def test_with_record_false_a_call_is_counted_and_nothing_that_was_said_is_kept(run, server, where):
    node, options = ({"record": False}, {}) if where == "node" else ({}, {"record": False})
    server.script.append(Reply(status=400, error={"message": "Cannot read 'private words'"}))
    server.answer = lambda request: Reply("private words")
    client = gpt(server, **options)
    with pytest.raises(openai.BadRequestError, match="private"), run.step(**node):
        chat(client, "private words")
    for _ in range(2):
        with run.step(**node) as execution:
            assert chat(client, "private words") == "private words"
            if node:
                assert openai_stream(server) == Context(execution).cached("private", lambda: "private words")
    assert "private" not in repr(run.calls())
    assert set(run.calls("request", "response", "cache_key", "withheld")) == {(b"", b"", None, True)}
    assert run.sums()[1:3] == (0, 40 if node else 20)


def test_calls_from_other_threads_are_counted_under_their_step_or_refused(cluster, server):
    flow, pool, refusals = workflow(input=list[str]), ThreadPoolExecutor(2), []
    server.answer = lambda request: Reply(request.prompt)

    @resource
    def llm() -> openai.OpenAI:
        client = gpt(server)
        chat(client, "warming up")
        return client

    def refusal_of(client, note):
        try:
            chat(client, "escaped")
        except Exception as error:
            note(str(error))

    @flow.fanout(over="input", retry=Retry(attempts=1))
    def pooled(text: str, llm) -> list[str]:
        return list(pool.map(lambda page: chat(llm, f"{text} {page}"), range(2)))

    @flow.task(after=pooled)
    async def in_an_executor(llm) -> str:
        return await asyncio.get_running_loop().run_in_executor(None, chat, llm, "executor")

    @flow.task(after=pooled)
    def lost(llm) -> None:
        thread = threading.Thread(target=refusal_of, args=(llm, refusals.append))
        thread.start()
        thread.join()
        with ThreadPool(1) as others:
            others.apply(refusal_of, (llm, refusals.append))
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=refusal_of, args=(llm, theirs.send), daemon=True).start()
        refusals.append(ours.recv())

    client = cluster.serve(flow)
    view = client.wait(client.trigger(flow, ["a", "b", "c"]), timeout=60)
    assert (view.status, view.usage.calls, len(server.requests)) == ("succeeded", 7, 8)
    for item in client.items(view.id, "pooled"):
        calls = client.item(view.id, "pooled", item.key)
        assert sorted(json.loads(call.request)["messages"][0]["content"] for call in calls.model_calls) == calls.output
    assert ["Use a ThreadPoolExecutor" in text for text in refusals] == [True, True, False]
    assert "a process that a handler forked" in refusals[2]


def test_an_effects_own_request_is_counted_and_never_stopped(cluster, server):
    flow, web = workflow(), http_client(base_url=server.url)

    @effect(keep="a test")
    def notify(text: str) -> int:
        return web.post("/hook", json={"model": CLAUDE, "text": text}).status_code

    @flow.task(effects=[notify])
    def tell() -> int:
        return notify(chat(gpt(server)))

    client = cluster.serve(flow)
    view = client.wait(client.trigger(flow, budget="15 tokens"), timeout=60)
    assert (view.status, view.usage.calls, view.usage.unpriced_calls) == ("succeeded", 2, 1)
