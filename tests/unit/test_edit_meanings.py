"""Edits that leave a stored value fitting its type, and would give it another meaning."""

import enum
from typing import NamedTuple

import pytest
from pydantic import create_model
from test_rerun_versions import current, deploy, move, output, refusal, send

from fanfold import END, Outputs, Reject, Workflow
from fanfold.testing import simulate
from fanfold.workflow.loader import app_of
from fanfold_orchestrator.core.rules.rerun_plans import plan_generation
from fanfold_schemas.commands import RerunScope, build
from fanfold_schemas.contracts import unservable_nodes
from fanfold_schemas.routing import Offer, WorkerShare, takers


def graph_of(flow):
    return app_of(flow).graphs[flow.name]


def typed(function, **annotations):
    function.__annotations__ = annotations
    return function


def line(field):
    return create_model("Line", price=int, **{field: (int, 0)})


def net(given, field):
    return given.price - getattr(given, field)


def billing(field, way):
    """A dict is read as a model, and an edit renames one field in both."""
    flow, raw = Workflow("billing"), {"price": 100, field: 7}
    is_wide = way in ("items", "children")
    flow.task(name="load")(typed(lambda: [raw] if is_wide else raw, **{"return": list if is_wide else dict}))
    if way == "children":
        child = Workflow("child", input=line(field))
        child.task(name="net")(typed(lambda input: net(input, field), input=line(field)))
        flow.fanout("each", over="load", run=child)
        bill = typed(lambda each: sum(one["net"] for one in each), each=Outputs[dict])
    elif way == "items":
        flow.fanout(name="each", over="load")(typed(lambda item: net(item, field), item=line(field)))
        bill = typed(lambda each: sum(each), each=Outputs[int])
    elif way == "passed on":
        flow.task(name="clean")(lambda load: load)
        bill = typed(lambda clean: net(clean, field), clean=line(field))
    else:
        bill = typed(lambda load: net(load, field), load=line(field))
    flow.task(name=f"bill_{field}" if way == "renamed reader" else "bill")(bill)
    return flow


@pytest.mark.parametrize("way", ["direct", "renamed reader", "passed on", "items", "children"])
def test_an_untyped_value_is_not_read_under_a_field_that_was_renamed(way):
    old, new = billing("discount", way), billing("rebate", way)
    assert "discount is removed" in unservable_nodes(graph_of(old), graph_of(new))["load"]
    run = simulate(old)
    deploy(run, new)
    move(run)
    assert list(output(run).values()) == [93]


def test_an_untyped_value_stands_when_its_reader_only_gains_a_field():
    def flow(**fields):
        made = Workflow("billing")
        made.task(name="load")(lambda: {"price": 100})
        made.task(name="bill")(typed(lambda load: load.price, load=create_model("Line", price=int, **fields)))
        return graph_of(made)

    assert unservable_nodes(flow(), flow(note=(str, ""))) == {}


def paying(field):
    flow = Workflow("paying")
    flow.wait("terms", payload=dict)
    flow.task(name="bill")(typed(lambda terms: net(terms, field), terms=line(field)))
    return flow


def test_an_untyped_answer_is_asked_for_again_when_its_reader_renames_a_field():
    run = simulate(paying("discount"))
    send(run, "signal", node="terms", payload='{"price": 100, "discount": 7}')
    assert output(run) == {"bill": 93}
    deploy(run, paying("rebate"))
    move(run)
    assert current(run).status == "waiting"


def echo(declared, read=None):
    flow = Workflow("echo", input=declared)
    flow.task(name="shown")(typed(lambda input: repr(input), input=read or declared))
    return flow


def test_an_untyped_input_is_not_read_without_a_field_that_was_renamed():
    run = simulate(echo(dict, line("discount")), {"price": 100, "discount": 7})
    deploy(run, echo(dict, line("rebate")))
    cause = refusal(lambda: move(run))
    assert (cause.removed, cause.added) == ("discount", "rebate")


def test_an_inputs_field_is_not_lost_by_moving_into_another_model():
    def job(own, nested):
        options = create_model("Options", **dict.fromkeys(nested, (int, 0)))
        return create_model("Job", options=(options, options()), **dict.fromkeys(own, (int, 0)))

    run = simulate(echo(job(["discount"], ["size"])), {"discount": 7})
    deploy(run, echo(job([], ["size", "discount"])))
    cause = refusal(lambda: move(run))
    assert (cause.removed, cause.added) == ("discount", "options.discount")
    send(run, "rerun", input='{"discount": 7, "options": {"discount": 7}}')
    assert output(run) == {"shown": "Job(options=Options(size=0, discount=7))"}


