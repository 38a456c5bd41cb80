"""Workers with an old and a new prompt, through rebalances, kills and replays."""

import contextlib

import pytest
from confluent_kafka import Consumer
from harness import kafka_config, until

APP = """
import os, pathlib, time
from fanfold import Workflow

flow = Workflow("mine", input=list[str], owner="tests", respond_within="1h")

@flow.fanout(over="input")
def say(path: str) -> str:
    with open(path, "a") as calls:
        print(PROMPT, file=calls)
    if pathlib.Path(path + ".exit").exists():
        os._exit(1)
    while pathlib.Path(path + ".hold").exists():
        time.sleep(0.01)
    return PROMPT
"""
CONSUMER = "mine.say"


@pytest.fixture
def checkouts(cluster):
    folders = [cluster.folder / prompt for prompt in ("old", "new")]
    for folder in folders:
        folder.mkdir()
        (folder / "app.py").write_text(f"PROMPT = {folder.name!r}{APP}")
        assert cluster.cli("deploy", "app.py", cwd=folder).returncode == 0
    cluster.orchestrator()
    return folders


@contextlib.contextmanager
def stalled_group(cluster):
    """A member that is not polled never joins the next rebalance."""
    config = {**kafka_config(cluster.settings), "group.id": cluster.names.group(CONSUMER), "enable.auto.commit": False}
    with contextlib.closing(Consumer(config)) as member:
        assigned = []
        member.subscribe([cluster.names.work(CONSUMER)], on_assign=lambda *_: assigned.append(True))
        until(lambda: (member.poll(0.1), assigned)[1])
        yield
        member.unsubscribe()
        until(lambda: (member.poll(0.1), not member.assignment())[1])


def start_in_relief(cluster, folders):
    for folder in folders:
        cluster.spawn("worker", "app.py", cwd=folder)
    sql = "SELECT id FROM ns.live_workers WHERE serving -> %s::text ? 'in_relief'"
    until(lambda: len(cluster.sql(sql, CONSUMER)) == len(folders))


def calls_of(paths):
    return [path.read_text().split() if path.exists() else [] for path in paths]


def has_read_all(cluster):
    ends = cluster.admin.end_offsets(cluster.admin.places([cluster.names.work(CONSUMER)]))
    return cluster.admin.has_read(cluster.names.group(CONSUMER), ends)


def test_lost_steps_do_not_wait_for_the_rebalance_and_are_replayed_only_on_request(cluster, checkouts):
    paths = [cluster.folder / str(number) for number in range(6)]
    for path in paths:
        path.with_suffix(".hold").touch()
    doomed = cluster.spawn("worker", "app.py", cwd=checkouts[1])
    run = cluster.client.trigger("mine", list(map(str, paths)))
    until(lambda: all(calls_of(paths)) and has_read_all(cluster))

    with stalled_group(cluster):
        start_in_relief(cluster, checkouts)
        cluster.kill(doomed)
        for path in paths:
            path.with_suffix(".hold").unlink()
        assert cluster.client.wait(run, timeout=60).status == "succeeded"
        assert not has_read_all(cluster)

    until(lambda: has_read_all(cluster))
    assert cluster.client.run("mine", [str(cluster.folder / "later")] * 600, timeout=60)["say"] == ["new"] * 600
    assert calls_of(paths) == [["new", "new"]] * 6
    assert cluster.cli("replay", CONSUMER, "--to", "earliest").returncode == 0
    until(lambda: list(map(len, calls_of(paths))) == [3] * 6)
    assert calls_of(paths) == [["new"] * 3] * 6


def test_steps_that_a_rebalance_brings_to_an_older_prompt_are_handed_back(cluster, checkouts):
    paths = [cluster.folder / str(number) for number in range(20)]
    with stalled_group(cluster):
        run = cluster.client.trigger("mine", list(map(str, paths)))
        until(lambda: [row["calls"] for row in cluster.sql("SELECT calls FROM ns.loads")] == [10, 10])
        start_in_relief(cluster, checkouts)
    assert cluster.client.wait(run, timeout=60).status == "succeeded"
    assert calls_of(paths) == [["new"]] * 20


def test_a_replay_outlives_its_worker(cluster, checkouts):
    paths = [cluster.folder / str(number) for number in range(6)]
    doomed = cluster.spawn("worker", "app.py", cwd=checkouts[1])
    for path in paths:
        cluster.client.run("mine", [str(path)], timeout=60)
        path.with_suffix(".hold").touch()
    assert cluster.cli("replay", CONSUMER, "--to", "earliest").returncode == 0
    until(lambda: calls_of(paths) == [["new"] * 2] * 6 and has_read_all(cluster))

    cluster.kill(doomed)
    for path in paths:
        path.with_suffix(".hold").unlink()
    cluster.spawn("worker", "app.py", cwd=checkouts[1])
    until(lambda: calls_of(paths) == [["new"] * 3] * 6 and not cluster.sql("SELECT worker FROM ns.held_replays"))


@pytest.mark.slow
def test_a_replay_that_kills_its_workers_is_given_up(cluster, checkouts):
    path = cluster.folder / "fatal"
    cluster.spawn("worker", "app.py", cwd=checkouts[1])
    cluster.client.run("mine", [str(path)], timeout=60)
    path.with_suffix(".exit").touch()
    assert cluster.cli("replay", CONSUMER, "--to", "earliest").returncode == 0
    until(lambda: calls_of([path]) == [["new"] * 4] and not cluster.sql("SELECT worker FROM ns.held_replays"))
    assert len(cluster.records(cluster.names.work(CONSUMER))) == 3
