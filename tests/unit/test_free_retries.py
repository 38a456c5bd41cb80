"""A step that is lost or handed back goes first. If that goes on it slows down, and at last waits for a person."""

import pytest

from fanfold import Consumer, Workflow
from fanfold.testing import simulate
from fanfold.testing.driver import SimulationDriver
from fanfold_consumers.errors import Returned
from fanfold_orchestrator.core.messages import StepLost
from fanfold_orchestrator.core.rules import windows
from fanfold_orchestrator.core.rules.free_retries import MOST_IN_A_ROW
from fanfold_orchestrator.engine import dispatcher
from fanfold_schemas.envelopes import WORK
from fanfold_schemas.ids import parse_step_id

GROWING = [2, 4, 8, 16, *[30] * (MOST_IN_A_ROW - 8)]


def pauses_until_blocked(run):
    driver, pauses = run._driver, []
    while (due := driver.next_timer()) is not None and len(pauses) < 100:
        pauses.append(round(due - driver.now))
        driver.move_clock(due)
    return pauses


@pytest.fixture
def handed_back():
    flow, is_mended = Workflow("shy", owner="team", respond_within="1h"), []

    @flow.task()
    def only(ctx) -> int:
        if not is_mended:
            raise Returned("Not here.")
        return ctx.attempt

    return flow, is_mended


def test_a_step_that_is_always_handed_back_blocks_its_run_until_it_is_resumed(handed_back):
    flow, is_mended = handed_back
    run = simulate(flow)
    assert pauses_until_blocked(run) == [1, 1, 1, *GROWING]
    assert run.status == "blocked"
    assert f"{MOST_IN_A_ROW} times in a row" in run.reason and "Not here." in run.reason
    is_mended.append(True)
    run.resume()
    assert run.output == {"only": MOST_IN_A_ROW + 1}


@pytest.mark.parametrize("worker_died", [False, True])
def test_a_step_that_is_always_lost_is_sent_again_at_once_only_three_times(handed_back, monkeypatch, worker_died):
    receive = SimulationDriver._receive

    def lose_results(driver, record):
        if not record.topic.endswith(".results"):
            return receive(driver, record)
        headers = dict(record.headers)
        return driver._inbox.append(StepLost(headers["run_id"], parse_step_id(headers["step_id"]), worker_died))

    monkeypatch.setattr(SimulationDriver, "_receive", lose_results)
    run = simulate(handed_back[0])
    pauses_until_blocked(run)
    assert (run.status, round(run.elapsed)) == ("blocked", sum(GROWING))
    assert ("worker died" if worker_died else "skipped, deleted or never sent") in run.reason


def test_lost_steps_do_not_wait_in_line_again(monkeypatch):
    flow, begun = Workflow("crowd", input=list[int], owner="team", respond_within="1h"), []
    shared, receive = Consumer("shared", owner="team", respond_within="1h"), SimulationDriver._receive

    def each(number: int, ctx) -> None:
        begun.append((ctx.node, ctx.attempt))

    def lose_first_results(driver, record):
        driver.now += 0.001
        if not record.topic.endswith(".results") or len(begun) > 3:
            return receive(driver, record)
        headers = dict(record.headers)
        return driver._inbox.append(StepLost(headers["run_id"], parse_step_id(headers["step_id"]), worker_died=True))

    for name in "abcde":
        flow.fanout(name=name, over="input", consumer=shared)(each)
    monkeypatch.setattr(dispatcher, "_TURNS_AT_A_TIME", 1)
    monkeypatch.setattr(windows, "_size", lambda *_: 1 if begun else 3)  # a smaller worker is left
    monkeypatch.setattr(SimulationDriver, "_receive", lose_first_results)
    assert simulate(flow, list(range(6))).status == "succeeded"
    assert begun[:8] == [*[("a", 1)] * 3, *[("a", 2)] * 3, ("b", 1), ("c", 1)]


@pytest.mark.parametrize(
    ("crashes", "isolated"),
    [([True, True], True), ([True, False], True), ([False, True], False), ([False] * 2, False), ([False] * 3, True)],
)
def test_an_item_is_isolated_after_two_crashes_or_three_machines_that_vanish(monkeypatch, crashes, isolated):
    flow, sent = Workflow("lone", owner="team", respond_within="1h"), []
    receive, run = SimulationDriver._receive, SimulationDriver._run

    @flow.task()
    def once() -> None:
        pass

    def note_work(driver, record):
        sent.append(WORK.decode(record.value)["isolated"])
        return run(driver, record)

    def lose_results(driver, record):
        if not record.topic.endswith(".results") or len(sent) > len(crashes):
            return receive(driver, record)
        headers = dict(record.headers)
        loss = StepLost(headers["run_id"], parse_step_id(headers["step_id"]), True, crashes[len(sent) - 1])
        return driver._inbox.append(loss)

    monkeypatch.setattr(SimulationDriver, "_run", note_work)
    monkeypatch.setattr(SimulationDriver, "_receive", lose_results)
    assert simulate(flow).status == "succeeded"
    assert sent == [False] * len(crashes) + [isolated]
