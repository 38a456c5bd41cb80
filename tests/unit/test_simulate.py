"""The test kit, used as its manual says. Nothing here has a server."""

import asyncio
import threading
from collections.abc import Iterator
from unittest.mock import AsyncMock

import pytest

from fanfold import END, Context, FanfoldError, NotFound, Redrive, Refused, Reject, Retry, Workflow, effect, resource
from fanfold.testing import Outputs, TimedOut, context, in_turn, simulate

REAL = []


@resource
def bank():
    raise ConnectionError("the real bank")


@effect(idempotent=True)
async def charge(amount: int, bank) -> str:
    REAL.append(("charge", amount))
    return f"{bank}-{amount}"


@charge.undo
def refund(amount: int) -> None:
    REAL.append(("refund", amount))


@pytest.fixture(autouse=True)
def forget_calls():
    REAL.clear()


def billing(**options):
    flow = Workflow("billing", input=list[int], **options)

    @flow.fanout(over="input", retry=Retry(attempts=3, backoff="1h", max_backoff="1h"), effects=[charge])
    async def bill(amount: int) -> str:
        if amount < 0:
            raise Reject("negative")
        return await charge(amount)

    flow.wait("review", show=bill, edges={"ok": "close", "no": END}, timeout="2d", on_timeout="no")

    @flow.task(on_error="fail")
    def close(bill: Outputs[str]) -> int:
        return len(bill)

    return flow


def test_a_context_says_what_it_is_given():
    ctx = context(run_id="r", key="k", attempt=3, error="boom", cancelled=True)
    assert (ctx.run_id, ctx.key, ctx.attempt, ctx.error, ctx.cancelled, ctx.shadow) == (
        "r",
        "k",
        3,
        "boom",
        True,
        False,
    )
    assert ctx.cached({"prompt": "hi"}, lambda: {"a": 1}) == {"a": 1}
    assert ctx.signal_token("review").startswith("fft_")
    assert ctx.idempotency_key == context(run_id="r", key="k").idempotency_key != context().idempotency_key


def test_a_run_stops_at_a_wait_and_goes_on_with_a_signal():
    run = simulate(billing(), [1, 2], stubs={bank: "b"})
    assert (run.status, run.waiting) == ("waiting", {"review": ["b-1", "b-2"]})
    with pytest.raises(FanfoldError, match="Waiting for a signal to 'review'"):
        _ = run.output
    with pytest.raises(Refused, match="maybe"):
        run.signal("review", "maybe")
    assert run.signal("review", "ok").output == {"close": 2}
    assert run.path == ["bill", "review", "close"]
    assert [(made.name, made.arguments, made.state) for made in run.effects] == [
        ("charge", {"amount": amount}, "made") for amount in (1, 2)
    ]


def test_the_clock_times_a_wait_out():
    run = simulate(billing(), [1], stubs={"bank": "b"})
    assert run.advance("47h").status == "waiting"
    assert (run.advance("1h").status, run.path, run.elapsed) == ("succeeded", ["bill", "review"], 2 * 86400)


def test_retries_and_timeouts_take_no_real_time():
    run = simulate(billing(), [1, 2], stubs={"bill": in_turn(TimedOut, OSError("down"), "paid")})
    assert (run.output_of("bill"), run.letters) == (["paid", "paid"], [])
    assert 3600 <= run.elapsed <= 7200


def test_dead_letters_can_be_worked():
    run = simulate(billing(), [1, -2, -3], stubs={charge: in_turn(*[TimedOut] * 3, "late")}, signals={"review": "ok"})
    first, second, timed_out = run.letters
    assert (run.status, first.letter_class, timed_out.reason) == ("blocked", "invalid", "timeout")
    with pytest.raises(Refused, match="Only exhausted letters"):
        run.redrive(first)
    run.redrive(timed_out).resolve(first, output="by hand").discard(second)
    assert (run.output_of("bill"), run.output, run.letters) == (["late", "by hand"], {"close": 2}, [])


def test_an_automatic_redrive_waits_for_the_clock():
    flow = billing(redrive=Redrive(limit=1, after="1d"))
    run = simulate(flow, [1], stubs={"bill": in_turn(OSError, OSError, OSError, "paid")})
    assert len(run.letters) == 1
    assert (run.advance("1d").waiting, run.letters) == ({"review": ["paid"]}, [])


