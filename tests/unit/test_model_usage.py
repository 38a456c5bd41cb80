"""What providers' answers are charged. The answers are written after the SDKs' types and the providers' references."""

import json

import genai_prices
import httpx2
import pytest

from fanfold import Price
from fanfold_consumers.models.billing import charge_for
from fanfold_consumers.models.providers.endpoints import DeclaredEndpoints
from fanfold_consumers.models.providers.requests import ModelRequest, target_of
from fanfold_consumers.models.providers.usage import read_model

CHAT, MESSAGES = "https://gateway.invalid/v1/chat/completions", "https://api.anthropic.com/v1/messages"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-flash:generateContent"
NOVA = "amazon.nova-pro-v1:0"


def charge(url, request, answer, **prices):
    sent = httpx2.Request("POST", url, json=request)
    summary = ModelRequest(target_of(sent, DeclaredEndpoints()), sent.content).summary
    usage, cost, estimate = charge_for(summary, prices, json.loads(json.dumps(answer)), read_model(answer))
    return usage and usage[:2], cost, estimate


def listed(model, provider=None, context=None, **counts):
    price = genai_prices.calc_price(genai_prices.Usage(**counts), model, provider_id=provider, price_context=context)
    assert price.total_price > 0
    return pytest.approx(float(price.total_price))


def reasoning(completion, total):
    details = {"completion_tokens_details": {"reasoning_tokens": 2000}}
    return {"usage": {"prompt_tokens": 100, "completion_tokens": completion, "total_tokens": total, **details}}


@pytest.mark.parametrize(
    ("url", "model", "answer"),
    [
        ("https://api.x.ai/v1/chat/completions", "grok-4", reasoning(50, 2150)),
        ("https://api.x.ai/v1/chat/completions", "grok-4", reasoning(50, None)),
        (CHAT, "grok-4", reasoning(50, 2150)),
        (CHAT, "grok-4", reasoning(2050, 2150)),  # a gateway that has added it to the completion
        (CHAT, "gpt-5-mini", reasoning(2050, 2150)),
        (CHAT, "gemini-2.5-flash", {"usage": {"prompt_tokens": 100, "completion_tokens": 50, "total_tokens": 2150}}),
        (
            GEMINI,
            "gemini-2.5-flash",
            {"usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": 50, "thoughtsTokenCount": 2000}},
        ),
    ],
)
def test_reasoning_is_billed_once(url, model, answer):
    assert charge(url, {"model": model}, answer) == (
        (100, 2050),
        listed(model, input_tokens=100, output_tokens=2050),
        None,
    )


def test_every_iteration_is_billed_at_the_price_of_its_own_model():
    def counts(read, written, **more):
        return {"input_tokens": read, "output_tokens": written, "cache_read_input_tokens": 0, **more}

    iterations = [
        counts(180_000, 3500, type="compaction"),
        counts(1000, 500, type="advisor_message", model="claude-haiku-4-5"),
        counts(23_000, 1000, type="message"),
    ]
    usage = counts(23_000, 1000, iterations=iterations, server_tool_use={"web_search_requests": 2})
    cost = (203_000 * 3 + 4500 * 15 + 1000 * 1 + 500 * 5) / 1e6 + 2 * 0.01
    answer = {"model": "claude-sonnet-4-5", "usage": usage}
    assert charge(MESSAGES, {"model": "claude-sonnet-4-5"}, answer) == ((204_000, 5000), pytest.approx(cost), None)


@pytest.mark.parametrize(
    ("asked", "served", "billed"),
    [
        (None, "flex", "flex"),
        ("priority", "priority", "priority"),
        ("priority", "default", None),
        ("flex", None, "flex"),
    ],
)
def test_the_tier_that_served_a_call_sets_its_price(asked, served, billed):
    answer = {"usage": {"prompt_tokens": 1000, "completion_tokens": 100}} | ({"service_tier": served} if served else {})
    cost = listed("gpt-5-mini", context=billed and {"service_tier": billed}, input_tokens=1000, output_tokens=100)
    assert charge(CHAT, {"model": "gpt-5-mini", "service_tier": asked}, answer)[1] == cost
    assert (cost == (1000 * 0.25 + 100 * 2) / 1e6) == (billed is None)


