"""Which silences an outage excuses, and how the chaos test times a recovery."""

import math

import pytest
from chaos import recoveries
from chaos.faults import Fault
from chaos.fleet import Life
from chaos.outside import Begin

from fanfold_orchestrator.recovery.outages import Outages


@pytest.fixture
def outages():
    outages = Outages(worker_timeout=10)
    outages.begin(now=50, postgres_started_at=0)
    return outages


def test_an_outage_excuses_only_the_leases_that_were_alive_when_it_began(outages):
    assert (outages.lease_cutoff(50.5), outages.lease_cutoff(60)) == (0, 60)
    outages.note(100, 130, of_heartbeats=True)
    assert (outages.lease_cutoff(139), outages.lease_cutoff(141)) == (100, 141)


def test_outages_that_leave_no_time_to_reconnect_count_as_one(outages):
    outages.note(100, 130, of_heartbeats=True)
    outages.note(135, 150, of_heartbeats=True)
    assert outages.lease_cutoff(155) == 100
    outages.note(170, 171, of_heartbeats=True)
    assert outages.lease_cutoff(172) == 170


def test_an_outage_of_kafka_excuses_no_heartbeat(outages):
    outages.note(100, 130, of_heartbeats=False)
    assert outages.lease_cutoff(131) == 131


@pytest.mark.parametrize(
    ("others", "again_at", "reachable"),
    [
        ([], 130, 30),
        ([("kill_broker", "broker-1", 95, 118)], 130, 12),
        ([("kill_broker", "broker-1", 102, 120), ("kill_postgres", "postgres", 105, 110)], 130, 10),
        ([("restart_postgres", "postgres", 125, 129)], 130, 25),
        ([("cut_postgres", "postgres", 115, 115), ("freeze_orchestrator", "orchestrator-1.1", 101, 120)], 130, 30),
        ([("kill_postgres", "postgres", 10, 20), ("kill_postgres", "postgres", 131, 140)], 130, 30),
        ([("kill_postgres", "postgres", 101, 105)], None, math.inf),
    ],
)
def test_only_a_server_that_is_down_restarts_the_clock(others, again_at, reachable):
    faults = [Fault("kill_worker", "worker-1.1", 100, 101), *map(Fault._make, others)]
    begins = [Begin(99, "1.0.1", "worker-1.1"), Begin(99, "1.1.1", "worker-1.1"), Begin(99, "1.2.1", "worker-1.1")]
    begins += [Begin(110, "1.1.2", "worker-2.1"), *([Begin(again_at, "1.0.2", "worker-2.1")] if again_at else [])]
    [found] = recoveries.measure(faults, begins, answered={(1, 2, 1)}, lives={})
    assert (found.step, found.reachable_seconds, found.attended_seconds) == ((1, 0, 1), reachable, reachable)


def test_the_clock_stands_still_while_both_orchestrators_are_frozen():
    faults = [
        Fault("kill_worker", "worker-1.1", 100, 101),
        Fault("freeze_orchestrator", "orchestrator-1.1", 102, 115),
        Fault("freeze_orchestrator", "orchestrator-2.1", 110, 122),
    ]
    begins = [Begin(99, "1.0.1", "worker-1.1"), Begin(130, "1.0.2", "worker-2.1")]
    [found] = recoveries.measure(faults, begins, answered=set(), lives={})
    assert (found.reachable_seconds, found.attended_seconds) == (30, 25)


@pytest.mark.parametrize(("other_edition", "again_at", "attended"), [(1, 130, 14), (0, 130, 30), (1, None, math.inf)])
def test_the_clock_stands_still_while_no_worker_with_the_steps_code_is_awake(other_edition, again_at, attended):
    faults = [Fault("kill_worker", "worker-1.1", 100, 101), Fault("freeze_worker", "worker-2.1", 103, 115)]
    lives = {
        "orchestrator-1.1": Life(0, 0),
        "worker-1.1": Life(0, 0, 100),
        "worker-2.1": Life(0, 0, 116),
        "worker-2.2": Life(0, 120),
        "worker-3.1": Life(other_edition, 0),
    }
    begins = [Begin(99, "1.0.1", "worker-1.1"), *([Begin(again_at, "1.0.2", "worker-2.2")] if again_at else [])]
    [found] = recoveries.measure(faults, begins, set(), lives)
    assert found.attended_seconds == attended
