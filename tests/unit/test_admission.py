"""What enters a run from outside passes through its type's code once, or is refused before anything depends on it."""

import json
import time
import uuid
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from typing import Annotated, Any

import pandas
import pytest
from approval_flows import all_letters, new_flow
from door_flows import SERIALS, UNREADABLE, Order, Review, orders
from pydantic import AfterValidator, BaseModel, Field, create_model

from fanfold import END, Outputs, Refused, Reject, effect
from fanfold.testing import simulate
from fanfold.workflow.loader import app_of
from fanfold_schemas.commands import build, decode_plain

APPROVE = {"next": "approve"}
BACKWARDS = {"next": "approve", "end": "2026-01-01"}


def without_workers(run):
    """Returns what brings them back."""
    driver, registry = run._driver, run._driver._registry()
    paused = {name: policy._replace(paused=True) for name, policy in registry.consumers.items()}
    driver.store.deploy(driver.app.graphs, replace(registry, consumers=paused))
    return lambda: driver.deploy(driver._stubs)


def admissions(run):
    return [visit.node for visit in run._driver.store.visits.values() if visit.is_admission]


@pytest.mark.parametrize("given", [{"cents": 5}, Order(cents=5)], ids=["json", "instance"])
def test_an_inputs_code_runs_once_and_every_node_sees_the_same(given):
    seen = []
    run = simulate(orders(seen), given, signals={"review": APPROVE})
    assert run.output == {"pay": 500}
    assert seen[0] == seen[1]


def test_an_input_that_its_validator_refuses_starts_no_node():
    seen = []
    with pytest.raises(Refused, match="at cents: Value error, an order cannot be negative"):
        simulate(orders(seen), {"cents": -5})
    assert seen == []


@pytest.mark.parametrize(("fields", "words"), UNREADABLE)
@pytest.mark.parametrize("count", [{}, {"count": 2}])
def test_an_answer_that_cannot_be_read_spends_nothing(fields, words, count):
    run = simulate(orders([], **count), {"cents": 5})
    with pytest.raises(Refused, match=words):
        run.signal("review", APPROVE | fields, by="ann")
    assert (run.status, run.letters) == ("waiting", [])
    for person in ["ann", "bo"][: count.get("count", 1)]:
        run.signal("review", APPROVE, by=person)
    assert run.output == {"pay": 500}


@pytest.mark.parametrize(("fields", "words"), UNREADABLE)
def test_an_untyped_answer_must_suit_the_node_that_it_leads_to_and_no_other(fields, words):
    flow = new_flow(input=None)
    flow.wait("review", payload=dict, edges={"approve": "book", "reject": END})

    @flow.task()
    def book(review: Review) -> date:
        return review.start

    with pytest.raises(Refused, match=f"cannot be read by 'book'.*{words}"):
        simulate(flow).signal("review", APPROVE | fields)
    assert simulate(flow).signal("review", APPROVE).output == {"book": "2027-01-01"}
    assert simulate(flow).signal("review", {"next": "reject"} | fields).status == "succeeded"


def test_an_untyped_input_must_suit_its_reader_and_costs_nothing_if_a_schema_can_tell():
    flow = new_flow(input=None)

    @flow.task()
    def year(input: date) -> int:
        return input.year

    with pytest.raises(Refused, match="cannot be read by 'year'"):
        simulate(flow, "15/03/2027")
    run = simulate(flow, "2027-03-15")
    assert (run.output, admissions(run)) == ({"year": 2027}, [])


def test_an_answer_waits_for_a_worker_in_order_and_outlasts_the_timeout():
    run = simulate(orders([], timeout="1h", on_timeout="reject"), {"cents": 5})
    bring_back = without_workers(run)
    run.signal("review", BACKWARDS).signal("review", APPROVE).signal("review", {"next": "reject"}).advance("2h")
    assert run.status == "running"
    bring_back()
    assert run.output == {"pay": 500}
    assert all_letters(run) == [("refused", None), ("stale", "answered")]


def test_an_answer_that_is_still_unchecked_when_its_run_is_cancelled_is_not_lost():
    run = simulate(orders([]), {"cents": 5})
    without_workers(run)
    run.signal("review", APPROVE).signal("review", APPROVE).cancel()
    assert (run.status, [reason for reason, _ in all_letters(run)]) == ("cancelled", ["stale", "stale"])


def test_a_paused_run_still_judges_an_answer():
    run = simulate(orders([]), {"cents": 5})
    run._command("pause", run_id="test")
    with pytest.raises(Refused, match="it ends before it starts"):
        run.signal("review", BACKWARDS)
    assert run.signal("review", APPROVE).resume().output == {"pay": 500}


