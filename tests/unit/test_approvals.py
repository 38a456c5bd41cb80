"""An answer stands only for what was shown, and stands for as long as that is the question."""

import pytest
from approval_flows import EDGES, Payment, all_letters, deploy, new_flow, payments, plain, start
from pydantic import BaseModel

from fanfold import END, Context, Outputs, Refused, Reject
from fanfold.testing import simulate

SHOWS = pytest.mark.parametrize("show", [{"show": "input"}, {"show": "draft"}, {}], ids=["input", "draft", "nothing"])


def refusal(action, *arguments, **options):
    with pytest.raises(Refused) as raised:
        action(*arguments, **options)
    return raised.value.cause


@SHOWS
@pytest.mark.parametrize("options", [{}, {"start": "pay"}, {"start": "draft"}, {"reuse": ["review"]}], ids=str)
def test_another_amount_is_asked_about_however_it_is_rerun(show, options):
    run, world = start(**show)
    run.signal("review", "approve").rerun(set={"amount": 1_000_000}, **options)
    assert (run.status, world.paid) == ("waiting", [10])
    assert run.signal("review", "approve").output == {"pay": 1_000_000}


@SHOWS
@pytest.mark.parametrize("options", [{}, {"start": "pay"}, {"start": "draft"}, {"set": {"amount": 10}}], ids=str)
def test_nobody_is_asked_again_when_nothing_has_changed(show, options):
    run, _ = start(**show)
    assert run.signal("review", "approve").rerun(**options).rerun(**options).output == {"pay": 10}


def test_an_answer_stands_when_only_what_was_not_shown_has_changed():
    run, _ = start(show="draft")
    assert run.signal("review", "approve").rerun(start="pay", set={"memo": "March"}).status == "succeeded"


def test_an_answer_outlives_a_generation_that_never_reached_the_wait():
    run, world = start(show="draft")
    run.signal("review", "approve")
    world.broken.add("notify")
    assert run.rerun().status == "blocked"
    world.broken.clear()
    assert run.rerun().status == "succeeded"


def test_a_wait_that_shows_nothing_is_bound_to_all_that_precedes_it():
    run, world = start()
    run.signal("review", "approve")
    world.wording = "Refund"
    assert run.rerun().status == "waiting"


def test_what_follows_a_wait_cannot_be_reused_to_get_past_it():
    flow = new_flow()
    flow.wait("review", show="input", edges={"approve": "prepare", "reject": END})
    flow.task(name="prepare")(lambda: 1)

    @flow.task()
    def pay(input: Payment, prepare) -> int:
        return input.amount

    run = simulate(flow, {"amount": 10}).signal("review", "approve")
    with pytest.raises(Refused, match="'prepare' cannot be reused: it follows the wait 'review'"):
        run.rerun(start="pay", set={"amount": 99}, reuse=["prepare"])


class Verdict(BaseModel):
    next: str


@pytest.mark.parametrize("start_at", [None, "pay"])
@pytest.mark.parametrize("change", [{"show": "input"}, {"show": "notify"}, {"count": 2}, {"payload": Verdict}], ids=str)
def test_a_wait_that_is_declared_differently_asks_again(change, start_at):
    run, world = start(show="draft")
    run.signal("review", "approve")
    deploy(run, payments(world, **{"show": "draft", **change}))
    assert (run.rerun(start=start_at).status, world.paid) == ("waiting", [10])


class Line(BaseModel):
    id: str


def listing(prices, show=True):
    flow = new_flow(input=list[Line])

    @flow.fanout(over="input", key="id")
    def price(line: Line) -> int:
        return prices[line.id]

    flow.task(name="notify", after=price)(lambda: None)
    flow.wait("review", after="notify", edges=EDGES, **({"show": price} if show else {}))

    @flow.task()
    def pay(price: Outputs[int]) -> list[int]:
        return list(price)

    return flow


