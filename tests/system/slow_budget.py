"""A budget against two worker processes with 1,000 slots each. The mock keeps the bill."""

import random
from pathlib import Path

import pytest
from harness import until
from model_server import ModelServer, Reply

APP = Path(__file__).parents[1] / "apps/models_budget.py"


@pytest.mark.parametrize("most_output", [1000, 100])
@pytest.mark.parametrize("budget", [{"dollars": 1}, {"dollars": 30}, {"tokens": 3_000_000}], ids=str)
def test_a_budget_is_overspent_by_at_most_2_percent_and_at_least_90_percent_is_used(cluster, budget, most_output):
    chance, bill, spans = random.Random(1), {"dollars": 0, "tokens": 0}, []

    def answer(request):
        read, written = len(request.prompt) // 5 + 7, chance.randint(most_output // 2, most_output)
        bill["dollars"] += (read * 2.5 + written * 10) / 1e6
        bill["tokens"] += read + written
        seconds = chance.uniform(0.5, 2) if request.number < 3000 and budget != {"dollars": 1} else 0.05
        spans.extend([(request.at, 1), (request.at + seconds, -1)])
        return Reply(input_tokens=read, output_tokens=written, seconds=seconds)

    with ModelServer(answer) as server:
        cluster.env |= {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "unused", "FANFOLD_WORKER_TIMEOUT": "30"}
        cluster.spawn("orchestrator")
        for _ in range(2):
            cluster.spawn("worker", APP)
        until(lambda: len(cluster.sql("SELECT 1 FROM ns.live_workers")) == 2)
        client = cluster.client
        run = client.trigger("spend", [chance.randint(200, 2000) for _ in range(20_000)], budget=budget)
        view = client.wait(run, timeout=600)

    [(unit, limit)], in_flight, most_in_flight = budget.items(), 0, 0
    for _, change in sorted(spans):
        most_in_flight = max(most_in_flight, in_flight := in_flight + change)
    workers = cluster.sql("SELECT DISTINCT worker FROM ns.items WHERE worker IS NOT NULL AND key <> ''")
    print(f"\n{bill[unit] / limit:.2%} of {budget} in {len(server.requests)} calls, at most {most_in_flight} at once")
    assert (view.status, client.letters(), len(workers)) == ("blocked", [], 2)
    assert 0.9 * limit <= bill[unit] <= 1.02 * limit
    assert (view.usage.cost, view.usage.tokens) == (pytest.approx(bill["dollars"]), bill["tokens"])