def test_a_callback_that_comes_before_the_input_has_passed_still_counts():
    flow = new_flow(input=Order)
    flow.wait("done")

    @flow.task()
    def finish(done: str) -> str:
        return done

    run = simulate(flow, {"cents": 1})
    bring_back, driver = without_workers(run), run._driver
    driver.command(build("trigger", workflow=flow.name, run_id="early", input='{"cents": 2}'), "early")
    driver.command(build("signal", run_id="early", node="done", payload='"ok"'), "early")
    bring_back()
    assert driver.store.runs["early"].status == "succeeded"


def test_a_rerun_keeps_what_the_type_made_and_judges_only_what_is_set():
    seen = []
    run = simulate(orders(seen), {"cents": 5}).signal("review", APPROVE)
    assert run.rerun().status == "succeeded"
    with pytest.raises(Refused, match="cannot be negative"):
        run.rerun(set={"cents": -1})
    assert (run.status, run._generation.number) == ("succeeded", 2)
    run.rerun(set={"note": "rush"}).rerun(set={"cents": 7})
    assert [(one.cents, one.note) for one in seen[-3:]] == [(500, ""), (500, "rush"), (700, "rush")]
    assert {one.serial for one in seen} == {seen[0].serial}


def test_a_rerun_with_no_worker_is_judged_later_and_can_be_corrected():
    seen = []
    run = simulate(orders(seen), {"cents": 5})
    bring_back = without_workers(run)
    run.rerun(set={"cents": -1})
    bring_back()
    assert (run.status, "cannot be negative" in run.reason) == ("failed", True)
    run.rerun(set={"cents": 7})
    assert [(one.cents, one.serial) for one in seen] == [(500, seen[0].serial), (700, seen[0].serial)]


def test_a_child_keeps_its_defaults_and_its_approval_when_its_parent_is_rerun():
    seen, parent = [], new_flow("parent", list[dict])
    parent.fanout("each", over="input", run=orders(seen))
    run = simulate(parent, [{"cents": 1}, {"cents": 2}])
    for child in run.children("each").values():
        child.signal("review", APPROVE)
    assert run.rerun().status == "succeeded"
    assert len({(one.cents, one.serial) for one in seen}) == 2


def test_the_items_of_an_input_pass_through_their_code_once():
    flow = new_flow(input=list[Order])

    @flow.fanout(over="input")
    def cents(order: Order, input: list[Order]) -> int:
        assert order in input
        return order.cents

    assert simulate(flow, [{"cents": 1}, {"cents": 2}]).output == {"cents": [100, 200]}


def test_a_large_input_and_a_large_answer_pass_too():
    seen = []
    run = simulate(orders(seen), {"cents": 5, "note": "n" * 400_000})
    assert run.signal("review", APPROVE | {"padding": "p" * 400_000}).output == {"pay": 500}
    assert seen[0] == seen[1]


def failing_twice():
    flow = new_flow(input=None)

    @flow.task()
    def listing() -> list[Order]:
        return [Order(cents=1, note="bad"), Order(cents=2, note="bad")]

    @flow.fanout(over=listing)
    def check(order: Order) -> Order:
        if order.note:
            raise Reject("no")
        return order

    @flow.task()
    def total(check: Outputs[Order]) -> int:
        return sum(order.cents for order in check)

    return simulate(flow)


@pytest.mark.parametrize("way", ["input", "output"])
def test_a_correction_passes_through_its_code_once_or_leaves_its_letter_open(way):
    run = failing_twice()
    first, second = run.letters
    whole = {"note": "", "serial": 0}
    for wrong, words in [({"cents": -5}, "cannot be negative"), ({"cents": "many"}, "cents")]:
        with pytest.raises(Refused, match=words):
            run.resolve(first, **{way: whole | wrong})
    assert run.letters == [first, second]
    run.resolve(first, **{way: whole | {"cents": 3}}).resolve(second, **{way: Order(cents=4)})
    assert run.output == {"total": 700}


@pytest.mark.parametrize(("fields", "words"), UNREADABLE)
def test_an_effects_result_that_cannot_be_read_leaves_it_in_doubt(fields, words):
    @effect(keep="It is a test")
    def ask() -> Review:
        raise OSError("The reply was lost.")

    flow = new_flow(input=None)

    @flow.task(effects=[ask])
    def step() -> date:
        return ask().start

    run = simulate(flow)
    with pytest.raises(Refused, match=words):
        run.resolve_effect(run.effects[0], "made", APPROVE | fields)
    assert run.effects[0].state == "in_doubt"
    assert run.resolve_effect(run.effects[0], "made", APPROVE).output == {"step": "2027-01-01"}


class Approve(BaseModel):
    reason: str


class Refuse(BaseModel):
    reason: str


class Case(BaseModel):
    verdict: Approve | Refuse
    note: str = ""