def test_a_failed_run_undoes_its_effects_in_reverse():
    run = simulate(billing(), [1, 2], stubs={bank: "b", "close": ValueError("no")}, signals={"review": "ok"})
    assert (run.status, [made.state for made in run.effects]) == ("failed", ["undone", "undone"])
    assert REAL == [("charge", 1), ("charge", 2), ("refund", 2), ("refund", 1)]


def test_a_stubbed_effect_is_neither_made_nor_undone_for_real():
    stub = AsyncMock(return_value="stubbed")
    run = simulate(billing(), [7], stubs={charge: stub})
    stub.assert_awaited_once_with(amount=7)
    with pytest.raises(Refused, match="has made effects"):
        run.cancel()
    assert run.cancel(undo=True).status == "cancelled"
    assert ([(made.result, made.state) for made in run.effects], REAL) == ([("stubbed", "undone")], [])


def test_a_stub_takes_what_it_names_and_must_fit_the_annotation():
    stubs = {"bill": lambda number, ctx: f"{number}@{ctx.attempt}", "close": lambda: "many"}
    run = simulate(billing(), [4], stubs=stubs, signals={"review": lambda shown: "ok" if shown == ["4@1"] else "no"})
    assert (run.status, [letter.reason for letter in run.letters]) == ("failed", ["schema"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stubs": {"bil": 1}}, NotFound, "Did you mean 'bill'"),
        ({"stubs": {"review": "ok"}}, NotFound, "signals="),
        ({"stubs": {"close": lambda bills: 1}}, FanfoldError, "It may take: bill, ctx"),
        ({"signals": {"reviw": "ok"}}, NotFound, "Did you mean 'review'"),
        ({"input": "text"}, Refused, "input"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        simulate(billing(), **{"input": [1], **options})


def test_children_wait_one_by_one():
    parent = Workflow("parent", input=list[list[int]])
    parent.fanout("each", over="input", run=billing(), concurrency=1)
    run = simulate(parent, [[1], [2, 3]], stubs={"billing.bill": "paid"})
    first, second = run.children("each").values()
    second.signal("review", "ok")
    assert (run.status, first.status, second.output) == ("waiting", "waiting", {"close": 2})
    first.signal("review", "no")
    assert run.output == {"each": [{"review": "no"}, {"close": 2}]}


def test_a_token_answers_once_and_resources_last_as_long_as_the_run():
    flow, life = Workflow("callback"), []

    @resource
    def line() -> Iterator[None]:
        life.append("open")
        yield
        life.append("closed")

    @flow.task()
    def call(ctx: Context, line) -> str:
        return ctx.signal_token("answer")

    flow.wait("answer", payload=int, after=call)

    @flow.task()
    def double(answer: int, line) -> int:
        return 2 * answer

    run = simulate(flow)
    assert life == ["open"]
    assert (run.signal(token=run.output_of("call"), payload=4).output, life) == ({"double": 8}, ["open", "closed"])
    with pytest.raises(Refused, match="had ended"):
        run.signal(token=run.output_of("call"), payload=5)


def test_a_handler_that_hangs_is_timed_out():
    flow, release = Workflow("hanging"), threading.Event()

    @flow.task(timeout="10ms", retry=Retry(attempts=1))
    def hang() -> bool:
        return release.wait()

    run = simulate(flow)
    release.set()
    assert [letter.reason for letter in run.letters] == ["timeout"]


def test_it_works_inside_a_running_event_loop():
    flow = Workflow("both")

    @flow.task()
    def plain(ctx: Context) -> int:
        return ctx.cached("question", lambda: 20)

    @flow.task()
    async def awaiting(plain: int, ctx: Context) -> int:
        return plain + await ctx.cached("question", lambda: 22)

    async def test():
        return simulate(flow).output

    assert asyncio.run(test()) == {"awaiting": 42}


@pytest.mark.parametrize("limit", [{"concurrency": 20}, {"per_key": ("tenant", 20)}])
def test_a_run_in_which_everything_fails_blocks_early(limit):
    flow = Workflow("doomed", input=list[dict])
    flow.fanout(over="input", name="work", **limit)(lambda item: item)
    run = simulate(flow, [{"tenant": "a"}] * 300, stubs={"work": Reject("no")})
    assert (run.status, "stopped early" in run.reason) == ("blocked", True)
    assert 100 <= len(run.letters) <= 140
    assert len(run.resume().letters) == 300
