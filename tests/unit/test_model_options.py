"""Prices, the options of `http_client`, and model calls in a simulation."""

import genai_prices
import pytest
from model_server import ModelServer, Reply
from model_steps import CLAUDE, GPT, chat, gpt

from fanfold import Context, FanfoldError, Price, Quota, Workflow, http_client
from fanfold.testing import context, simulate
from fanfold_consumers.models.prices import TokenUsage, cost_of


@pytest.mark.parametrize("model", [GPT, CLAUDE, "gemini-2.5-pro", "claude-sonnet-4-5"])
def test_the_quick_way_to_a_price_agrees_with_the_bundled_one(model):
    for tokens in (1, 1234, 900_000):
        expected = genai_prices.calc_price(genai_prices.Usage(input_tokens=tokens, output_tokens=77), model)
        assert cost_of(TokenUsage(tokens, 77), (model,), "", {}) == pytest.approx(float(expected.total_price))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Quota("q"),
        lambda: Quota("q", tokens_per_minute=0),
        lambda: Price(-1, 1),
        lambda: http_client(quota="openai"),
        lambda: http_client(prices={"m": 1.5}),
        lambda: http_client(max_wait="soon"),
        lambda: http_client(record="no"),
        lambda: http_client(model_endpoints=[""]),
        lambda: http_client(other_endpoints=["/hook?key=1"]),
    ],
)
def test_bad_options_are_refused(mistake):
    with pytest.raises(FanfoldError):
        mistake()


def test_a_simulation_sends_every_call_at_once_and_caches_none():
    flow = Workflow("asking")

    @flow.task()
    def ask(ctx: Context) -> tuple[str, str]:
        ctx.usage(model="local", cost=1)
        assert ctx.cached("request", lambda: (ctx.attempt,)) == (ctx.attempt,)
        client = gpt(server, quota=Quota("q", requests_per_minute=1))
        return chat(client, "first"), chat(client, "second")

    with ModelServer() as server:
        server.script.extend([Reply("forgotten"), Reply(status=429, headers={"retry-after": 600})])
        assert simulate(flow).output == {"ask": ["answer 3", "answer 4"]}


@pytest.mark.parametrize("state", ["replay", "cancelled"])
def test_a_context_for_a_unit_test_always_computes(state):
    ctx = context(**{state: True})
    assert (getattr(ctx, state), ctx.cached("request", lambda: 1), ctx.cached("request", lambda: 2)) == (True, 1, 2)
