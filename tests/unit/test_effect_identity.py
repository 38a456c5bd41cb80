"""No edit makes an effect again without a person's word, and none stops for an effect that is really new."""

import pytest
from effect_edits import (
    ANN_AND_BO,
    AS_CHILDREN,
    CALL,
    GAINS_FIELD,
    KEYED,
    PASSING,
    RENAMES_EFFECT,
    RENAMES_NODE,
    SEND,
    STOPPING,
    WORLD,
    flow_of,
    formerly,
)

from fanfold.testing import simulate
from fanfold.testing.history import MemoryHistory
from fanfold.testing.memory import NullSender
from fanfold_schemas import contracts

MAILED = ["mail ann", "mail bo"]
WITH_CY = {"names": ["cy", *ANN_AND_BO]}
DRIFTS = pytest.mark.parametrize("drifts", [False, True], ids=["steady", "drifting"])


@pytest.fixture
def world():
    yield WORLD["app"]
    WORLD.clear()


def edited(start, edits, drifts=False, status="succeeded"):
    """A run of the app as it was at the `start`, with the edited app deployed."""
    run = simulate(flow_of("app", start, drifts), {"names": ANN_AND_BO})
    assert run.status == status
    return run.deploy(flow_of("app", [*start, *edits], drifts))


def cause_of(run):
    assert run.status == "blocked", run
    return next(visit.result.cause for visit in run._generation.visits if visit.counts.held)


def idempotency_keys(run):
    return sorted(row.idempotency_key("make") for row in run._driver.ledger.rows)


@DRIFTS
@pytest.mark.parametrize("name", STOPPING)
def test_a_rerun_stops_before_acting_and_the_same_effects_are_then_not_made_again(world, name, drifts):
    edit = STOPPING[name]
    run = edited(edit.start, edit.edits, drifts)
    keys = idempotency_keys(run)
    assert (cause_of(run.rerun()).change, world) == (edit.change, MAILED)
    assert cause_of(run.resume(effects="keep")).change == edit.change

    run.resume(identity="same")
    if drifts and edit.needs_steady_arguments:
        assert (cause_of(run).unmatched, world) == (True, MAILED)
        return
    assert (run.status, world, idempotency_keys(run)) == ("succeeded", MAILED, keys)
    assert (run.rerun(set=WITH_CY, effects="keep").status, world) == ("succeeded", [*MAILED, "mail cy"])


@pytest.mark.parametrize(
    "name", ["effect renamed", "node renamed", "moved into children", "key added to the call", "field gained upstream"]
)
def test_new_effects_are_made_once_a_person_says_so_and_are_not_asked_about_again(world, name):
    run = edited(STOPPING[name].start, STOPPING[name].edits).rerun()
    assert (run.resume(identity="new").status, world) == ("succeeded", MAILED * 2)
    assert (run.rerun(set=WITH_CY).status, world) == ("succeeded", [*MAILED * 2, "mail cy"])


@pytest.mark.parametrize("name", PASSING)
def test_a_rerun_with_a_new_item_makes_only_what_is_new(world, name):
    edit = PASSING[name]
    run = edited(edit.start, edit.edits)
    keys = idempotency_keys(run)
    assert run.rerun(set=WITH_CY).status == "succeeded", run
    assert sorted(world) == sorted([*MAILED, "mail cy", *edit.adds])
    assert set(keys) < set(idempotency_keys(run))


@pytest.mark.parametrize("start", [(), (AS_CHILDREN,)])
def test_a_new_item_among_those_that_are_the_same_is_made(world, start):
    run = edited(start, [GAINS_FIELD]).rerun(set=WITH_CY, identity="same")
    assert (run.status, world) == ("succeeded", [*MAILED, "mail cy"])


