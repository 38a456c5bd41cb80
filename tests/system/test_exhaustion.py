"""A process that runs out of something is replaced, and its items pay only if they ask for too much themselves."""

from pathlib import Path

import pytest
from harness import until

APP = Path(__file__).parents[1] / "apps" / "leaks.py"


def start(cluster, workflow):
    cluster.orchestrator(), cluster.spawn("worker", f"{APP}:{workflow}")
    until(lambda: cluster.sql("SELECT 1 FROM ns.live_workers"))


@pytest.mark.parametrize(
    ("workflow", "what"),
    [
        ("shared", "memory"),
        pytest.param("shared", "files", marks=pytest.mark.slow),
        pytest.param("shared", "threads", marks=pytest.mark.slow),
        pytest.param("apart", "memory", marks=pytest.mark.slow),
    ],
)
def test_a_leak_fails_no_item(cluster, workflow, what):
    start(cluster, workflow)
    pids = cluster.client.run(workflow, [f"{what} {number}" for number in range(14)], timeout=120)["leak"]
    assert cluster.sql("SELECT error FROM ns.attempts") == []
    assert (len(pids), len(set(pids))) == (14, 2)


@pytest.mark.parametrize(
    "orders",
    [["greedy 1", "greedy 2", "greedy 3", "memory"], ["memory", "greedy"]],
    ids=["with room to spare", "under a limit"],
)
def test_an_item_that_asks_for_too_much_fails_alone(cluster, orders):
    start(cluster, "shared")
    assert len(cluster.client.run("shared", orders, timeout=120)["leak"]) == 1
    assert cluster.sql("SELECT summary FROM ns.letters") == [{"summary": "MemoryError"}] * (len(orders) - 1)
    assert cluster.sql("SELECT stopped FROM ns.workers") == [{"stopped": False}]
