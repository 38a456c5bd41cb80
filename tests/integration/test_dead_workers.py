"""What does not put off the recovery of a dead worker's steps."""

import threading
import time

from harness import until

from fanfold import Workflow
from fanfold_orchestrator.recovery import lost_steps, sweeper
from fanfold_orchestrator.recovery.outages import Outages


def test_a_sweep_that_waits_gives_no_worker_more_time(cluster, monkeypatch):
    monkeypatch.setattr(sweeper, "_IDLE_SECONDS", 0.02)
    monkeypatch.setattr(sweeper, "_SILENCE_SECONDS", 1)
    monkeypatch.setattr(sweeper, "periodic_jobs", lambda *_: [sweeper.PeriodicJob(3600, lambda _: ["a finding"])])
    stopping = threading.Event()
    watched = sweeper.Sweeper(cluster.settings, cluster.database, cluster.producer, stopping)
    watched.start()
    cluster.callback(watched.join)
    cluster.callback(stopping.set)
    watched.found.get(timeout=30)
    began = watched._swept_at
    until(lambda: time.time() > began + 1.2)  # as when the loop cannot publish
    watched.found.task_done()
    now = until(lambda: watched._swept_at > began and watched._swept_at)
    assert watched._outages.spans[-1][1] > now, "deadlines stand still"
    assert watched._outages.lease_cutoff(now + 2.5) == now + 2.5


def test_results_that_nobody_is_reading_hold_back_only_their_own_steps(cluster, monkeypatch):
    monkeypatch.setattr(lost_steps, "_UNCLAIMED_SECONDS", 0)
    monkeypatch.setattr(lost_steps, "_SLOW_CHECKPOINT_SECONDS", 0)
    flow, begun = Workflow("pair", input=list[int], owner="team", respond_within="1h"), []
    gates = [threading.Event(), threading.Event()]

    @flow.fanout(over="input")
    def wait(number: int) -> None:
        begun.append(number)
        gates[number].wait()

    orchestrator = cluster.orchestrator()
    cluster.worker(flow)
    cluster.callback(gates[1].set)
    cluster.client.trigger(flow, [0, 1])
    until(lambda: len(begun) == 2)
    orchestrator.stop()
    gates[0].set()
    until(lambda: cluster.records(cluster.names.results))
    cluster.sql("UPDATE ns.workers SET stopped = true")

    finder, found = lost_steps.LostStepFinder(cluster.admin, cluster.names, Outages(4)), set()
    with cluster.database.session() as session:
        until(lambda: found.update(finder.find(session, time.time(), False)) or (found and finder._checkpoint.answered))
    assert [(loss.step.item, loss.worker_died) for loss in found] == [(1, True)]
