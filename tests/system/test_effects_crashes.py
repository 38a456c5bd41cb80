"""Effects across the death and the freezing of real worker processes."""

import os
import signal

import pytest
from apps.effects_harness import APP, job, open_shop
from harness import until


@pytest.fixture(scope="module")
def shared_shop(servers, tmp_path_factory):
    with open_shop(servers, tmp_path_factory.mktemp("effects"), worker_timeout=3) as shop:
        yield shop


@pytest.fixture
def shop(shared_shop):
    yield shared_shop
    shared_shop.reset()


@pytest.fixture
def start_worker(shop):
    started = []

    def start(consumer="shop"):
        began = shop.cluster.sql("SELECT ns.now() AS now")[0]["now"]
        started.append(shop.cluster.spawn("worker", APP, consumer))
        until(lambda: shop.cluster.sql("SELECT 1 FROM ns.workers WHERE started_at > %s", began))
        return started[-1]

    yield start
    for worker in started:
        shop.cluster.kill(worker)


def test_a_kill_in_the_middle_of_calls_and_of_undos(shop, start_worker):
    client, receiver = shop.client, shop.receiver
    gates = [receiver.gate(request) for request in ("book x", "charge x", "inserting x")]
    gates.append(receiver.gate("unbook y", after_write=False))
    worker = start_worker()
    making = client.trigger("shop", job(a="book x", b="charge x", c="insert x"))
    failing = client.trigger("shop", job(True, a="book y, ship y, charge y"))
    for gate in gates:
        gate.wait()
    shop.cluster.kill(worker)

    [doubt] = until(lambda: client.effects(making, needs_person=True))
    assert (doubt.name, doubt.state) == ("book", "in_doubt")
    start_worker()
    shop.reach(making, "blocked")
    shop.reach(failing, "failed")
    waiting = {each.letter_class: (each.open, each.owner) for each in client.dlq_status() if each.open}
    assert (waiting["in_doubt"], waiting["manual"]) == ((1, "shop"), (1, "shop"))
    client.resolve_effect(doubt.id, "made", 1)
    shop.reach(making, "succeeded")

    requests = [request for request, _ in receiver.calls]
    assert [requests.count(request) for request in ("book x", "charge x", "refund y", "unbook y")] == [1, 2, 1, 2]
    assert sorted(write for write in receiver.writes if write.endswith("x")) == ["book x", "charge x"]
    assert shop.rows() == ["x"]
    of_y = [write for write in receiver.writes if write.endswith("y")]
    assert of_y == ["book y", "ship y", "charge y", "refund y", "unbook y"]
    assert shop.states(failing) == {"book y": "undone", "ship y": "manual", "charge y": "undone"}


def test_effects_that_a_frozen_worker_completes_after_compensation_are_recorded_and_undone(shop, start_worker):
    gates = [shop.receiver.gate(request, after_write=False) for request in ("book x", "charge x", "inserting x")]
    frozen = start_worker("strict")
    run = shop.client.trigger("strict", job(a="book x, mail never", b="charge x", c="insert x"))
    for gate in gates:
        gate.wait()
    os.killpg(frozen.pid, signal.SIGSTOP)
    shop.client.cancel(run, undo=True)
    start_worker("strict")
    shop.reach(run, "cancelled")
    assert shop.states(run) == {"book x": "in_doubt", "charge x": "undone", "insert x": "not_made"}

    for gate in gates:
        gate.opened.set()
    os.killpg(frozen.pid, signal.SIGCONT)
    until(lambda: [request for request, _ in shop.receiver.calls].count("refund x") == 2)
    until(lambda: shop.states(run) == {"book x": "undone", "charge x": "undone", "insert x": "not_made"})
    assert shop.receiver.writes == ["charge x", "refund x", "book x", "unbook x"]
    assert shop.rows() == []
    assert shop.client.effects(run, needs_person=True) == []
    assert shop.cluster.sql("SELECT * FROM ns.late_effects") == []


def test_nobody_waits_for_a_call_whose_own_process_died_in_a_live_worker(shop, start_worker):
    start_worker("apart")
    run = shop.run("apart", job(a="crash x"), "blocked")
    assert "in doubt" in shop.client.get(run).reason
    assert shop.receiver.writes == ["crash x"]
