"""Effects under `simulate`: the cases that also run on Postgres, and what only a simulation has."""

import pytest
from apps import effects_shop
from apps.effects_harness import SimulatedShop, job, open_receiver
from effect_cases import EffectCases

from fanfold import FanfoldError, Refused, Workflow, effect
from fanfold.testing import TimedOut, in_turn, simulate
from fanfold.testing.ledger import MemoryLedger


@pytest.fixture(scope="module")
def receiver():
    with open_receiver() as receiver:
        yield receiver


@pytest.fixture
def shop(receiver):
    yield SimulatedShop(receiver)
    receiver.reset()


class TestSimulated(EffectCases):
    ledger = MemoryLedger


@pytest.mark.parametrize("timeout", [TimedOut, TimeoutError])
def test_a_stub_that_times_out_leaves_doubt_unless_its_effect_is_idempotent(shop, timeout):
    stubs = {name: in_turn(timeout, 7) for name in ("book", "charge")}
    run = simulate(effects_shop.shop, job(a="book x", b="charge x"), stubs=stubs)
    assert (run.status, shop.states(run)) == ("blocked", {"book x": "in_doubt", "charge x": "made"})
    with pytest.raises(FanfoldError, match=r"It did not happen: run\.resolve_effect\(1, 'not_made'\)"):
        _ = run.output
    assert run.resolve_effect(run.effects[0], "not_made").output_of("act") == [[7], [7]]


def test_an_undo_that_keeps_failing_becomes_a_letter_in_no_real_time(shop):
    shop.receiver.plan("refund x", *[500] * 100)
    run = shop.run("shop", job(True, a="book x, charge x"), "blocked")
    assert shop.states(run) == {"book x": "made", "charge x": "undoing"}
    assert "Could not undo the effect 'charge'" in run.letters[-1].error
    run.resolve_effect(run.effects[1], "kept").redrive(run.letters[-1])
    assert (run.status, shop.states(run)) == ("failed", {"book x": "undone", "charge x": "kept"})


def test_a_transactional_effect_needs_a_stub(shop):
    [error] = shop.errors(shop.run("shop", job(a="insert x"), "blocked"))
    assert "writes to Postgres, which a simulation lacks" in error
    run = simulate(effects_shop.shop, job(True, a="insert x"), stubs={"insert": 1})
    assert (run.status, shop.states(run)) == ("failed", {"insert x": "undone"})


def test_a_stubbed_effect_is_not_updated_for_real_and_its_result_need_not_fit():
    @effect(keep="It is a record")
    def save(text: str) -> int:
        raise AssertionError("the real one")

    save.update(save)
    flow = Workflow("notes", input=dict)

    @flow.task(effects=[save])
    def write(input: dict) -> str:
        return repr(save(input["text"]))

    run = simulate(flow, {"text": "old"}, stubs={save: None}).rerun(set={"text": "new"})
    assert (run.output, [each.arguments for each in run.effects]) == ({"write": "None"}, [{"text": "new"}])


def test_a_rerun_is_refused_what_a_real_one_is(shop):
    with pytest.raises(Refused, match="has no item 'z'"):
        shop.run("shop", job(a="book a")).rerun(start="act", items=["z"])
    [child] = shop.run("chain", job(True, a="book a"), "failed").children("act").values()
    with pytest.raises(Refused, match="whose effects have been taken back"):
        child.rerun()
