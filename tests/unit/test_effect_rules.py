"""The effect state machine by itself, above all the reports and verdicts that come at awkward times."""

import pytest

from fanfold import Refused
from fanfold_schemas.commands import ResolveEffect
from fanfold_schemas.effects import rules
from fanfold_schemas.effects.rows import (
    Caller,
    CallReport,
    EffectRequest,
    EffectRow,
    EffectSnapshot,
    GenerationRef,
    batch_of,
    batches_overlap,
)
from fanfold_schemas.effects.states import EFFECT_STATES
from fanfold_schemas.effects.verdicts import resolve
from fanfold_schemas.transitions import IllegalTransition

CALLER = Caller("1.0.2", "worker", "trace", "live", lap=1, generation=1)
REQUEST = EffectRequest("charge", "k", "k", None, b'{"amount":1}', False, False, "undo", None)
CLAIMED = EffectRow(
    **dict(zip(REQUEST._fields[:9], REQUEST, strict=False)),
    id=1, run_id="run", root=None, workflow="flow", node="node", state="claimed", seed="seed",
    made_in=1, seen_in=1, lap=1, step_id="1.0.1", traceparent="trace", claimed_at=1.0, holder="first", worker="worker",
)  # fmt: skip
MADE_REPORT = CallReport("first", 0, "make", "succeeded", b"7")


def verdict(row, word, result=None, held_for=None, compensating=None):
    body = ResolveEffect(run_id="run", effect=1, verdict=word, result=result)
    return resolve(EffectSnapshot(row, held_for), compensating, body, "ada", "checked")


def test_idempotency_keys_are_those_of_the_first_release():
    keys = [CLAIMED.idempotency_key("make"), CLAIMED._replace(round=1).idempotency_key("undo")]
    assert keys == ["f1811262e1bede8480908f60a2ff896a", "82a4468ba7e50193222760624a2a3e47"]


def test_a_change_that_the_table_lacks_is_a_fault():
    with pytest.raises(IllegalTransition, match="'in_doubt' can take the event 'claim'"):
        rules.claim_again(rules.escalate(CLAIMED), CALLER, "second", REQUEST)


def test_a_report_that_is_repeated_changes_nothing():
    made = rules.complete(CLAIMED, MADE_REPORT)
    assert (made.state, made.result, made.worker) == ("made", b"7", None)
    assert rules.complete(made, MADE_REPORT) is None
    assert rules.complete(rules.begin_undo(made, CALLER, "undo"), MADE_REPORT) is None


@pytest.mark.parametrize("state", EFFECT_STATES)
def test_a_call_that_was_given_up_for_lost_counts_only_if_it_made_the_effect_and_that_is_news(state):
    row = CLAIMED._replace(state=state, holder="second", round=int(state == "undone"))
    after = rules.complete(row, MADE_REPORT)
    if state in ("in_doubt", "not_made", "undoing", "undone"):
        assert (after.state, after.result, after.round, after.worker) == ("made", b"7", 0, None)
    else:
        assert after is None
    for other in ({"outcome": "failed"}, {"outcome": "unknown"}, {"transactional": True}, {"round": 5}):
        assert rules.complete(row, MADE_REPORT._replace(**other)) is None


def test_a_late_update_counts_only_while_its_own_doubt_stands():
    request = REQUEST._replace(arguments=b'{"amount":2}')
    doubted = rules.escalate(rules.begin_update(rules.complete(CLAIMED, MADE_REPORT), CALLER, "update", request))
    report = CallReport("update", 0, "update", "succeeded")
    updated = rules.complete(doubted, report)
    assert (updated.state, updated.arguments, updated.result, updated.round) == ("made", request.arguments, b"7", 1)
    assert rules.complete(verdict(doubted, "not_made"), report) is None
    assert rules.complete(doubted, MADE_REPORT._replace(holder="older")) is None


@pytest.mark.parametrize("state", EFFECT_STATES)
@pytest.mark.parametrize("word", ["made", "not_made", "undone", "kept"])
def test_each_state_takes_only_the_verdicts_that_answer_it(state, word):
    row = CLAIMED._replace(state=state, new_arguments=b"{}" if state == "updating" else None)
    if state in ("claimed", "in_doubt", "updating") and word in ("made", "not_made"):
        assert verdict(row, word).state == ("made" if state == "updating" else word)
    elif state in ("undoing", "manual") and word in ("undone", "kept"):
        assert verdict(row, word).state == word
    else:
        with pytest.raises(Refused):
            verdict(row, word)
    with pytest.raises(Refused, match="under way in worker"):
        verdict(row, word, held_for=1.0)


def test_an_effect_that_turns_out_to_be_made_is_owed_to_the_compensation_that_it_missed():
    doubted, parent = rules.escalate(CLAIMED), GenerationRef("parent", 2)
    made = verdict(doubted, "made", "7", compensating=parent)
    assert (made.owed_run, made.owed_generation, made.resolved_by, made.needs_person) == ("parent", 2, "ada", False)
    assert verdict(doubted, "not_made", compensating=parent).owed_run is None
    assert verdict(doubted._replace(remedy="keep"), "made", compensating=parent).owed_run is None


def test_batches_are_ranges_of_indexes():
    assert batch_of([5, 0, 1, 2]) == "{[0,3),[5,6)}"
    overlaps = [batches_overlap("{[0,3),[5,6)}", batch_of([index])) for index in range(7)]
    assert overlaps == [True, True, True, False, False, True, False]
