"""A budget is reserved before each call and settled after it, in all workers together."""

import asyncio
import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from harness import until
from model_server import Reply
from model_steps import GPT_STREAM, achat, asker, chat, gpt, workflow

from fanfold import Context, Retry
from fanfold_consumers.errors import Fenced, Halted

RESERVED = "SELECT calls FROM ns.model_reservations WHERE root = %s"


def spend_in_two_workers(run, call, slots):
    """Each slot calls until it is halted."""

    async def slot(worker, number):
        with contextlib.suppress(Halted), run.step(f"item {number}", worker=worker, cache=False) as execution:
            while True:
                await call(execution)

    async def work(worker):
        await asyncio.gather(*(slot(worker, number) for number in range(slots)))

    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda worker: asyncio.run(work(worker)), [run.services, run.new_worker()]))
    until(lambda: not run.cluster.sql(RESERVED, run.id))


@pytest.mark.parametrize(
    ("prompt", "limit", "used"),
    [("word" * 2000, 200, (2000, 200)), ("a file's id", 10, (2000, 10)), ("hi", 16_000, (1000, 1000))],
    ids=["as its size suggests", "far more", "far less than its limit"],
)
def test_two_busy_workers_use_a_budget_and_do_not_pass_it(run, server, prompt, limit, used):
    run.budget(dollars=0.5)
    ask = asker(server)
    server.answer = lambda request: Reply(input_tokens=used[0], output_tokens=used[1], seconds=0.01)
    spend_in_two_workers(run, lambda _: ask(prompt, model="gpt-4o", max_tokens=limit), slots=100)
    billed = len(server.requests) * (used[0] * 2.5 + used[1] * 10) / 1e6
    assert 0.45 <= billed <= 0.51
    assert run.sums()[4] == pytest.approx(billed)


def test_so_do_models_in_the_workers_own_process(run):
    run.budget(dollars=1)

    async def call(execution):
        async def compute():
            await asyncio.sleep(0.005)
            Context(execution).usage(model="local", cost=1 / 32)

        await Context(execution).cached("request", compute)

    spend_in_two_workers(run, call, slots=50)
    assert run.sums()[4] == 1


def test_a_large_budget_holds_no_call_back(run, server):
    run.budget(dollars=100)
    ask, all_there = asker(server), threading.Event()
    server.answer = lambda request: Reply(seconds=100) if request.number < 100 else all_there.set() or Reply()

    async def together():
        calls = asyncio.gather(*(ask("hi", max_tokens=100) for _ in range(100)), return_exceptions=True)
        await asyncio.to_thread(all_there.wait, 60)
        calls.cancel()
        await asyncio.wait([calls])
        calls.exception()

    with run.step():
        asyncio.run(together())
    assert all_there.is_set()
    until(lambda: not run.cluster.sql(RESERVED, run.id))


def test_calls_wait_for_another_workers_share_and_are_charged_for_it_if_it_dies(run, server):
    run.budget(tokens=1000)
    run.cluster.sql("INSERT INTO ns.model_reservations VALUES (%s, 'other', 1e12, 3, 0, 1000, 0, 800)", run.id)
    with pytest.raises(Fenced), run.step() as execution:
        threading.Timer(0.2, setattr, [execution, "fenced", True]).start()
        chat(gpt(server))
    assert not server.requests
    run.cluster.sql("UPDATE ns.model_reservations SET expires_at = 0 WHERE holder = 'other' AND root = %s", run.id)
    server.answer = lambda request: Reply(input_tokens=95)
    with pytest.raises(Halted), run.step():
        for _ in range(3):
            chat(gpt(server))
    assert len(server.requests) == 2


def test_a_call_never_waits_for_one_that_is_waiting_for_it(run, server):
    """Each first call here holds the whole of this small budget."""
    run.budget(tokens=5000)
    server.script.append(Reply("long " * 20))
    client = gpt(server)
    with run.step() as execution:
        with client.chat.completions.create(**GPT_STREAM) as stream:
            next(stream)
            assert chat(client, "while a stream is open")
            assert list(stream)
        assert Context(execution).cached("outer", lambda: chat(client, "inside a computation"))

    async def blocking_the_loop():
        server.script.append(Reply(seconds=0.2))
        other = asyncio.create_task(achat(gpt(server, openai.AsyncOpenAI), model="gpt-4o"))
        await asyncio.to_thread(until, lambda: len(server.requests) == 4)
        with contextlib.suppress(Halted):
            chat(client, "on the loop")
        return await other

    with run.step():
        assert asyncio.run(blocking_the_loop())


@pytest.mark.parametrize("failure", [Reply(status=500), Reply(cut="drop"), Reply("never read " * 20)])
def test_a_share_is_given_back_however_its_call_ends(run, server, failure):
    run.budget(tokens=5000)
    server.script.append(failure)
    with contextlib.suppress(openai.APIError), run.step():
        gpt(server).chat.completions.create(**GPT_STREAM) if failure.text else chat(gpt(server))
    until(lambda: not run.cluster.sql(RESERVED, run.id))


def test_a_step_that_met_its_budget_is_held_whatever_is_made_of_the_exception(cluster, server):
    ask, flow, once = asker(server), workflow(input=list[str]), Retry(attempts=1)

    @flow.fanout(over="input", retry=once, concurrency=1)
    async def mangles(how: str) -> str:
        [answer] = await asyncio.gather(ask(how), return_exceptions=True)
        return answer.lower() if how == "crashes" else answer if how == "misfits" else str(answer)

    @flow.fanout(over=mangles, retry=once, batch=3, after=mangles)
    async def in_a_batch(texts: list[str]) -> list[str]:
        answers = await asyncio.gather(*map(ask, texts), return_exceptions=True)
        return [answer if isinstance(answer, str) else ValueError("no answer") for answer in answers]

    client = cluster.serve(flow)
    run = client.trigger(flow, ["first", "crashes", "swallows", "misfits"], budget="15 tokens")
    for calls in range(1, 8):
        view = client.wait(run, timeout=60)
        assert (view.status, view.usage.calls - view.usage.cached_calls, client.letters()) == ("blocked", calls, [])
        assert re.fullmatch(r"fanfold resume \S+ --budget=\d+tokens", *view.next_commands)
        client.resume(run, budget={"tokens": 15 * (calls + 1)})
    assert client.wait(run, timeout=60).status == "succeeded"
    assert client.output(run, "mangles") == [f"answer {number}" for number in range(1, 5)]