@pytest.mark.parametrize("show", [True, False])
def test_a_fan_out_is_asked_about_again_if_an_item_or_their_order_changes(show):
    prices = {"a": 1, "b": 2}
    run = simulate(listing(prices, show), [{"id": "a"}, {"id": "b"}]).signal("review", "approve")
    assert run.rerun().rerun(start="price", items=["a"]).status == "succeeded"
    prices["a"] = 100
    assert run.rerun(start="price", items=["a"]).status == "waiting"
    run.signal("review", "approve").rerun(set={"0.id": "b", "1.id": "a"})
    assert run.waiting == {"review": [2, 100] if show else None}


def test_an_empty_fan_out_is_the_same_question_again():
    assert simulate(listing({}), []).signal("review", "approve").rerun().status == "succeeded"


def test_a_link_in_what_is_shown_does_not_change_the_question():
    flow = new_flow()

    @flow.task()
    def letter(ctx: Context) -> str:
        return f"Answer at /signals/{ctx.signal_token('review')}"

    flow.wait("review", show=letter, edges={"approve": END, "reject": END})
    assert simulate(flow, {"amount": 1}).signal("review", "approve").rerun().status == "succeeded"


def test_only_the_child_whose_question_changed_asks_again():
    wording = {"a": "A", "b": "B"}
    child = new_flow("line", input=Line)

    @child.task()
    def draft(input: Line) -> str:
        return wording[input.id]

    child.wait("review", show=draft, edges={"approve": END, "reject": END})
    flow = new_flow(input=list[Line])
    flow.fanout("each", over="input", key="id", run=child)
    run = simulate(flow, [{"id": "a"}, {"id": "b"}])
    wording["b"] = "other"
    a, b = run.rerun().children("each").values()
    assert a.signal("review", "approve", generation=1).status == "succeeded"
    assert refusal(b.signal, "review", "approve", generation=1).code == "question_changed"
    b.signal("review", "approve")
    wording["a"] = "changed"
    assert [child.waiting for child in run.rerun().children("each").values()] == [{"review": "changed"}, {}]


def drafting(wording, tokens, ready=lambda ctx: True):
    flow = new_flow()

    @flow.task(max_visits=2)
    def draft(ctx: Context) -> str:
        tokens.append(ctx.signal_token("review"))
        return wording[ctx.visit - 1]

    @flow.decision(after=draft, edges={"ask": "review", "rewrite": draft})
    def check(ctx: Context) -> str:
        return "ask" if ready(ctx) else "rewrite"

    flow.wait("review", show=draft, edges={"approve": END, "again": draft})
    return flow


def test_each_lap_is_a_question_of_its_own():
    wording, tokens = ["first", "second"], []
    run = simulate(drafting(wording, tokens), {"amount": 1}).signal("review", "again")
    assert refusal(plain, run, "approve").open_visit == 2
    assert run.rerun().waiting == {"review": "second"}
    wording[1] = "other"
    assert run.rerun().waiting == {"review": "other"}
    assert refusal(run.signal, token=tokens[1], payload="approve").code == "question_changed"
    assert run.signal(token=tokens[-1], payload="approve").status == "succeeded"


def test_a_token_for_a_later_lap_is_refused_while_a_rerun_asks_about_an_earlier_one():
    wording, tokens = ["first", "second"], []
    run = simulate(drafting(wording, tokens), {"amount": 1}).signal("review", "again")
    wording[0] = "other"
    assert run.rerun().waiting == {"review": "other"}
    assert refusal(run.signal, token=tokens[1], payload="approve").code == "question_changed"


def test_a_token_from_a_lap_that_never_asked_does_not_answer_the_next():
    tokens = []
    run = simulate(drafting(["first", "second"], tokens, lambda ctx: ctx.visit == 2), {"amount": 1})
    assert refusal(run.signal, token=tokens[0], payload="approve").code == "question_changed"
    assert run.signal(token=tokens[1], payload="approve").status == "succeeded"


