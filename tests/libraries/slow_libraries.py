"""Real libraries against mocks: their calls are priced, cached, and held to a budget that blocks and resumes."""

import inspect
import json
import shlex
import sys

import callers
import pytest
from batch_server import BatchServer
from model_server import ModelServer, Reply, server_sent
from model_steps import workflow
from offline import offline

from fanfold import Retry

# Dollars for the mock's 1,000 tokens in and 100 out.
GPT, CLAUDE, GEMINI = (1000 * 0.15 + 100 * 0.6) / 1e6, (1000 * 1 + 100 * 5) / 1e6, (1000 * 0.3 + 100 * 2.5) / 1e6
COSTS = {
    callers.openai: GPT,
    callers.anthropic: CLAUDE,
    callers.google_genai: GEMINI,
    callers.pydantic_ai: GPT,
    callers.langchain_openai: GPT,
    callers.langchain_anthropic: CLAUDE,
    callers.litellm: GPT,
    callers.litellm_anthropic: CLAUDE,
    callers.instructor: GPT,
}


@pytest.fixture(scope="module")
def attempts_to_leave(servers):
    with offline() as attempts:
        yield attempts


def answer(request):
    text = f"answer {request.number}"
    if "enerateContent" not in request.target:
        as_json = "response_format" in request.body
        return Reply(json.dumps({"text": text}) if as_json else text, input_tokens=1000, output_tokens=100)

    def part(text, **more):
        return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **more}]}

    usage = {"usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 60, "thoughtsTokenCount": 40}}
    if ":stream" in request.target:
        return server_sent(part(text[:3]), part(text[3:], finishReason="STOP") | usage)
    return Reply(raw=part(text, finishReason="STOP") | usage)


def fan_out(flow, ask):
    def blocking(prompt: str) -> str:
        return ask(prompt)

    async def awaiting(prompt: str) -> str:
        return await ask(prompt)

    handler = awaiting if inspect.iscoroutinefunction(ask) else blocking
    flow.fanout(over="input", name="ask", concurrency=1, retry=Retry(attempts=1))(handler)


@pytest.mark.parametrize("way", ["whole", "stream", "async_whole", "async_stream"])
@pytest.mark.parametrize("library", COSTS, ids=lambda library: library.__name__)
def test_cost_cache_and_budget(attempts_to_leave, cluster, library, way):
    cost, flow = COSTS[library], workflow(input=list[str])
    with ModelServer(answer) as server:
        fan_out(flow, library(server.url)[way])
        client = cluster.serve(flow)

        run = client.trigger(flow, ["one", "two", "three"], budget=1.99 * cost)
        view = client.wait(run, timeout=60)
        assert [letter.error for letter in client.letters()] == []
        assert (view.status, len(server.requests), view.usage.cost) == ("blocked", 2, pytest.approx(2 * cost))
        [command] = view.next_commands
        client.resume(run, budget=shlex.split(command)[-1].removeprefix("--budget="))
        view = client.wait(run, timeout=60)
        assert (view.status, view.usage.tokens, view.usage.cost) == ("succeeded", 3300, pytest.approx(3 * cost))
        assert client.output(run, "ask") == ["answer 1", "answer 2", "answer 3"]

        view = client.wait(run, generation=client.rerun(run), timeout=60)
        assert (view.status, view.usage.cached_calls, view.usage.cost, len(server.requests)) == ("succeeded", 3, 0, 3)
        assert client.output(run, "ask") == ["answer 1", "answer 2", "answer 3"]
    assert attempts_to_leave == []


@pytest.mark.parametrize("way", ["whole", "async_whole"])
@pytest.mark.parametrize("library", COSTS, ids=lambda library: library.__name__)
def test_a_deferred_call_passes_through_the_library(attempts_to_leave, cluster, library, way):
    flow = workflow(input=list[str])
    with BatchServer() as provider:
        provider.answer = lambda prompt: json.dumps({"text": "yes"}) if library is callers.instructor else "yes"
        fan_out(flow, library(provider.url)[way])
        client = cluster.serve(flow)
        view = client.wait(run := client.trigger(flow, ["one", "two"], defer=True), timeout=60)
        if library is callers.google_genai:
            assert (view.status, view.causes[0].code, provider.targets) == ("blocked", "cannot_defer", [])
        else:
            assert (view.status, provider.sizes, provider.direct) == ("succeeded", [2], []), view.why
            assert client.output(run, "ask") == ["yes", "yes"]
    assert attempts_to_leave == []


def test_the_guard_would_notice(attempts_to_leave):
    with pytest.raises(PermissionError):
        sys.audit("socket.getaddrinfo", "elsewhere.invalid", 443, 0, 0, 0)  # only the event: nothing is looked up
    assert attempts_to_leave.pop() == "elsewhere.invalid"
