"""What a rerun reuses after the code has changed, or a child has been rerun, and how a run moves to a new version."""

import json

import pytest
from pydantic import create_model
from version_flows import quotes, version_of

from fanfold import END, Outputs, Refused, Workflow, effect
from fanfold.testing import simulate
from fanfold.testing.stubs import Stubs
from fanfold.workflow.loader import app_of
from fanfold_schemas import values
from fanfold_schemas.commands import build


def deploy(run, flow):
    run._driver.deploy(Stubs(app_of(flow), {}))


def send(run, kind, run_id=None, **fields):
    run._driver.command(build(kind, run_id=run_id or run.run_id, **fields), run_id or run.run_id)


def current(run, run_id=None):
    return run._driver.store.runs[run_id or run.run_id].current


def output(run, run_id=None):
    return json.loads(values.resolve(run._driver.values, current(run, run_id).output))


def move(run, run_id=None, **scope):
    send(run, "rerun", run_id, version=current(run, run_id).spec.version, scope={"moving": True, **scope})


def refusal(action):
    with pytest.raises(Refused) as raised:
        action()
    return raised.value.cause


def report(calls, summary=None, **options):
    flow = Workflow("report", input=str)

    @flow.task()
    def raw(input: str) -> str:
        calls.append("raw")
        return input

    @flow.task()
    def clean(raw: str) -> str:
        calls.append("clean")
        return "***"

    flow.task(name="summary", **options)(summary or (lambda raw: calls.append("summary") or raw))
    flow.task(name="publish")(lambda summary: summary)
    return flow


def test_a_rewired_node_runs_again_although_the_rerun_starts_after_it():
    calls = []
    run = simulate(report(calls), "secret")
    calls.clear()
    deploy(run, report(calls, lambda clean: clean))
    cause = refusal(lambda: run.rerun(start="publish", reuse=["summary"]))
    assert str(cause) == "'summary' cannot be reused: its parameter clean is new."
    assert (output(run.rerun(start="publish")), calls) == ({"publish": "***"}, [])


@pytest.mark.parametrize(("edit", "again"), [({"after": "clean"}, ["summary"]), ({"deadline": "1h"}, [])])
def test_wiring_counts_and_tuning_does_not(edit, again):
    calls = []
    run = simulate(report(calls), "secret")
    calls.clear()
    deploy(run, report(calls, **edit))
    assert (run.rerun(start="publish").status, calls) == ("succeeded", again)


def accepted(flow, numbers):
    return simulate(flow, numbers, signals={"accept": "yes"})


def test_a_rerun_of_one_item_keeps_no_others_whose_contract_has_changed():
    calls = []
    run = accepted(quotes("total"), [1, 2, 3])
    deploy(run, quotes("amount", calls))
    assert output(run.rerun(start="price", items=["1"])) == {"bill": 60}
    assert calls.count(("amount", "price", "test")) == 3


def test_a_move_runs_only_what_changed_or_had_not_finished_and_asks_nobody_again():
    calls = []
    run = simulate(quotes("total"), [1, 3])
    deploy(run, quotes("amount", calls))
    assert (run.signal("accept", "yes").status, calls) == ("running", [])
    move(run)
    assert output(run) == {"bill": 40}
    assert [node for _, node, _ in calls] == ["price", "price", "bill"]
    assert "which is the current one" in str(refusal(lambda: move(run)))
    assert "not 123" in str(refusal(lambda: send(run, "rerun", version="123")))


def test_a_move_keeps_the_items_that_an_unchanged_node_had_finished():
    def edition(calls, *broken, **options):
        flow = Workflow("halves", input=list[int], **options)
        flow.fanout(over="input", name="half")(lambda n: calls.append(n) or 1 / (n not in broken) * n / 2)
        return flow

    calls = []
    run = simulate(edition([], 4), [2, 4, 6])
    deploy(run, edition(calls, retain="1d"))
    move(run)
    assert (output(run), calls, run.letters) == ({"half": [1, 2, 3]}, [4], [])


def test_a_move_neither_repeats_nor_leaves_over_the_effects_of_items_that_it_keeps():
    sent = []

    @effect(manual="Write again.")
    def mail(number: int) -> None:
        sent.append(number)

    def edition(*broken, **options):
        flow = Workflow("mailing", input=list[int], **options)
        flow.fanout(over="input", name="send", effects=[mail])(lambda n: 1 / (n not in broken) and mail(n))
        return flow

    run = simulate(edition(2), [1, 2, 3])
    deploy(run, edition(retain="1d"))
    move(run)
    assert (run.status, sent, {each.state for each in run.effects}) == ("succeeded", [1, 3, 2], {"made"})