def test_a_reopened_wait_takes_the_same_answer_again():
    run = simulate(drafting(["first", "second"], []), {"amount": 1}).signal("review", "again")
    assert plain(run, "again", visit=2, key="click").status == "blocked"  # the loop has no lap left
    assert refusal(plain, run, "approve", visit=2, key="click").code == "wait_failed"
    run.resolve(run.letters[0])
    assert plain(run, "again", visit=2, key="click").status == "blocked"
    run.resolve(run.letters[0])
    assert plain(run, "approve", visit=2, key="click").status == "succeeded"
    assert plain(run, "approve", visit=2, key="click").letters == []


@SHOWS
def test_a_shadow_takes_an_answer_only_for_the_same_question_and_cannot_be_answered(show):
    run, world = start(**show)
    run.signal("review", "approve")
    for amount in (10, 99):
        run._command("rerun", run_id="test", scope={"start": "pay"}, shadow=True, input=f'{{"amount":{amount}}}')
    assert world.paid == [10, 10]
    assert "shadow" in str(refusal(run.signal, "review", "approve", generation=3))


# Ways of answering.


@SHOWS
@pytest.mark.parametrize("way", ["token", "generation", "plain"])
def test_a_way_of_answering_lasts_as_long_as_its_question(show, way):
    def answer(run, world):
        if way == "token":
            return run.signal(token=world.tokens[0], payload="approve")
        return plain(run, "approve", generation=1 if way == "generation" else None)

    run, world = start(**show)
    assert answer(run.rerun().rerun(), world).output == {"pay": 10}

    run, world = start(**show)
    cause = refusal(answer, run.rerun().rerun(set={"amount": 99}), world)
    assert (cause.code, cause.asked_in, cause.generation, cause.named) == ("question_changed", 1, 3, way != "plain")
    assert (run.status, run.letters, world.paid) == ("waiting", [], [])


def test_a_plain_signal_still_answers_a_callback_after_its_input_changed_unless_it_is_a_repeat():
    flow = new_flow()
    flow.wait("delivered", payload=str)
    run = plain(simulate(flow, {"amount": 1}), "old", node="delivered", key="1").rerun(set={"amount": 2})
    assert refusal(plain, run, "old", node="delivered", key="1").code == "question_changed"
    assert plain(run, "new", node="delivered", key="2").output == {"delivered": "new"}


@pytest.mark.parametrize(("wording", "paid"), [("Pay", [10]), ("Refund", [])])
def test_an_answer_that_comes_while_a_rerun_is_on_its_way_counts_if_the_question_stays(wording, paid):
    run, world = start(show="draft")
    world.broken.add("draft")
    run.rerun().signal(token=world.tokens[0], payload="approve")
    world.wording, world.broken = wording, set()
    run.resolve(run.letters[0])
    assert (world.paid, run.letters) == (paid, [])
    assert (("stale", "superseded") in all_letters(run)) == (not paid)


def test_a_new_rejection_goes_before_an_approval_that_stands():
    run, world = start(show="draft")
    run.signal("review", "approve", by="ann")
    world.broken.add("notify")
    assert refusal(run.rerun().signal, "review", "reject", generation=1).by == ("ann",)
    run.signal("review", "reject")
    world.broken.clear()
    assert run.resolve(run.letters[0]).output == {"review": "reject"}


# Signals that come early.


def test_a_plain_signal_cannot_approve_what_does_not_exist_yet():
    run, world = start(broken=["draft"], show="draft")
    assert refusal(plain, run, "approve").code == "nothing_shown_yet"
    plain(run, "approve", generation=1)
    world.broken.clear()
    assert run.resolve(run.letters[0]).output == {"pay": 10}


@SHOWS
@pytest.mark.parametrize(("changes", "status"), [({}, "succeeded"), ({"amount": 99}, "waiting")])
def test_an_early_signal_outlives_a_rerun_only_if_nothing_changed(show, changes, status):
    run, world = start(broken=["notify"], **show)
    plain(run, "approve")
    world.broken.clear()
    assert (run.rerun(set=changes).status, run.letters) == (status, [])


@pytest.mark.parametrize("show", [{"show": "draft"}, {}], ids=str)
def test_an_early_signal_does_not_stand_for_an_output_that_a_person_gave_afterwards(show):
    run, world = start(broken=["draft"], **show)
    run.signal("review", "approve").resolve(run.letters[0], output="Pay everything")
    assert (run.status, world.paid) == ("waiting", [])


