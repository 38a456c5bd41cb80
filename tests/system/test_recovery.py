"""Crashes, skipped records and rival orchestrators."""

import json
import os
import signal
import threading
from pathlib import Path

import psycopg
import pytest
from harness import until

from fanfold import Outputs, Workflow
from fanfold_foundation.postgres import Database
from fanfold_foundation.settings import Settings
from fanfold_orchestrator.store import outbox
from fanfold_schemas.errors import Unavailable
from fanfold_topics.reader import Reader
from fanfold_topics.records import Record

SQUARES = Path(__file__).parents[1] / "apps" / "squares.py"


def done(cluster):
    return cluster.sql("SELECT coalesce(max(succeeded), 0) AS n FROM ns.visits WHERE node = 'square'")[0]["n"]


@pytest.mark.slow
def test_kill_9_of_the_orchestrator_and_of_a_worker_in_the_middle_of_10000_items(cluster):
    orchestrator, worker = cluster.spawn("orchestrator"), cluster.spawn("worker", SQUARES)
    until(lambda: cluster.sql("SELECT name FROM ns.workflows"))
    run = cluster.client.trigger("squares", 10_000)
    until(lambda: done(cluster) > 1000)
    cluster.kill(orchestrator)
    assert done(cluster) < 9000
    cluster.spawn("orchestrator")
    until(lambda: done(cluster) > 4000)
    cluster.kill(worker)
    assert done(cluster) < 10_000
    cluster.spawn("worker", SQUARES)

    assert cluster.client.wait(run, timeout=90).status == "succeeded"
    assert cluster.client.output(run, "square") == [n * n for n in range(10_000)]
    assert cluster.sql("SELECT max(failures) AS used FROM ns.items") == [{"used": 0}], "a crash is not an attempt"
    assert cluster.sql("SELECT sum(calls) AS n FROM ns.loads") == [{"n": 0}]


@pytest.mark.slow
def test_a_frozen_orchestrator_is_replaced_and_does_no_harm_when_it_wakes(cluster):
    frozen = cluster.spawn("orchestrator")
    cluster.spawn("worker", SQUARES)
    until(lambda: cluster.sql("SELECT name FROM ns.workflows"))
    run = cluster.client.trigger("squares", 10_000)
    until(lambda: done(cluster) > 500)
    os.kill(frozen.pid, signal.SIGSTOP)
    stopped_at = done(cluster)
    cluster.orchestrator()
    until(lambda: done(cluster) > stopped_at + 500)
    os.kill(frozen.pid, signal.SIGCONT)

    assert cluster.client.wait(run, timeout=90).status == "succeeded"
    assert cluster.client.output(run, "square") == [n * n for n in range(10_000)]
    assert cluster.client.output(run)["most_at_once"] <= 100
    assert cluster.sql("SELECT count(*) FROM ns.visits") == [{"count": 3}]


@pytest.mark.slow
def test_results_and_commands_are_applied_while_the_group_still_waits_for_a_dead_orchestrator(cluster):
    dead = cluster.spawn("orchestrator", env=cluster.env | {"FANFOLD_KAFKA_SESSION_TIMEOUT_MS": "280000"})
    flow, gate = Workflow("gated", input=list[int], owner="team", respond_within="1h"), threading.Event()

    @flow.fanout(over="input", concurrency=2)
    def each(number: int) -> int:
        if number > 0:
            gate.wait()
        return number

    cluster.worker(flow)
    group, places = cluster.names.group("orchestrator"), cluster.admin.places([cluster.names.results])
    run = cluster.client.trigger(flow, list(range(6)))
    offsets = until(lambda: cluster.admin.committed(group, places))
    cluster.client.pause(run)
    until(lambda: cluster.admin.committed(group, cluster.admin.places([cluster.names.commands])))
    cluster.kill(dead)
    cluster.orchestrator()
    cluster.orchestrator()
    cluster.client.resume(run)
    gate.set()
    assert cluster.client.wait(run, timeout=60).status == "succeeded"
    assert cluster.client.output(run, "each") == list(range(6))
    assert cluster.admin.committed(group, places) == offsets, "the rebalance is not over"


def counting(calls):
    flow = Workflow("counting", input=list[int], owner="team", respond_within="1h")

    @flow.fanout(over="input")
    def each(number: int) -> int:
        calls.append(number)
        return number

    @flow.task()
    def total(each: Outputs[int]) -> int:
        return sum(each)

    return flow