def test_a_call_that_matches_nothing_waits_while_an_earlier_effect_is_unaccounted_for(world):
    run = edited((), [GAINS_FIELD]).rerun(set={"names": ["cy", "ann"]}, identity="same")
    assert (cause_of(run).unmatched, world) == (True, MAILED)
    assert (run.resume(identity="new").status, world) == ("succeeded", [*MAILED, "mail cy"])


def test_an_answer_covers_only_the_node_that_asked(world):
    later = (
        CALL,
        f"""{CALL}

@flow.task(effects=[audit], after="load")
def record(input: dict) -> None:
    audit("all", now())
""",
    )
    run = edited([later, ('after="load"', "after=send")], [("def record", "def note"), GAINS_FIELD]).rerun()
    assert cause_of(run.resume(identity="new")).earlier_node == "record"
    assert world == [*MAILED, "audit all", *MAILED]


def test_an_item_that_is_replaced_stops_a_rerun_only_if_it_has_no_key(world):
    replaced = {"names": ["ann", "cy"]}
    assert edited([KEYED], []).rerun(set=replaced).status == "succeeded"
    assert cause_of(edited((), []).rerun(set=replaced)).change == "item"
    assert edited((), []).rerun(set=replaced, effects="redo").status == "succeeded"
    assert edited((), []).rerun(set={"names": ["ann"]}).rerun(set=replaced).status == "succeeded"
    assert world.count("mail cy") == 3


@pytest.mark.parametrize("edits", [[GAINS_FIELD], [RENAMES_NODE], RENAMES_EFFECT])
def test_asking_to_redo_changed_effects_does_not_allow_unchanged_ones_to_be_repeated(world, edits):
    assert (edited((), edits).rerun(effects="redo").status, world) == ("blocked", MAILED)


def test_a_rerun_that_replaces_a_blocked_one_asks_again_and_so_does_a_rollback(world):
    run = edited((), [RENAMES_NODE]).rerun().rerun()
    assert run.status == "blocked"
    assert run.resume(identity="same").deploy(flow_of("app")).rerun().status == "blocked"
    assert (run.resume(identity="same").status, world) == ("succeeded", MAILED)


def test_a_run_that_has_stopped_goes_on_once_the_code_says_what_its_node_was(world):
    run = edited((), [RENAMES_NODE]).rerun()
    assert cause_of(run).change == "node"
    assert (run.deploy(flow_of("app", [RENAMES_NODE, formerly("send")])).resume().status, world) == (
        "succeeded",
        MAILED,
    )


def test_an_effect_stops_a_rerun_that_would_make_it_in_another_lap(world):
    loop = (
        SEND,
        """@flow.task(effects=[mail], max_visits=2)
def send(input: dict, ctx: Context) -> None:
    if ctx.visit == len(input["names"]):
        mail("ann", 0)

@flow.decision(edges={"again": "send", "done": END}, after=send)
def check(ctx: Context) -> str:
    return "again" if ctx.visit == 1 else "done"
""",
    )
    assert (cause_of(edited([loop], []).rerun(set={"names": ["ann"]})).change, world) == ("lap", ["mail ann"])


def test_an_effect_that_takes_up_a_vacated_key_has_idempotency_keys_of_its_own(world):
    run = edited(
        [KEYED], [("email=name", "email=name.upper()"), ("mail(customer.email", "mail(customer.email.lower()")]
    )
    run.rerun(identity="same").deploy(flow_of("app", [KEYED])).rerun(
        set={"names": ["ANN", "BO", "ann"]}, effects="keep"
    )
    assert (run.status, len(set(idempotency_keys(run)))) == ("succeeded", 3)


def test_another_branch_stops_only_for_the_same_call(world):
    branches = (
        SEND,
        """@flow.decision(edges={"ann": "welcome", "bo": "greet"})
def choose(input: dict) -> str:
    return input["names"][0]

@flow.task(effects=[mail])
def welcome() -> None:
    mail("ann", 0)

@flow.task(effects=[mail])
def greet(input: dict) -> None:
    mail(input["names"][-1], 0)
""",
    )
    assert edited([branches], []).rerun(set={"names": ["bo"]}).status == "succeeded"
    assert cause_of(edited([branches], []).rerun(set={"names": ["bo", "ann"]})).change == "node"
    assert world == ["mail ann", "mail bo", "mail ann"]