def test_stranded_items_give_their_concurrency_key_to_runs_that_can_be_served():
    old, new = (quotes(field, per_key=("shop", 1)) for field in ("total", "amount"))
    run = simulate(old, [1])
    driver = run._driver
    deploy(run, new)
    for run_id, flow in (("old", old), ("new", new)):
        send(run, "trigger", run_id, workflow="quotes", input="[1, 2, 3]", graph=app_of(flow).graphs["quotes"].hash)
        send(run, "signal", run_id, node="accept", payload='"yes"')
    assert (current(run, "old").status, output(run, "new")) == ("running", {"bill": 60})
    assert current(run, "old").spec.version == version_of(old)
    deploy(run, old)
    assert (output(run, "old"), driver.store.all_letters) == ({"bill": 60}, {})


def limited(**fields):
    Job = create_model("Job", name=(str, ""), **fields)
    flow = Workflow("limited", input=Job)
    flow.task(name="echo")(lambda input: input)
    return flow


def test_an_input_is_not_silently_read_without_a_field_that_was_renamed():
    run = simulate(limited(limit=(int, 100)), {"limit": 5})
    deploy(run, limited(most=(int, 100)))
    cause = refusal(run.rerun)
    assert (cause.code, cause.removed, cause.added) == ("input_field_dropped", "limit", "most")
    assert refusal(lambda: send(run, "rerun", input='{"limit": 5, "name": "other"}')) == cause
    send(run, "rerun", input='{"limit": 5, "most": 5}')
    assert output(run)["echo"]["most"] == 5


@pytest.mark.parametrize(("fields", "reuse"), [({"most": (int, 100)}, ["input"]), ({}, [])])
def test_a_field_may_be_dropped_with_a_persons_word_or_with_nothing_in_its_place(fields, reuse):
    run = simulate(limited(limit=(int, 100)), {"limit": 5})
    deploy(run, limited(**fields))
    assert (run.rerun(reuse=reuse).status, current(run).number) == ("succeeded", 2)
    deploy(run, limited(size=int))
    assert refusal(run.rerun).code == "input_no_longer_fits"


def family(calls, field="total", depth=1, waits=False):
    """Each level starts a child for each part of its input, and adds up what they give."""
    Sum = create_model("Sum", **{field: (int, 0)})
    flow = Workflow("level0", input=dict)

    @flow.task()
    def number(input: dict) -> int:
        calls.append(input["id"])
        return input["n"]

    @flow.task(name="sum")
    def own(number: int) -> Sum:
        return Sum(**{field: number})

    if waits:
        flow.wait("check", payload=str, after=number, edges={"yes": "sum", "no": END})
    for level in range(1, depth + 1):
        child, flow = flow, Workflow(f"level{level}", input=dict)

        @flow.task()
        def parts(input: dict) -> list[dict]:
            return input["parts"]

        flow.fanout("each", over=parts, key="id", run=child)

        @flow.task(name="sum")
        def add(each: Outputs[dict]) -> Sum:
            return Sum(**{field: sum(one["sum"].get(field, 0) for one in each)})

    return flow


PAIR = {"id": "p", "parts": [{"id": "a", "n": 1}, {"id": "b", "n": 2}]}


@pytest.mark.parametrize(
    ("depth", "job", "child", "scope", "ran"),
    [
        (1, PAIR, "test/each/b", {"start": "sum"}, []),
        (1, PAIR, "test/each/b", {"start": "each", "items": ["a"]}, ["a"]),
        (2, {"parts": [PAIR]}, "test/each/p/each/b", {"start": "sum"}, []),
    ],
)
def test_a_parent_takes_up_a_childs_own_rerun_at_any_depth(depth, job, child, scope, ran):
    calls = []
    run = simulate(family(calls, depth=depth), job)
    for number in (200, 300):
        send(run, "rerun", child, input=json.dumps({"id": "b", "n": number}))
        calls.clear()
        assert (output(run.rerun(**scope)), calls) == ({"sum": {"total": number + 1}}, ran)
    assert output(run.rerun()) == {"sum": {"total": 3}}


def test_a_child_cannot_move_alone_to_an_output_that_its_parent_would_misread_but_moves_with_it():
    calls = []
    run = simulate(family([], waits=True), PAIR)
    deploy(run, family(calls, "amount", waits=True))
    assert refusal(lambda: move(run, "test/each/a")).code == "child_output_changed"
    assert refusal(lambda: run.rerun(start="each", items=["a"])).code == "child_output_changed"
    move(run)
    for child in ("test/each/a", "test/each/b"):
        send(run, "signal", child, node="check", payload='"yes"', generation=2)
    assert (output(run), calls) == ({"sum": {"amount": 3}}, [])
