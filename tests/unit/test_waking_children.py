"""Children that wake together keep to their fan-out's limits, whatever woke them."""

import itertools
import random
from collections import Counter

import pytest

from fanfold import Retry, Workflow
from fanfold.testing import simulate
from fanfold.testing.driver import SimulationDriver
from fanfold_orchestrator.core.messages import interpret
from fanfold_orchestrator.engine import transaction
from fanfold_schemas.commands import Command, build
from fanfold_schemas.ids import Ids
from fanfold_topics.names import Names

NAMES = Names("simulation")
OWNED = {"owner": "team", "respond_within": "1h"}
COMMANDS = itertools.count()
COUNT = 7


@pytest.fixture
def peaks(monkeypatch):
    """The most runs that had calls in flight after any transaction: in all, and by parent."""
    found, process = Counter(), transaction.process

    def watched(store, unit, messages):
        process(store, unit, messages)
        visits = (visit for visit in store.visits.values() if visit.counts.running and visit.state == "open")
        busy = {visit.owner.run for visit in visits if visit.kind != "children"}
        found.__ior__(Counter(run.parent for run in busy) + Counter(all=len(busy)))

    monkeypatch.setattr(transaction, "process", watched)
    return found


def together(run, *commands):
    """Each is a kind and its fields."""
    for kind, fields in commands:
        origin = f"{NAMES.for_command(kind)}:9:{next(COMMANDS)}"
        record = Command(origin, build(kind, **fields), "ann").encode()
        run._driver._inbox.append(interpret(NAMES, NAMES.for_command(kind), Ids("", "", ""), origin, record))
    run.advance(0)


def child(wait=None, broken=(), **options):
    flow = Workflow("child", input=dict[str, int], **OWNED)
    if wait is not None:
        flow.wait("gate", **wait)

    @flow.task(after=[] if wait is None else "gate")
    def one(input: dict[str, int]) -> list[dict[str, int]]:
        return [input]

    @flow.fanout(over=one, retry=Retry(attempts=1), **options)
    def call(item: dict[str, int]) -> int:
        if broken:
            raise RuntimeError("Not yet.")
        return item["n"]

    return flow


def parent(of, count=COUNT, name="parent", **options):
    flow = Workflow(name, **OWNED)

    @flow.task()
    def numbers() -> list[dict[str, int]]:
        return [{"n": n, "tenant": 0} for n in range(count)]

    flow.fanout("children", over=numbers, run=of, key="n", **options)
    return flow


def leaves(run):
    return [one for one in run._driver.store.runs.values() if one.workflow == "child"]


def approvals(run):
    return [("signal", {"run_id": one.id, "node": "gate", "payload": "1"}) for one in leaves(run)]


def assert_finished(run):
    store = run._driver.store
    assert {one.status for one in store.runs.values()} == {"succeeded"}
    assert not any(visit.counts.calls or visit.counts.woken for visit in store.visits.values())


@pytest.mark.parametrize("limit", [{"concurrency": 2}, {"per_key": ("tenant", 2)}])
def test_timers(peaks, limit):
    run = simulate(parent(child({"timeout": "1h"}), **limit))
    assert [one.status for one in leaves(run)] == ["waiting"] * COUNT
    assert_finished(run.advance("2h"))
    assert peaks["all"] == 2


def test_signals(peaks):
    run = simulate(parent(child({"payload": int}), concurrency=2))
    together(run, *approvals(run))
    assert_finished(run)
    assert peaks["all"] == 2


@pytest.mark.parametrize(("tolerate", "status"), [(0, "blocked"), ("100%", "succeeded")])
def test_a_redrive_even_after_the_parent_has_gone_on(peaks, tolerate, status):
    broken = [True]
    run = simulate(parent(child(broken=broken), concurrency=2, tolerate=tolerate))
    assert (run.status, len(run.letters)) == (status, COUNT)
    broken.clear()
    assert_finished(run.redrive())
    assert peaks["all"] == 2


