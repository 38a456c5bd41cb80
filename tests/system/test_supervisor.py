"""Several workers under one supervisor, and what it does about one that stalls, stops or leaves processes behind."""

import json
import os
import re
import signal
import socket
from pathlib import Path

import httpx2
import psutil
import pytest
from harness import until

APP = Path(__file__).parents[1] / "apps" / "ordinary.py"


def workers(cluster):
    return {row["pid"] for row in cluster.sql("SELECT pid FROM ns.live_workers")}


def lines(cluster, name):
    path = cluster.folder / name
    return path.read_text().split() if path.exists() else []


def with_health_check(cluster):
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster.env["FANFOLD_HEALTH_PORT"] = port = str(free.getsockname()[1])
    return lambda: httpx2.get(f"http://127.0.0.1:{port}/healthz", trust_env=False).status_code


@pytest.mark.slow
def test_each_process_is_restarted_alone_and_all_drain_together(cluster):
    health = with_health_check(cluster)
    cluster.orchestrator()
    with (cluster.folder / "output").open("w") as output:
        supervisor = cluster.spawn("worker", f"{APP}:spread", "--processes", 2, stdout=output, stderr=output)
    until(lambda: len(workers(cluster)) == 2 and health() == 200)
    killed, spared = workers(cluster)
    os.kill(killed, signal.SIGKILL)
    until(lambda: health() == 503)
    until(lambda: health() == 200)
    [new] = workers(cluster) - {spared}
    assert new != killed

    owners = "SELECT 1 FROM ns.live_workers WHERE jsonb_array_length(serving -> 'pair' -> 'partitions') = 1"
    until(lambda: len(cluster.sql(owners)) == 2)
    run_id = cluster.client.trigger("spread", [3, 3])
    until(lambda: set(map(int, lines(cluster, "met"))) == {spared, new})
    written = (cluster.folder / "output").read_text().splitlines()
    assert written.count("printed") == 2
    assert [json.loads(line)["run_id"] for line in written if "meeting" in line] == [run_id] * 2

    supervisor.terminate()
    until(lambda: health() == 503)
    (cluster.folder / "alone").touch()
    assert supervisor.wait(30) == 0
    assert cluster.client.wait(run_id, timeout=60).status == "succeeded"
    assert (len(lines(cluster, "met")), workers(cluster)) == (2, set())


@pytest.mark.slow
def test_run_takes_several_processes_and_shows_what_handlers_log(cluster):
    done = cluster.cli("run", f"{APP}:spread", "--input", "[1]", "--id", "mine", "--processes", 2)
    assert list(json.loads(done.stdout)) == ["meet"]
    assert re.search(r"meeting .*run_id=mine step_id=\S+ traceparent=00-", done.stderr)
    assert "serves" not in done.stderr
    assert cluster.sql("SELECT stopped FROM ns.workers") == [{"stopped": True}] * 2
    assert "Must be >= 1" in cluster.cli("worker", APP, "--processes", 0).stderr


@pytest.mark.slow
def test_a_held_gil_is_no_death_but_a_frozen_or_stuck_worker_is(cluster):
    health = with_health_check(cluster)
    cluster.env["FANFOLD_WORKER_TIMEOUT"] = "1.5"
    cluster.orchestrator()
    cluster.spawn("worker", f"{APP}:unruly")
    [pid] = until(lambda: workers(cluster))
    run_id = cluster.client.trigger("unruly", "hold the GIL")
    until(lambda: lines(cluster, "hold the GIL"))
    while not cluster.sql("SELECT 1 FROM ns.runs WHERE id = %s AND ended_at IS NOT NULL", run_id):
        assert (workers(cluster), health()) == ({pid}, 200)
    assert lines(cluster, "hold the GIL") == [str(pid)]

    os.kill(pid, signal.SIGSTOP)
    until(lambda: not workers(cluster) and health() == 503, timeout=6)
    os.kill(pid, signal.SIGCONT)
    assert cluster.client.run("unruly", "hold it for good", timeout=60)
    assert len(set(lines(cluster, "hold it for good"))) == 2
    assert cluster.sql("SELECT outcome FROM ns.attempts") == [{"outcome": "lost"}]


@pytest.mark.parametrize("ending", ["stop", "kill the supervisor", "kill the worker", "signal itself"])
@pytest.mark.slow
def test_no_process_outlives_its_worker(cluster, ending):
    cluster.orchestrator()
    supervisor = cluster.spawn("worker", f"{APP}:unruly")
    [pid] = until(lambda: workers(cluster))
    cluster.client.run("unruly", "leave processes", timeout=60)
    left = [psutil.Process(int(each)) for each in lines(cluster, "left")]
    assert len(left) == 2
    if ending == "signal itself":
        cluster.client.run("unruly", ending, timeout=60)
        until(lambda: workers(cluster) - {pid})
    elif ending == "kill the worker":
        os.kill(pid, signal.SIGKILL)
    else:
        supervisor.send_signal(signal.SIGTERM if ending == "stop" else signal.SIGKILL)
    until(lambda: not any(each.is_running() for each in left))