TRIGGERS = (CALL, "ctx.trigger('other', customer.email)"), ("customer: Customer)", "customer: Customer, ctx: Context)")


@pytest.fixture
def triggered(monkeypatch):
    ids = set()
    monkeypatch.setattr(NullSender, "send", lambda self, messages, give_up: ids.update(messages.commands))
    return ids


@pytest.mark.parametrize("edit", [RENAMES_NODE, GAINS_FIELD, KEYED])
def test_an_edit_that_changes_the_ids_of_messages_stops_a_rerun(triggered, edit):
    run = edited(TRIGGERS, [edit]).rerun().rerun()
    assert (cause_of(run).code, len(triggered)) == ("messages_may_repeat", 2)
    assert (run.resume(identity="new").rerun().status, len(triggered)) == ("succeeded", 4)


def test_a_node_that_says_what_it_was_keeps_the_ids_of_its_messages(triggered):
    run = edited(TRIGGERS, [RENAMES_NODE, formerly("send")]).rerun().rerun(set=WITH_CY)
    assert (run.status, len(triggered)) == ("succeeded", 3)


# Within one generation.

FAILS = (CALL, f"{CALL}; 1 / 0")
FIXED = ("; 1 / 0", "")
ADDS_KEY = ("now())", "now(), key=customer.number)")
BOTH = [("[mail]", "[mail, audit]"), (CALL, f"{CALL}; audit(customer.email, now())")]
SWAPS = [("mail(", "SWAP("), ("audit(", "mail("), ("SWAP(", "audit(")]
NAMED = [('unsent")', 'unsent", name="mail")'), ('record")', 'record", name="audit")')]


@DRIFTS
def test_a_redrive_after_the_calls_key_changed_stops(world, drifts):
    run = edited([FAILS], [FIXED, ADDS_KEY], drifts, "blocked").redrive()
    assert (cause_of(run).change, world) == ("key", MAILED)
    assert (run.resume(identity="same", effects="keep").status, world) == ("succeeded", MAILED)


def test_an_automatic_retry_stops_for_other_arguments_only_after_a_deploy(world):
    redrives = ('"1h")', '"1h", redrive=Redrive(after="1h"))'), ("Reject,", "Redrive,")
    run = edited([FAILS, *redrives], [], drifts=True, status="running")
    assert not run.advance("61m")._generation.visits[-1].counts.held
    assert cause_of(run.deploy(flow_of("app", redrives, drifts=True)).advance("61m")).code == "effect_arguments_changed"
    assert world == MAILED


def test_a_renamed_effect_is_not_redriven_until_its_name_is_declared(world):
    run = edited([FAILS], [FIXED, *RENAMES_EFFECT], status="blocked").redrive()
    assert run.status == "running"
    run.deploy(flow_of("app", [*RENAMES_EFFECT, NAMED[0]]))
    assert (run.status, world) == ("succeeded", MAILED)


def test_a_redrive_of_a_renamed_effect_stops_on_a_worker_that_routing_should_not_have_chosen(world, monkeypatch):
    monkeypatch.setattr(contracts, "contract_differences", lambda *_: iter(()))
    monkeypatch.setattr(contracts, "_obstacles", {})
    run = edited([FAILS], [FIXED, *RENAMES_EFFECT], status="blocked").redrive()
    assert (cause_of(run).change, world) == ("name", MAILED)


def test_two_effects_that_swap_names_stop_a_rerun_until_that_is_declared(world):
    run = edited(BOTH, SWAPS).rerun()
    assert cause_of(run).code == cause_of(run.resume(identity="same")).code == "effect_names_swapped"
    assert run.deploy(flow_of("app", [*BOTH, *SWAPS, *NAMED])).resume().status == "succeeded"
    assert sorted(world) == ["audit ann", "audit bo", *MAILED]


