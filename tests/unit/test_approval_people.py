"""A wait with edges counts different people, and tells the loser of a race who won."""

import json

import pytest
from approval_flows import EDGES, all_letters, new_flow, new_world, payments, plain, start
from pydantic import BaseModel

from fanfold import Context, Refused
from fanfold.testing import in_turn, simulate
from fanfold_orchestrator.core.messages import interpret
from fanfold_schemas.ids import Ids
from fanfold_topics.names import Names

NAMES = Names("simulation")


def through_kafka(run, offset, **fields):
    record = json.dumps({"run_id": run.run_id, "node": "review", **fields}).encode()
    run._driver._inbox.append(interpret(NAMES, NAMES.signals, Ids("", "", ""), f"{NAMES.signals}:9:{offset}", record))
    return run.advance(0)


@pytest.mark.parametrize("again", ["Ann Lee", " ann  LEE ", "ann lee (console)", "Ann Lee (api)", "\uff21nn Lee"])
@pytest.mark.parametrize("broken", [(), ["notify"]], ids=["open", "early"])
def test_one_person_counts_once(again, broken):
    run, world = start(broken, show="input", count=2)
    plain(run, "approve", "Ann Lee")
    with pytest.raises(Refused, match="2 different people, and already has one from 'ann lee'"):
        plain(run, "approve", again)
    world.broken.clear()
    with pytest.raises(Refused, match="different people"):
        plain(run.rerun(), "approve", again)
    assert plain(run, "approve", "Bo").output == {"pay": 10}


def test_someone_who_approved_may_still_reject():
    run, _ = start(count=2)
    assert plain(plain(run, "approve"), "reject").output == {"review": ["approve", "reject"]}


@pytest.mark.parametrize("nobody", ["", " ", "api"])
def test_an_approval_that_names_nobody_is_refused_where_people_are_counted(nobody):
    run, _ = start(count=2)
    with pytest.raises(Refused, match="does not say who"):
        plain(run, "approve", nobody)
    assert plain(run, "reject", nobody).status == plain(start()[0], "approve", nobody).status == "succeeded"


def test_a_wait_without_edges_counts_signals():
    flow = new_flow()
    flow.wait("parts", payload=int, count=2)
    run = simulate(flow, {"amount": 1})
    assert plain(plain(run, 1, "", "parts"), 2, "", "parts").output == {"parts": [1, 2]}


def test_plain_json_is_counted_by_its_by_and_its_id():
    run, _ = start(count=2)
    through_kafka(run, 1, payload="approve")
    [anonymous] = run.letters
    assert anonymous.cause.code == "another_person_needed"
    for offset, fields in enumerate([{"by": "ann", "id": "1"}, {"by": "bo", "id": "1"}, {"by": "ANN"}], 2):
        assert through_kafka(run, offset, payload="approve", **fields).status == "waiting"
    assert through_kafka(run, 5, payload="approve", by="bo").status == "succeeded"
    assert run.letters == [anonymous]


def test_a_retried_signal_is_still_its_senders():
    run, _ = start(count=2, timeout="1d")
    plain(run, "approve", "ann").advance("1d")
    timeout, late = through_kafka(run, 1, payload="approve", by="ann").letters
    assert run.redrive(timeout).resolve(late).status == "waiting"


class Reviewer(BaseModel):
    name: str


def board(named):
    """A token for each reviewer, who is known by `by=` or else by the item's key."""
    flow, tokens = new_flow(input=list[Reviewer]), []

    @flow.fanout(over="input", **({} if named else {"key": "name"}))
    def invite(reviewer: Reviewer, ctx: Context) -> None:
        tokens.append(ctx.signal_token("review", by=reviewer.name if named else ""))

    flow.wait("review", after=invite, count=2, edges=EDGES)
    flow.task(name="pay")(lambda: 1)
    return simulate(flow, [{"name": "Ann"}, {"name": "Bo"}]), tokens


@pytest.mark.parametrize("named", [True, False])
def test_a_token_counts_as_the_person_whom_it_was_made_for(named):
    run, tokens = board(named)
    run.signal(token=tokens[0], payload="approve")
    with pytest.raises(Refused, match="already has one from 'ann'"):
        plain(run, "approve", "ann")
    with pytest.raises(Refused, match="has been used"):
        run.rerun().signal(token=tokens[2], payload="approve")
    assert run.signal(token=tokens[1], payload="approve").status == "succeeded"

    run, tokens = board(named)
    with pytest.raises(Refused, match="already has one from 'ann'"):
        plain(run, "approve", "ann").signal(token=tokens[0], payload="approve")


def test_one_person_cannot_use_two_tokens_and_one_program_can_pass_them_on():
    run, tokens = board(True)
    with pytest.raises(Refused, match="already has one from 'cy'"):
        run.signal(token=tokens[0], payload="approve", by="cy").signal(token=tokens[1], payload="approve", by="cy")

    run, tokens = board(True)
    for token in tokens:
        run._command("signal", person="www-data", token=token, payload='"approve"', relayed=True)
    assert run.status == "succeeded"


@pytest.mark.parametrize(("answers", "paid"), [("approve", [10]), (in_turn("approve", "approve", "reject"), [])])
def test_a_simulation_answers_as_different_people(answers, paid):
    world = new_world()
    run = simulate(payments(world, show="draft", count=3), {"amount": 10}, signals={"review": answers})
    assert (run.status, world.paid) == ("succeeded", paid)


@pytest.mark.parametrize("broken", [(), ["notify"]], ids=["open", "early"])
def test_the_loser_of_a_race_is_told_who_answered_and_leaves_no_open_letter(broken):
    run, world = start(broken)
    plain(run, "approve", "ann")
    with pytest.raises(Refused, match="'review' was already answered by ann: approve"):
        plain(run, "reject", "bo")
    through_kafka(run, 1, payload="reject")
    if broken:
        world.broken.clear()
        run.resolve(run.letters[0])
    assert (run.output, run.letters) == ({"pay": 10}, [])
    assert all_letters(run).count(("stale", "answered")) == 2


def test_a_signal_that_nobody_hears_refused_stays_open_if_its_question_changed():
    run, _ = start(show="input")
    [letter] = through_kafka(run.rerun(set={"amount": 99}), 1, payload="approve").letters
    assert (letter.reason, letter.cause.code, run.status) == ("stale", "question_changed", "waiting")