def test_a_member_of_a_union_stays_itself_in_an_input_a_signal_and_a_rerun():
    flow = new_flow(input=Case)
    flow.wait("appeal", payload=Approve | Refuse, show="input")

    @flow.task()
    def kinds(input: Case, appeal: Approve | Refuse) -> list[str]:
        return [type(input.verdict).__name__, type(appeal).__name__]

    run = simulate(flow, Case(verdict=Refuse(reason="fraud")), signals={"appeal": Refuse(reason="late")})
    assert run.output == run.rerun(set={"note": "again"}).output == {"kinds": ["Refuse", "Refuse"]}


@pytest.mark.parametrize("annotation", [list[str], None])
def test_a_pandas_series_is_an_input(annotation):
    flow = new_flow(input=annotation)

    @flow.fanout(over="input")
    def shout(text: str) -> str:
        return text.upper()

    assert simulate(flow, pandas.Series(["a", "b"], index=[7, 3])).output == {"shout": ["A", "B"]}


@dataclass
class Job:
    serial: int = field(default_factory=lambda: next(SERIALS))


def serial_of(_):
    return next(SERIALS)


@pytest.mark.parametrize(("annotation", "given"), [(Job, {}), (Annotated[int, AfterValidator(serial_of)], 0)])
@pytest.mark.parametrize("is_declared", [True, False])
def test_other_kinds_of_code_run_once_too(annotation, given, is_declared):
    flow, seen = new_flow(input=annotation if is_declared else None), []

    @flow.task()
    def first(input: annotation) -> None:
        seen.append(input)

    @flow.task(after=first)
    def second(input: annotation) -> None:
        seen.append(input)

    simulate(flow, given).rerun()
    assert seen == seen[:1] * 4


def dated(default, seen):
    """The app as one process would load it."""
    request = create_model("Request", stamp=(Any if isinstance(default, str) else type(default), default))
    flow = new_flow(input=request)
    flow.schedule("0 * * * *", input=request())

    @flow.task()
    def first(input: request) -> None:
        seen.append(input.stamp)

    flow.wait("pause", after=first)

    @flow.task(after="pause")
    def second(input: request) -> None:
        seen.append(input.stamp)

    return flow


@pytest.mark.parametrize("make", [datetime.now, uuid.uuid4, time.time, lambda: uuid.uuid4().hex])
def test_a_default_that_each_process_works_out_makes_no_version_and_is_fixed_for_the_run(make):
    seen = []
    one, other = dated(make(), seen), dated(make(), seen)
    assert app_of(one).graphs["payments"].version == app_of(other).graphs["payments"].version
    assert simulate(one, {}).deploy(other).signal("pause").status == "succeeded"
    assert seen[0] == seen[1]


@pytest.mark.parametrize(("before", "after"), [(5, 6), ("eu", "us"), (2_000_000_000, 3_000_000_000)])
def test_any_other_default_is_part_of_the_version(before, after):
    assert app_of(dated(before, [])).graphs["payments"].version != app_of(dated(after, [])).graphs["payments"].version


@pytest.mark.parametrize("given", [{"cents": 5}, Order(cents=5)], ids=["json", "instance"])
def test_each_run_of_a_schedule_has_a_default_of_its_own(given):
    seen = []
    (flow := orders(seen)).schedule("0 * * * *", input=given)
    run, trigger = simulate(flow, {"cents": 5}), json.loads(app_of(flow).schedules[0].trigger)
    for run_id in ("monday", "tuesday"):
        run._driver.command(build("trigger", run_id=run_id, **trigger), run_id)
        run._driver.command(build("signal", run_id=run_id, node="review", payload=json.dumps(APPROVE)), run_id)
    _, monday, same, tuesday, _ = seen
    assert (monday, monday.cents) == (same, 500)
    assert monday.serial != tuesday.serial


def test_a_factory_in_a_schedules_input_makes_no_version():
    def load():
        class Request(BaseModel):
            as_of: datetime = Field(default_factory=datetime.now)

        flow = new_flow(input=list[Request])
        flow.schedule("0 * * * *", input=[Request()])
        flow.wait("pause")
        return app_of(flow).graphs["payments"].version

    assert load() == load()


def test_json_on_kafka_that_looks_like_a_mark_is_only_json():
    flow = new_flow(input=None)

    @flow.task()
    def echo(input: dict) -> list[str]:
        return list(input)

    run = simulate(flow, {})
    record = b'{"workflow": "payments", "input": {"$fanfold": {}, "value": {"a": 1}}}'
    run._driver.command(decode_plain(record, "trigger", "origin", "plain").body, "plain")
    assert run._read(run._driver.store.runs["plain"].current.output) == {"echo": ["$fanfold", "value"]}