@pytest.mark.parametrize("bodies", [(), [('f"mail {to}"', '"mail " + to'), ('f"audit {to}"', '"audit " + to')]])
def test_a_swap_stops_a_redrive_that_has_made_only_the_first(world, bodies):
    run = edited([*BOTH, FAILS], [FIXED, *SWAPS, *bodies], status="blocked").redrive()
    assert (cause_of(run).change, world) == ("name", MAILED)


def test_a_call_that_moves_to_a_later_node_stops_a_run_in_flight(world):
    rest = """

flow.wait("review", after=send, payload=str)

@flow.task(effects=[mail], after="review")
def close(load: list[Customer]) -> None:
    pass
"""
    moved = [(CALL, "len('')"), ("    pass", "    mail(load[0].email, now())")]
    run = edited([(CALL, CALL + rest)], moved, status="waiting").signal("review", "go")
    assert (cause_of(run).change, world) == ("node", MAILED)


def test_a_first_generation_of_unchanged_code_reads_no_history_even_when_it_retries(world, monkeypatch):
    monkeypatch.delattr(MemoryHistory, "levels")
    flaky = (CALL, f"{CALL}; 1 / (ctx.attempt - 1); mail('again', now(), key=customer.email)")
    run = simulate(flow_of("app", [flaky, ("customer: Customer)", "customer: Customer, ctx: Context)")], True), WITH_CY)
    assert (run.status, len(world)) == ("succeeded", 6)


UNDOABLE = (
    '@effect(keep="It is a record")',
    """mail = effect(mail.function.call)

@mail.undo
def recall(to: str) -> None:
    WORLD.remove(f"mail {to}")

@effect(keep="It is a record")""",
)
ENDS_LATER = ('flow.fanout("send"', '@child.task()\ndef close(serve: None) -> None: ...\n\nflow.fanout("send"')
AS_GRANDCHILDREN = (
    'flow.fanout("send", over=load, run=child)',
    """middle = Workflow(f"{NAME}_middle")

@middle.task()
def wrap(input: Customer) -> list[Customer]:
    return [input]

middle.fanout("inner", over=wrap, run=child)

@middle.task(after="inner")
def close() -> None: ...

flow.fanout("send", over=load, run=middle)""",
)


@pytest.mark.parametrize("shape", [ENDS_LATER, AS_GRANDCHILDREN], ids=["children", "grandchildren"])
def test_a_child_that_comes_back_makes_the_effects_that_were_undone_while_it_was_gone(world, shape):
    run = simulate(flow_of("app", [UNDOABLE, AS_CHILDREN, shape]), {"names": ANN_AND_BO})
    assert (run.rerun(set={"names": ["ann"]}, effects="redo").status, world) == ("succeeded", ["mail ann"])
    assert (run.rerun(set={"names": ANN_AND_BO}, start="send.close").status, world) == ("succeeded", MAILED)


def test_children_that_a_rollback_brings_back_ask_for_the_effects_that_others_took_over(world):
    start = [UNDOABLE, AS_CHILDREN, ENDS_LATER]
    run = edited(start, [('"send"', '"deliver"')]).rerun(identity="same").deploy(flow_of("app", start))
    assert (cause_of(run.rerun(start="send.close", effects="redo")).change, world) == ("node", MAILED)
    assert (run.resume(identity="same").status, world) == ("succeeded", MAILED)


def test_a_child_that_was_never_gone_keeps_its_nodes_with_effects(world):
    run = simulate(flow_of("app", [AS_CHILDREN, ENDS_LATER, KEYED]), {"names": ANN_AND_BO})
    run.rerun(start="send", items=["ann"]).rerun(start="send.close").rerun(start="send.close")
    assert {row.item_key: row.seen_in for row in run._driver.ledger.rows if row.run_id.endswith("bo")} == {"": 1}