@pytest.mark.parametrize("victim", [(outbox, "publish"), (Reader, "commit")], ids=["publish", "offsets"])
def test_death_after_the_commit_loses_nothing_and_starts_one_run(cluster, monkeypatch, victim):
    calls = []
    flow = counting(calls)
    cluster.worker(flow).stop()
    died = threading.Event()

    def die(*_):
        dying.service.stop()
        died.set()
        raise Unavailable("killed")

    with monkeypatch.context() as patch:
        patch.setattr(*victim, die)
        patch.setattr(outbox, "publish_abandoned", lambda *_: None)
        patch.setattr(Reader, "recommit", lambda _: None)
        dying = cluster.orchestrator()
        cluster.produce(cluster.names.triggers, json.dumps({"workflow": "counting", "input": [1, 2, 3]}).encode())
        assert died.wait(30)
        dying.stop()
    client = cluster.serve(flow)

    [run] = cluster.sql("SELECT id FROM ns.runs")
    assert client.wait(run["id"], timeout=60).status == "succeeded"
    assert sorted(calls) == [1, 2, 3]
    assert len(cluster.sql("SELECT id FROM ns.runs")) == 1
    until(lambda: any(b"run.started" in one.value() for one in cluster.records(cluster.names.events("counting"))))


def test_outbox_rows_are_published_in_whatever_order_they_commit(cluster):
    cluster.orchestrator()
    topic = cluster.names.dlq("orchestrator")
    for count, row in enumerate((2, 1), 1):
        cluster.sql(outbox.INSERT, row, 0, outbox.encode([Record(topic, "k", b"%d" % row, [("run_id", "r")])]))
        until(lambda count=count: len(cluster.records(topic)) == count)
    assert [record.value() for record in cluster.records(topic)] == [b"2", b"1"]


def test_steps_whose_results_were_skipped_are_dispatched_again(cluster):
    calls = []
    flow, client = counting(calls), cluster.client
    cluster.worker(flow).stop()
    orchestrator = cluster.orchestrator()
    run = client.trigger(flow, [1, 2, 3])
    until(lambda: len(cluster.records(cluster.names.work("counting.each"))) == 3)
    orchestrator.stop()
    cluster.worker(flow)
    until(lambda: len(cluster.records(cluster.names.results)) == 3)
    ends = cluster.admin.end_offsets(cluster.admin.places([cluster.names.results]))
    cluster.admin.move(cluster.names.group("orchestrator"), ends)

    cluster.orchestrator()
    assert client.wait(run, timeout=60).status == "succeeded"
    assert client.output(run) == {"total": 6}
    assert sorted(calls) == [1, 1, 2, 2, 3, 3]


def test_one_message_that_makes_the_sql_fail_leaves_the_other_999(cluster):
    flow = Workflow("idle", owner="team", respond_within="1h")
    flow.wait("forever", payload=int)
    cluster.worker(flow).stop()
    cluster.sql("ALTER TABLE ns.runs ADD CHECK (id <> 'run-500')")
    triggers = [json.dumps({"workflow": "idle", "run_id": f"run-{n}"}).encode() for n in range(1000)]
    cluster.producer.deliver([Record(cluster.names.triggers, None, trigger, [], 0) for trigger in triggers])
    cluster.orchestrator()

    until(lambda: cluster.sql("SELECT count(*) FROM ns.runs WHERE status = 'waiting'") == [{"count": 999}])
    [letter] = cluster.client.letters()
    assert (letter.run_id, letter.letter_class, letter.reason) == ("run-500", "invalid", "unprocessable")


WORKERS_OWN = {
    "batch_queues",
    "blobs",
    "claims",
    "consumers",
    "deferred_calls",
    "deferred_waits",
    "ended_sessions",
    "faults",
    "file_parts",
    "file_references",
    "graphs",
    "group_positions",
    "held_replays",
    "known_subscribers",
    "relieved_steps",
    "schedules",
    "sources",
    "stored_files",
    "subjects",
    "subscriptions",
    "workers",
    "versions",
    "workflows",
}


@pytest.mark.parametrize("credential", ["worker_database_url", "database_url"])
def test_postgres_refuses_a_worker_every_write_to_run_state(cluster, settings, credential):
    tables = cluster.sql(
        """SELECT DISTINCT ON (table_name) table_name, column_name FROM information_schema.columns
           WHERE table_schema = %s AND is_identity = 'NO'
           AND table_name IN (SELECT tablename FROM pg_tables WHERE schemaname = table_schema)""",
        settings.namespace,
    )
    database = Database(Settings(database_url=getattr(settings, credential), namespace=settings.namespace), "worker")
    writable = set()
    with database.session() as session:
        session.execute("RESET ROLE")
        for table, column in (row.values() for row in tables):
            for write in (
                f"INSERT INTO ns.{table} ({column}) SELECT null WHERE false",
                f"UPDATE ns.{table} SET {column} = null WHERE false",
                f"DELETE FROM ns.{table} WHERE false",
                f"TRUNCATE ns.{table}",
            ):
                try:
                    session.execute(write)
                except psycopg.errors.InsufficientPrivilege:
                    continue
                writable.add(table)
    database.close()
    assert "claims" in writable
    assert {table for table in writable if not table.startswith(("model_", "quota"))} <= WORKERS_OWN