def test_a_tier_without_a_listed_price_has_an_unknown_cost():
    answer = {"usage": {"input_tokens": 1000, "output_tokens": 100, "service_tier": "priority"}}
    assert charge(MESSAGES, {"model": "claude-haiku-4-5"}, answer) == ((1000, 100), None, pytest.approx(0.0015))
    own = {"claude-haiku-4-5": Price(2, 0)}
    assert charge(MESSAGES, {"model": "claude-haiku-4-5"}, answer, **own)[1] == pytest.approx(0.002)


@pytest.mark.parametrize(
    ("url", "model", "answer", "tokens", "cost"),
    [
        (
            f"https://proxy.invalid/model/{NOVA}/converse",
            None,
            {"usage": {"inputTokens": 10, "outputTokens": 5, "cacheReadInputTokens": 90}},
            (100, 5),
            listed(NOVA, "aws", input_tokens=100, output_tokens=5, cache_read_tokens=90),
        ),
        (
            "https://api.cohere.com/v2/chat",
            "command-r-08-2024",
            {"usage": {"billed_units": {"input_tokens": 10, "output_tokens": 5}, "tokens": {"input_tokens": 210}}},
            (10, 5),
            listed("command-r-08-2024", input_tokens=10, output_tokens=5),
        ),
        (
            "https://api.openai.com/v1/decisions",
            "gpt-6-luna",
            {"usage": {"input_tokens": 1000, "output_tokens": 0}},
            (1000, 0),
            listed("gpt-6-luna", "openai-decisions", input_tokens=1000, output_tokens=0),
        ),
        (
            "https://api.openai.com/v1/responses",
            "gpt-5-mini",
            {"usage": {"input_tokens": 10, "output_tokens": 5}, "output": [{"type": "web_search_call"}] * 3},
            (10, 5),
            listed("gpt-5-mini", input_tokens=10, output_tokens=5, web_searches=3),
        ),
        (
            "https://api.openai.com/v1/embeddings",
            "text-embedding-3-small",
            {"usage": {"prompt_tokens": 1000, "total_tokens": 1000}},
            (1000, 0),
            listed("text-embedding-3-small", "openai", input_tokens=1000),
        ),
        (
            "https://api.openai.com/v1/audio/transcriptions",
            "whisper-1",
            {"usage": {"type": "duration", "seconds": 600}},
            (0, 0),
            pytest.approx(0.06),
        ),
        (
            GEMINI,
            None,
            {
                "modelVersion": "gemini-3.8-flash-lite-tts",
                "usageMetadata": {"promptTokenCount": 1000, "trafficType": "ON_DEMAND_PRIORITY"},
            },
            (1000, 0),
            listed("gemini-3.8-flash-lite-tts", context={"service_tier": "priority"}, input_tokens=1000),
        ),
        ("http://ollama.invalid/api/chat", "ours", {"prompt_eval_count": 10, "eval_count": 5}, (10, 5), None),
        ("http://ollama.invalid/api/chat", "ours", {"eval_count": 5}, (0, 5), None),
        ("http://llama.invalid/completion", "ours", {"tokens_evaluated": 10, "tokens_predicted": 5}, (10, 5), None),
        ("https://api.openai.com/v1/moderations", "omni-moderation-latest", {"results": []}, (0, 0), 0),
    ],
)
def test_other_dialects(url, model, answer, tokens, cost):
    assert charge(url, {"model": model}, answer)[:2] == (tokens, cost)


@pytest.mark.parametrize(
    "usage",
    [None, [], {}, "many", {"prompt_tokens": 0, "completion_tokens": 0}, {"prompt_tokens": "9"}, {"input_tokens": -1},
     {"prompt_tokens": 1e30, "completion_tokens": None}, {"iterations": 3}],
)  # fmt: skip
def test_usage_that_says_nothing_is_unknown(usage):
    assert charge(CHAT, {"model": "gpt-4o-mini"}, {"usage": usage}) == (None, None, None)


def test_an_unknown_endpoint_has_an_unknown_cost_unless_its_user_gives_a_price():
    arguments = "https://new.invalid/v9/think", {"model": "gpt-4o-mini"}, {"usage": {"input_tokens": 1000}}
    assert charge(*arguments) == ((1000, 0), None, pytest.approx(0.00015))
    assert charge(*arguments, **{"gpt-4o-mini": Price(1, 1)}) == ((1000, 0), pytest.approx(0.001), None)