def test_a_resume_of_all_or_of_one(peaks):
    run = simulate(parent(child({"timeout": "1h"}), concurrency=2))
    together(run, ("pause", {"run_id": "test"}))
    run.advance("2h")
    assert peaks["test"] == 0
    together(run, ("resume", {"run_id": leaves(run)[0].id}))
    assert [one.status for one in leaves(run)] == ["succeeded"] + ["paused"] * (COUNT - 1)
    assert_finished(run.resume())
    assert peaks["all"] == 2


def test_reruns_of_the_children(peaks):
    run = simulate(parent(child(), concurrency=2))
    together(run, *(("rerun", {"run_id": one.id, "scope": {}}) for one in leaves(run)))
    assert [one.generation for one in leaves(run)] == [2] * COUNT
    assert_finished(run)
    assert peaks["all"] == 2


def test_each_level_of_a_tree_keeps_its_own_limit(peaks):
    run = simulate(parent(parent(child({"timeout": "1h"}), 4, "middle", concurrency=3), 4, concurrency=2))
    assert_finished(run.advance("2h"))
    assert peaks.pop("all") == 6
    assert max(peaks.values()) == 3


def test_a_child_in_line_holds_no_key_that_a_child_with_a_place_needs(peaks):
    broken = [True]
    run = simulate(parent(child(broken=broken, per_key=("tenant", 1)), concurrency=1))
    broken.clear()
    first, *others = run.letters
    triage = [("triage", {"letters": [letter.id], "action": "redrive"}) for letter in (*reversed(others), first)]
    together(run, *triage)
    assert_finished(run)
    assert peaks["all"] == 1


def test_a_child_in_line_says_why_and_can_be_cancelled(monkeypatch):
    run, stalled = simulate(parent(child({"payload": int}), concurrency=2)), []
    receive = SimulationDriver._receive
    monkeypatch.setattr(
        SimulationDriver,
        "_receive",
        lambda driver, record: stalled.append(record) if record.topic == NAMES.results else receive(driver, record),
    )
    together(run, *approvals(run))
    in_line = [one for one in leaves(run) if one.current.standing_cause]
    assert (len(stalled), len(in_line)) == (2, COUNT - 2)
    assert {(one.status, one.current.standing_cause.code) for one in in_line} == {("running", "awaits_place")}
    together(run, ("tune", {"run_id": "test", "concurrency": {"children": 3}}))
    assert len(stalled) == 3
    run.cancel()
    assert {one.status for one in run._driver.store.runs.values()} == {"cancelled"}
    assert len(stalled) == 3


@pytest.mark.parametrize("seed", range(12))
def test_messages_that_come_late_twice_and_out_of_order(peaks, monkeypatch, seed):
    chance, late, receive = random.Random(seed), [], SimulationDriver._receive
    keys = {"per_key": ("tenant", 3)} if seed % 2 else {}
    run = simulate(
        parent(parent(child({"payload": int}, **keys), 3, "middle", concurrency=2, **keys), 3, concurrency=1)
    )
    driver, signals = run._driver, approvals(run)
    monkeypatch.setattr(SimulationDriver, "_receive", lambda _, record: late.append(record))
    chance.shuffle(signals)
    paused = set()
    while signals or late or paused:
        if signals and chance.random() < 0.2:
            together(run, signals.pop())
        elif signals and chance.random() < 0.1:
            paused.add(leaf := chance.choice(leaves(run)).id)
            together(run, ("pause", {"run_id": leaf}))
        elif paused and chance.random() < 0.1:
            paused.remove(leaf := min(paused))
            together(run, ("resume", {"run_id": leaf}))
        elif late:
            position = chance.randrange(len(late))
            receive(driver, late[position] if chance.random() < 0.2 else late.pop(position))
            run.advance(0)
    assert_finished(run)
    assert 0 < peaks["all"] <= 2
