"""Deferred model calls in whole runs, counted at the provider. `slow_deferred_cases.py` has the rarer cases."""

import asyncio
import itertools
import json

import pytest
from batch_server import CUT, DROP
from deferred_cases import FULL_PRICE, both, note
from harness import until
from model_steps import KEY

from fanfold import http_client


@both
def test_calls_in_turn_take_a_round_each_and_calls_together_share_one(case, protocol):
    async def handler(text):
        first = await case.ask(text)
        async with asyncio.TaskGroup() as group:
            others = [group.create_task(case.ask(f"{first} {number}")) for number in range(2)]
        return "|".join(task.result() for task in others)

    case.handler, provider, items = handler, case.provider, ["a", "b\u2028\n"]
    provider.seconds = None
    job = case.start(items, "plain", defer=True).running_job()
    view = case.client.get(case.run)
    assert (view.status, view.node("ask").deferred, view.node("ask").running) == ("running", 2, 0)
    assert [(batch.provider_id, batch.requests) for batch in view.batches] == [(job.id, 2)]
    assert "Batches under way: 1" in view.why
    provider.seconds = 0

    view = case.end()
    assert case.outputs() == [f"re: re: {item} 0|re: re: {item} 1" for item in items]
    assert (provider.sizes, provider.direct, view.node("ask").retries) == ([2, 4], [], 0)
    assert (view.usage.calls, view.usage.cached_calls, view.usage.cost) == (
        6,
        0,
        pytest.approx(3 * FULL_PRICE[protocol]),
    )
    assert len(case.client.item(case.run, "ask", 0).model_calls) == 3
    until(lambda: not provider.files)
    case.end(generation=case.client.rerun(case.run))
    assert (provider.sizes, provider.direct) == ([2, 4], [])
    for table in ("batch_queues", "model_batches", "deferred_waits", "model_calls"):
        assert KEY not in str(case.cluster.sql(f"SELECT * FROM ns.{table}"))


def test_child_runs_share_batches_beyond_their_concurrency_and_accounts_do_not(case):
    case.handler = lambda text: case.ask(text, key=f"{KEY}-{text.isupper()}")
    case.start("abcDE", "parent", defer=True).end()
    found = sorted((job.key.rpartition("-")[2], sorted(job.prompts)) for job in case.provider.jobs)
    assert found == [("False", ["a", "b", "c"]), ("True", ["D", "E"])]


@both
def test_each_item_has_its_own_outcome_whatever_the_results_look_like(case, protocol):
    provider = case.provider
    flaky = {"busy": iter([429, "at last"]), "broken": itertools.repeat(400), "lost": iter(["unseen", "found"])}
    provider.answer = lambda prompt: next(flaky[prompt]) if prompt in flaky else f"re: {prompt}"
    provider.tamper = lambda lines: [line for line in lines * 2 if "unseen" not in json.dumps(line)] + ["no line"]
    provider.faults["results"].extend([500, CUT])
    provider.faults["get"].append(DROP)
    view = case.start(["a", "busy", "broken", "lost"]).end("blocked")

    items = case.client.items(case.run, "ask")
    assert [item.output for item in items] == ["re: a", "at last", None, "found"]
    assert "It went wrong with 400" in items[2].error
    assert provider.submitted == {"a": 1, "busy": 2, "broken": 3, "lost": 2}
    assert (view.node("ask").retries, view.usage.calls, view.usage.unpriced_calls) == (3, 4, 1)


@both
@pytest.mark.parametrize("fault", [DROP, 502])
def test_a_submission_whose_reply_is_lost_is_made_once(case, protocol, fault):
    provider = case.provider
    # Others' batches of the same size come before it and after it in the list.
    provider.add_stranger(protocol, KEY, 4)
    provider.faults["create"].append(fault)
    provider.faults["list"].extend([503, CUT])
    provider.faults["list"].extendleft([lambda: provider.add_stranger(protocol, KEY, 4) or CUT] * 3)
    provider.seconds = 0.2
    case.start().end()
    assert {prompt: provider.submitted[prompt] for prompt in "abcd"} == dict.fromkeys("abcd", 1)


def test_a_request_that_changes_blocks_the_run_before_it_is_paid_for(case):
    ticks = itertools.count(100)
    case.handler = lambda text: case.ask(f"{text} at {next(ticks)} o'clock")
    view = case.start("a").end("blocked")
    assert ("a at 100 o'clock" in view.why, "a at 101 o'clock" in view.why, case.provider.sizes) == (True, True, [1])
    case.handler = case.ask
    case.resume().end()
    assert case.provider.sizes == [1, 1]


def test_a_handler_that_catches_the_parking_pays_for_nothing_and_does_nothing(case):
    async def handler(text):
        [first] = await asyncio.gather(case.ask(text), return_exceptions=True)
        later = await asyncio.gather(case.ask(f"{first}!"), note(case.name, str(first)), return_exceptions=True)
        return str(later[0])

    case.handler = handler
    case.start("a").end()
    assert (case.outputs(), case.notes, list(case.provider.submitted)) == (["re: re: a!"], ["re: a"], ["a", "re: a!"])


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("stream=True", {"stream": True}),
        ("credential", {"extra_body": {"api_key": KEY[::-1]}}),
        ("record=False", {}),
    ],
)
def test_a_call_that_cannot_be_deferred_blocks_the_run_and_is_not_made(case, reason, options):
    case.handler, case.http = lambda text: case.ask(text, **options), http_client(record=bool(options))
    view = case.start("a").end("blocked")
    assert (view.causes[0].code, reason in view.why, case.provider.targets) == ("cannot_defer", True, [])