def test_an_inputs_field_is_not_lost_by_a_rename_in_two_deploys():
    def job(*names):
        return echo(create_model("Job", **dict.fromkeys(names, (int, 0))))

    run = simulate(job("discount"), {"discount": 7})
    deploy(run, job("discount", "rebate"))
    move(run)
    deploy(run, job("rebate"))
    cause = refusal(lambda: move(run))
    assert (cause.removed, cause.added) == ("discount", "rebate")


def box(*names):
    return NamedTuple("Box", [(name, int) for name in names])


RENUMBERED = {
    "a named tuple": (box("width", "height"), box("height", "width"), [3, 40]),
    "an enum": (enum.Enum("Level", "LOW HIGH"), enum.Enum("Level", "HIGH LOW"), 1),
    "a first member": (enum.IntEnum("Tier", "BASIC GOLD"), enum.IntEnum("Tier", "FREE BASIC GOLD"), 2),
    "flags": (enum.Flag("Access", "READ WRITE"), enum.Flag("Access", "WRITE READ"), 1),
}


@pytest.mark.parametrize(("before", "after", "value"), RENUMBERED.values(), ids=RENUMBERED)
def test_numbers_and_places_keep_their_meaning(before, after, value):
    old, new = (echo(create_model("Job", field=each)) for each in (before, after))
    assert "shown" in unservable_nodes(graph_of(old), graph_of(new))
    run = simulate(old, {"field": value})
    deploy(run, new)
    assert refusal(lambda: move(run)).code == "input_means_otherwise"
    move(run, reuse=["input"])
    assert (current(run).number, current(run).status) == (2, "succeeded")


def test_an_input_moves_past_a_last_member_that_is_new():
    old, new = (echo(enum.IntEnum("Tier", names)) for names in ("BASIC GOLD", "BASIC GOLD PLATINUM"))
    run = simulate(old, 2)
    deploy(run, new)
    move(run)
    assert output(run) == {"shown": "<Tier.GOLD: 2>"}


def wiring(show, **fields):
    Payment = create_model("Payment", to=str, **fields)
    flow = Workflow("wiring", input=Payment)
    flow.wait("review", show=show, edges={"ok": "pay", "no": END})
    flow.task(name="pay")(typed(lambda input: input.amount, input=Payment))
    return flow


@pytest.mark.parametrize("show", ["input", None])
def test_an_approval_does_not_stand_for_another_default(show):
    run = simulate(wiring(show, amount=(int, 100)), {"to": "acme"})
    send(run, "signal", node="review", payload='"ok"')
    deploy(run, wiring(show, amount=(int, 100), note=(str, "")))
    move(run)
    assert output(run) == {"pay": 100}
    deploy(run, wiring(show, amount=(int, 9000), note=(str, "")))
    move(run)
    assert current(run).status == "waiting"
    with pytest.raises(Exception, match="generation"):
        send(run, "signal", node="review", payload='"ok"', generation=1)


def quoting(**fields):
    Quote = create_model("Quote", price=int, **fields)
    flow = Workflow("quoting")

    @flow.task()
    def quote() -> Quote:
        raise Reject("unreadable")

    flow.task(name="total")(typed(lambda quote: quote.price, quote=Quote))
    return flow


def test_a_dry_run_says_that_a_correction_is_not_kept():
    run = simulate(quoting())
    [letter] = run._driver.store.all_letters
    run._driver.command(build("triage", letters=[letter], action="output", value='{"price": 500}'), run.run_id)
    assert output(run) == {"total": 500}
    plan = plan_generation(current(run), graph_of(quoting(note=(str, ""))), RerunScope(moving=True), False, False, ())
    assert ["by hand" in plan.reasons[name] for name in ("quote", "total")] == [True, False]


def test_no_field_is_added_to_an_older_run_while_a_worker_would_drop_it():
    old, new = (app_of(quoting(**fields)).graphs for fields in ({}, {"tax": (int, 0)}))
    ours, theirs = WorkerShare(1, [0], Offer(old)), WorkerShare(1, [1], Offer(new))
    seatless = WorkerShare(1, [], Offer(old))
    assert takers([ours, theirs], old["quoting"], "quote", "") == [ours]
    assert takers([ours, theirs], old["quoting"], "total", "") == [ours, theirs]
    assert takers([theirs], old["quoting"], "quote", "") == [theirs]
    assert theirs in takers([seatless, theirs], old["quoting"], "quote", "")
