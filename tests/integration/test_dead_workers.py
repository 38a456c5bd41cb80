"""What does not put off the recovery of a dead worker's steps."""

import threading
import time

from harness import until

from fanfold import Consumer, Retry, Workflow, effect
from fanfold_consumers.worker import claims
from fanfold_foundation.fault_log import FaultLog
from fanfold_orchestrator.core.rules import windows
from fanfold_orchestrator.recovery import lost_steps, sweeper
from fanfold_orchestrator.recovery.lanes import JobContext, PeriodicJob
from fanfold_orchestrator.recovery.outages import Outages
from fanfold_orchestrator.recovery.progress import Progress
from fanfold_orchestrator.recovery.unclaimed_steps import UnclaimedSteps
from fanfold_orchestrator.store import sweeps


def test_a_sweep_that_waits_gives_no_worker_more_time(cluster, monkeypatch):
    monkeypatch.setattr(sweeper, "_IDLE_SECONDS", 0.02)
    monkeypatch.setattr(sweeper, "_SILENCE_SECONDS", 1)
    stopping, faults = threading.Event(), FaultLog(cluster.database)
    watched = sweeper.Sweeper(
        cluster.settings, JobContext(cluster.database, faults, stopping), {}, Progress(60, faults)
    )
    watched._others.append(PeriodicJob("finding something", 3600, lambda _: ["a finding"]))
    monkeypatch.setattr(watched.quarantine, "holds", lambda message: False)
    watched.start()
    cluster.callback(watched.join)
    cluster.callback(stopping.set)
    _, applied = watched.found.get(timeout=30)
    began = watched._outlook.now
    until(lambda: time.time() > began + 1.2)  # as when the loop cannot publish
    applied.set()
    now = until(lambda: watched._outlook.now > began and watched._outlook.now)
    assert watched._outages.spans[-1][1] > now, "deadlines stand still"
    assert watched._outages.lease_cutoff(now + 2.5) == now + 2.5


def test_results_that_nobody_is_reading_hold_back_only_their_own_steps(cluster, monkeypatch):
    monkeypatch.setattr(lost_steps, "_UNCLAIMED_SECONDS", 0)
    monkeypatch.setattr(lost_steps, "_SLOW_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(claims, "release", lambda *_: [])  # the worker stands for a dead one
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

    faults, found = FaultLog(cluster.database), set()
    unclaimed = UnclaimedSteps(cluster.admin, cluster.names, faults)
    finder = lost_steps.LostStepFinder(cluster.settings, cluster.admin, outages := Outages(4), unclaimed, faults)
    outages.begin(time.time(), 0)
    with cluster.database.session() as session:
        until(lambda: found.update(finder.find(session, time.time(), False)) or (found and finder._checkpoint.answered))
        assert [(loss.step.item, loss.worker_died, loss.crashed) for loss in found] == [(1, True, True)]

        # Nor does a slow checkpoint that was taken before the death, and has just been reached.
        finder._checkpoint, finder._look_ahead_at = lost_steps._Checkpoint(time.time() - 5, {}, set(), {}), 0
        assert set(finder.find(session, time.time(), False)) == found


def test_another_workers_steady_heartbeats_end_the_grace_after_an_outage(cluster):
    flow, gate = Workflow("held", input=int, owner="team", respond_within="1h"), threading.Event()

    @flow.task()
    def wait(input: int) -> None:
        gate.wait()

    orchestrator = cluster.orchestrator()
    cluster.worker(flow)
    cluster.callback(gate.set)
    cluster.client.trigger(flow, 0)
    until(lambda: cluster.sql("SELECT visit FROM ns.claims"))
    orchestrator.stop()
    cluster.sql("INSERT INTO ns.workers (id, host, pid, expires_at) VALUES ('silent', '', 0, ns.now() - 1)")
    cluster.sql("UPDATE ns.workers SET beaten_at = expires_at - 10, steady_since = expires_at - 10 WHERE pid = 0")
    cluster.sql("UPDATE ns.claims SET worker = 'silent'")

    def lost_after(change):
        with cluster.database.session() as session, session.transaction():
            session.execute(f"UPDATE ns.workers SET {change} WHERE pid <> 0")
            return [
                loss.worker_died and not loss.crashed for loss in sweeps.unattended_steps(session, 0, lease_cutoff=0)
            ]

    def steady_for():
        return cluster.sql("SELECT beaten_at - steady_since AS seconds FROM ns.workers WHERE pid <> 0")[0]["seconds"]

    assert lost_after("steady_since = beaten_at") == []
    assert lost_after("steady_since = beaten_at - 1000") == [True]
    cluster.sql("UPDATE ns.workers SET beaten_at = beaten_at - 500, expires_at = expires_at - 500 WHERE pid <> 0")
    until(lambda: 0 < steady_for() < 100)


def test_a_step_that_is_sent_again_overtakes_those_that_wait_for_a_slot(cluster, monkeypatch):
    monkeypatch.setattr(windows, "_size", lambda *_: 100)
    flow, begun = Workflow("line", input=list[int], owner="team", respond_within="1h"), []
    narrow = Consumer("narrow", slots=1, owner="team", respond_within="1h")

    @flow.fanout(over="input", consumer=narrow, retry=Retry(attempts=2, backoff=0))
    def each(number: int, ctx) -> None:
        begun.append(number)
        if len(begun) == 1:
            raise OSError("Once.")
        if len(begun) == 2:
            until(lambda: len(worker.service._scheduler.held) == 6)

    worker = cluster.worker(flow)
    until(lambda: worker.service._intakes[0].partitions)
    cluster.orchestrator()
    cluster.client.run(flow, list(range(6)), timeout=60)
    assert begun == [0, 1, 0, 2, 3, 4, 5]


def test_an_item_in_doubt_goes_on_by_itself_when_its_call_reports_late(cluster, monkeypatch):
    flow, mails, gate = Workflow("late", owner="team", respond_within="1h"), [], threading.Event()

    @effect(keep="It cannot be unsent")
    def mail() -> str:
        mails.append("sent")
        gate.wait()
        return "receipt"

    @flow.task(effects=[mail])
    def notify() -> str:
        return mail()

    cluster.orchestrator()
    silent = cluster.worker(flow)
    cluster.callback(gate.set)
    run = cluster.client.trigger(flow)
    until(lambda: mails)
    monkeypatch.setattr(silent.service._heartbeat, "beat", lambda: None)
    cluster.worker(flow)
    assert "is in doubt" in cluster.client.wait(run, until=("blocked",), timeout=60).reason
    gate.set()
    assert cluster.client.wait(run, until=("succeeded",), timeout=60).status == "succeeded"
    assert (cluster.client.output(run, "notify"), mails) == ("receipt", ["sent"])
