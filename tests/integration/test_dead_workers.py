"""Time in which the sweeper waits for something other than Postgres does not put off a dead worker's recovery."""

import threading
import time

from harness import until

from fanfold_orchestrator.recovery import sweeper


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
