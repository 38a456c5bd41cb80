"""What people see of model calls, and how they ask again, in the client, the command line and the HTTP API."""

import json

import pytest
from model_server import Reply
from model_steps import QUICKLY, asker, workflow

COST = (10 * 0.15 + 5 * 0.6) / 1e6


@pytest.fixture
def fanfold(cluster, monkeypatch, capsys):
    """Runs a command in this process, and gives what it printed."""
    from fanfold.cli import build_app

    for name, value in cluster.settings.environment().items():
        monkeypatch.setenv(name, value)

    def run(*arguments):
        command, bound, _ = build_app().parse_args(arguments)
        command(*bound.args, **bound.kwargs)
        return capsys.readouterr().out

    return run


def test_what_is_unknown_is_shown_beside_what_is_known(cluster, server, fanfold):
    ask, flow = asker(server), workflow()
    server.script.append(Reply(cut="drop"))

    @flow.task(retry=QUICKLY, record=False)
    async def dropped_once() -> int:
        return len(await ask("private words"))

    @flow.task(after=dropped_once)
    async def unpriced() -> str:
        server.script.append(Reply(usage={"prompt_tokens": 0}))
        return await ask("hi", model="our-own")

    client = cluster.serve(flow)
    run = client.trigger(flow)
    usage = client.wait(run, timeout=60).usage
    assert (usage.cost, usage.tokens, usage.unpriced_calls, usage.unmeasured_calls) == (pytest.approx(COST), 15, 2, 2)
    assert "3 model calls, 15 + unknown tokens, cost $0.0000045 + unknown (2 calls)" in fanfold("runs", "show", run)
    for table in (fanfold("stats"), fanfold("rerun", run, "--dry-run")):
        rows = {node: line for line in table.splitlines() for node in ("dropped_once", "unpriced") if node in line}
        assert (rows["dropped_once"].count("+ unknown"), rows["unpriced"].count("  unknown")) == (2, 2)
    assert "not kept" in fanfold("runs", "items", run, "dropped_once", "--key", "")
    calls = json.loads(fanfold("runs", "items", run, "dropped_once", "--key", "", "--json"))["model_calls"]
    assert [(call["withheld"], call["request"], call["response"]) for call in calls] == [(True, "", "")] * 2


def test_a_run_with_a_budget_and_no_recorded_call_says_so(cluster):
    flow = workflow()
    flow.task(name="unseen")(lambda: None)
    client = cluster.serve(flow)
    with_budget, without = (client.wait(client.trigger(flow, budget=budget), timeout=60) for budget in (5, None))
    assert ([cause.code for cause in with_budget.causes], without.causes) == (["no_model_call_recorded"], [])
    assert "not using fanfold.http_client()" in with_budget.why