def test_a_token_does_not_stand_for_an_output_that_a_person_gave_afterwards():
    run, world = start(broken=["draft"], show="draft")
    run.resolve(run.letters[0], output="Pay everything")
    assert refusal(run.signal, token=world.tokens[0], payload="approve").code == "question_changed"
    assert (
        refusal(run.rerun(start="notify").signal, token=world.tokens[0], payload="approve").code == "question_changed"
    )
    assert plain(run, "approve").status == "succeeded"


def test_only_a_token_made_after_an_input_was_corrected_stands_for_it():
    flow, tokens = new_flow(input=list[int]), []

    @flow.fanout(over="input")
    def price(amount: int, ctx: Context) -> int:
        tokens.append(ctx.signal_token("review"))
        if amount < 0:
            raise Reject("negative")
        return amount

    flow.wait("review", show=price, edges={"approve": END, "reject": END})
    run = simulate(flow, [-5])
    run.resolve(run.letters[0], input=5000)
    assert refusal(run.signal, token=tokens[0], payload="approve").code == "question_changed"
    assert run.signal(token=tokens[1], payload="approve").status == "succeeded"


# Waits that are part answered, or time out.


@pytest.mark.parametrize(("changes", "status"), [({}, "succeeded"), ({"amount": 99}, "waiting")])
def test_a_first_approval_of_two_carries_over_only_to_the_same_question(changes, status):
    run, _ = start(show="draft", count=2)
    run.signal("review", "approve", by="ann").rerun(set=changes).rerun()
    assert run.signal("review", "approve", by="bo").status == status


def test_an_open_wait_keeps_its_deadline_for_the_same_question():
    run, _ = start(show="draft", timeout="3d", on_timeout="reject")
    assert run.advance("1d").rerun().advance("1d").rerun().advance("23h").status == "waiting"
    assert run.advance("1h").status == "succeeded"

    run, _ = start(show="draft", timeout="3d", on_timeout="approve")
    assert run.advance("2d").rerun(set={"amount": 99}).advance("2d").status == "waiting"
    assert run.cancel().advance("2d").rerun().advance("2d").status == "waiting"


@pytest.mark.parametrize("start_at", [None, "pay"])
def test_silence_stands_only_for_the_same_question_asked_for_as_long(start_at):
    options = {"show": "input", "timeout": "1d", "on_timeout": "approve"}
    run, world = start(**options)
    assert run.advance("1d").rerun(start=start_at).status == "succeeded"
    assert "timed out" in str(refusal(run.signal, "review", "reject"))
    assert run.rerun(start=start_at, set={"amount": 99}).status == "waiting"
    run.advance("1d")
    deploy(run, payments(world, **options | {"timeout": "2d"}))
    assert run.rerun(start=start_at).status == "waiting"


def test_a_timeout_that_rejected_does_not_become_an_approval():
    run, world = start(show="input", timeout="1d", on_timeout="reject")
    deploy(run.advance("1d"), payments(world, show="input", timeout="1d", on_timeout="approve"))
    assert (run.rerun().status, world.paid) == ("waiting", [])


def test_an_answer_given_by_resolving_the_timeout_stands():
    run, _ = start(show="draft", timeout="1d")
    assert run.advance("1d").resolve(run.letters[0], output="approve").rerun().output == {"pay": 10}


def test_a_wait_that_starts_a_rerun_asks_anew_and_takes_only_a_link_that_is_unspent():
    run, world = start(show="draft")
    run.signal(token=world.tokens[0], payload="reject")
    for _ in range(2):
        with pytest.raises(Refused, match="has been used"):
            run.rerun(start="review").signal(token=world.tokens[0], payload="approve")
    assert (run.status, world.paid) == ("waiting", [])

    run, world = start(show="draft")
    run.signal("review", "reject")
    assert run.rerun(start="review").signal(token=world.tokens[0], payload="approve").output == {"pay": 10}
