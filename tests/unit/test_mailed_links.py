"""An effect that delivered a signal token has changed once that token no longer answers, and only then."""

import pytest
from approval_flows import mailing, new_flow, new_world

from fanfold import END, Context, Reject, effect
from fanfold.testing import simulate


def asked(broken=(), **options):
    world = new_world()
    world.broken.update(broken)
    return simulate(mailing(world, **options), {"amount": 10}), world


def paid_by_last_link(run, world):
    run.signal(token=world.tokens[-1], payload="approve")
    return len(world.tokens), world.paid


@pytest.mark.parametrize(("updates", "options"), [(True, {}), (False, {"effects": "redo"})])
def test_a_new_question_gets_one_new_link(updates, options):
    run, world = asked(updates=updates)
    run.rerun(set={"amount": 99}, **options).rerun()
    assert paid_by_last_link(run, world) == (2, [99])


def test_without_an_update_a_person_decides():
    run, world = asked()
    assert (run.rerun(set={"amount": 99}).status, len(world.tokens)) == ("blocked", 1)
    assert run.resume(effects="keep").rerun().status == "waiting"
    assert run.rerun(set={"amount": 98}).status == "blocked"
    assert paid_by_last_link(run.resume(effects="redo"), world) == (2, [98])


@pytest.mark.parametrize("options", [{}, {"start": "ask"}, {"start": "review"}, {"set": {"memo": "x"}}], ids=str)
def test_a_link_that_still_answers_or_whose_answer_stands_is_not_sent_again(options):
    run, world = asked(updates=True)
    assert paid_by_last_link(run.rerun(**options).rerun(), world) == (1, [10])
    assert (run.rerun().status, len(world.tokens)) == ("succeeded", 1)


def test_a_link_does_not_come_back_with_its_question():
    run, world = asked()
    run.rerun(set={"amount": 99}, effects="keep").rerun(set={"amount": 10}, effects="redo")
    assert paid_by_last_link(run, world) == (2, [10])


def test_a_link_is_replaced_although_its_wait_never_opened():
    run, world = asked(broken=["ask"], updates=True)
    world.broken.clear()
    assert paid_by_last_link(run.rerun(set={"amount": 99}), world) == (2, [99])


def test_a_link_for_a_wait_that_was_renamed_is_replaced():
    run, world = asked(updates=True)
    assert paid_by_last_link(run.deploy(mailing(world, updates=True, wait="check")).rerun(), world) == (2, [10])


def test_only_the_link_that_was_spent_is_replaced_after_the_wait_asks_anew():
    run, world = asked(updates=True, people=("ann", "bo"))
    run.signal(token=world.tokens[0], payload="reject").rerun(start="review").rerun(start="ask")
    assert paid_by_last_link(run.signal(token=world.tokens[1], payload="approve"), world) == (3, [10])


def test_a_link_from_before_a_correction_is_replaced():
    flow, links = new_flow(), []

    @effect(keep="It has been read.")
    def mail(link: str) -> None:
        links.append(link)

    @flow.task()
    def draft() -> str:
        raise Reject("no draft")

    @flow.task(effects=[mail])
    def ask(ctx: Context) -> None:
        mail(ctx.signal_token("review"))

    flow.wait("review", show=draft, after=ask, edges={"approve": END})
    run = simulate(flow, {"amount": 1})
    run.resolve(run.letters[0], output="Pay everything").rerun(start="ask", effects="redo")
    assert run.signal(token=links[1], payload="approve").status == "succeeded"
