"""The lasting faults that take too long for `make test`."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from broken_topics import OWNED, bystander, delete, faults_found, limit_records, shown_faults
from harness import until
from psycopg.conninfo import make_conninfo
from pydantic import SecretStr

from fanfold import Client, Consumer, Context, Retry, Settings, Unavailable, Workflow
from fanfold_schemas.envelopes import EVENT


def squares(calls, gate=None, **options):
    flow = Workflow("squares", input=list[int], **OWNED)

    @flow.fanout(over="input", **options)
    def square(number: int) -> int:
        calls.append(number)
        assert gate is None or number >= 0 or gate.wait(120)
        return number * number

    return flow


def topics_of(cluster, workflow=""):
    names = (name for name in cluster.admin.partition_counts() if name.startswith(f"{cluster.settings.namespace}."))
    return [name for name in names if f".{workflow}" in name]


def test_the_deleted_topics_of_one_workflow_delay_only_its_runs_even_across_a_restart(cluster):
    calls = []
    flow, other, client = squares(calls, deadline="3s"), bystander(), cluster.client
    first, _ = cluster.orchestrator(), cluster.worker(flow, other)
    client.run(flow, [0], timeout=30)
    make_again = delete(cluster, *topics_of(cluster, "squares"))
    run = client.trigger(flow, list(range(1, 41)))
    assert client.run(other, 1, timeout=20) == {"second_try": 1}
    until(lambda: "work.squares.square does not exist" in client.get(run).why)
    first.stop()
    second = cluster.orchestrator()
    assert client.run(other, 2, timeout=20) == {"second_try": 2}
    until(lambda: cluster.sql("SELECT 1 FROM ns.running_steps WHERE due_at < ns.now() - 6"))
    assert second.service.why_unhealthy() is None
    assert any("does not exist" in message for message in faults_found(cluster))

    make_again()
    assert client.wait(run, timeout=60).status == "succeeded"
    assert sorted(calls) == list(range(41))
    assert cluster.sql("SELECT outcome FROM ns.attempts WHERE outcome <> 'error'") == []
    until(lambda: not shown_faults(cluster))
    types = [EVENT.decode(record.value())["type"] for record in cluster.records(cluster.names.events("squares"))]
    assert (types[0], types[-1]) == ("run.started", "run.succeeded")


def test_deleting_what_is_left_of_a_retired_workflow_ends_its_fault(cluster):
    flow, client = squares([]), cluster.client
    cluster.orchestrator()
    cluster.worker(flow).stop()
    delete(cluster, *topics_of(cluster, "squares"))
    run = client.trigger(flow, [1, 2])
    until(lambda: shown_faults(cluster) == {"topic_gone"})
    client.cancel(run)
    client.wait(run, until=["cancelled"], timeout=30)
    assert client.delete(run).deleted == [run]
    until(lambda: not shown_faults(cluster))
    assert cluster.sql("SELECT id FROM ns.unsent") == []


@pytest.mark.parametrize("restarts", [False, True])
def test_a_run_goes_on_after_all_topics_are_lost_and_made_again(cluster, restarts):
    gate, calls = threading.Event(), []
    flow, client = squares(calls, gate), cluster.client
    services = cluster.orchestrator(), cluster.worker(flow)
    for _ in range(6):
        client.run(flow, list(range(50)), timeout=30)
    run = client.trigger(flow, list(range(-200, 0)))
    until(lambda: min(calls) < 0)  # whichever partition is read first fills the slots
    make_again = delete(cluster, *topics_of(cluster))
    gate.set()
    until(lambda: "topic_gone" in shown_faults(cluster))
    if restarts:
        for service in services:
            service.stop()
        cluster.serve(flow)
    else:
        make_again()
    assert client.wait(run, timeout=90).status == "succeeded"
    assert len(client.output(run)["square"]) == 200


def test_a_work_record_and_a_dead_letter_that_kafka_refuses_go_out_later(cluster):
    flow = Workflow("sizes", input=list[str], **OWNED)

    @flow.fanout(over="input", tolerate="100%", retry=Retry(attempts=1))
    def size(text: str) -> int:
        if len(text) > 100:
            raise ValueError("too long")
        return len(text)

    client, names = cluster.serve(flow), cluster.names
    for topic in (names.work("sizes.size"), names.dlq("sizes.size")):
        limit_records(cluster, topic, 3000)
    run = client.trigger(flow, [os.urandom(5000).hex(), "a"])
    until(lambda: "max.message.bytes" in client.get(run).why)
    assert client.run(flow, ["bb"], timeout=20) == {"size": [2]}
    limit_records(cluster, names.work("sizes.size"))
    assert client.wait(run, timeout=30).status == "succeeded"
    assert cluster.sql("SELECT dlq_offset FROM ns.letters") == [{"dlq_offset": None}]
    limit_records(cluster, names.dlq("sizes.size"))
    until(lambda: cluster.sql("SELECT dlq_offset FROM ns.letters") == [{"dlq_offset": 0}])


def test_an_emit_waits_for_its_topic_and_a_record_that_is_refused_fails_only_its_item(cluster):
    flow, topic = Workflow("emits", input=list[int], **OWNED), f"{cluster.settings.namespace}.out"

    @flow.fanout(over="input", tolerate="100%", retry=Retry(attempts=1))
    def send(size: int, ctx: Context) -> int:
        ctx.emit(topic, os.urandom(size).hex())
        return size

    client = cluster.serve(flow)
    client.run(flow, [1], timeout=30)
    delete(cluster, topic)
    assert client.run(flow, [2], timeout=60) == {"send": [2]}
    limit_records(cluster, topic, 3000)
    assert client.run(flow, [3, 5000, 4], timeout=30) == {"send": [3, 4]}
    assert ["max.message.bytes" in letter.error for letter in client.letters()] == [True]


def test_a_subscriber_whose_triggers_are_refused_leaves_its_worker_running(cluster):
    flow, heard = squares([]), []
    audit = Consumer("audit", **OWNED)
    audit.subscribe(f"{cluster.settings.namespace}.in", name="note")(lambda event: heard.append(len(event)))
    cluster.orchestrator()
    worker, client = cluster.worker(flow, audit), cluster.client
    limit_records(cluster, cluster.names.triggers, 3000)
    cluster.produce(f"{cluster.settings.namespace}.in", f'"{os.urandom(5000).hex()}"'.encode())
    until(lambda: shown_faults(cluster) == {"record_refused"})
    assert client.run(flow, [2], timeout=20) == {"square": [4]}
    limit_records(cluster, cluster.names.triggers)
    until(lambda: heard == [10_000])
    assert worker.error is None


def test_a_client_names_the_fault_of_its_topic_and_works_again_once_it_is_lifted(cluster):
    flow = squares([])
    cluster.worker(flow).stop()
    properties = {"topic.metadata.propagation.max.ms": "1000", "topic.metadata.refresh.interval.ms": "-1"}
    impatient = {"librdkafka": cluster.settings.librdkafka | properties}
    with Client(Settings(**dict(cluster.settings) | impatient), patience=10) as client:
        make_again = delete(cluster, cluster.names.triggers)
        for _ in range(2):
            with pytest.raises(Unavailable, match="triggers does not exist"):
                client.trigger(flow, [1])
        make_again()
        client.trigger(flow, [2])
    assert len(cluster.records(cluster.names.triggers)) == 1


SLOW_FOR = """
    CREATE FUNCTION ns.dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(10); RETURN NEW; END';
    CREATE TRIGGER dawdle BEFORE {} FOR EACH ROW WHEN ({}) EXECUTE FUNCTION ns.dawdle()"""


@pytest.fixture
def impatient(cluster):
    url = make_conninfo(
        cluster.settings.orchestrator_database_url.get_secret_value(), options="-c statement_timeout=500"
    )
    cluster.settings = cluster.settings.model_copy(update={"orchestrator_database_url": SecretStr(url)})
    return cluster


def test_a_message_that_always_takes_too_long_becomes_a_letter(impatient):
    client = impatient.serve(flow := squares([]))
    impatient.sql(SLOW_FOR.format("INSERT ON ns.runs", "NEW.id = 'slow'"))
    client.trigger(flow, [1], run_id="slow")
    assert client.run(flow, [2], timeout=30) == {"square": [4]}
    [letter] = until(client.letters)
    assert (letter.run_id, letter.reason, "statement timeout" in letter.error) == ("slow", "unprocessable", True)


def test_a_timeout_of_every_transaction_is_waited_out(impatient, caplog):
    client = impatient.serve(flow := squares([]))
    assert client.run(flow, [1], timeout=30) == {"square": [1]}
    impatient.sql(SLOW_FOR.format("UPDATE ON ns.marks", "true"))
    impatient.produce(impatient.names.triggers, b'{"workflow": "squares", "run_id": "delayed", "input": [3]}')
    until(lambda: "Looking for the cause" in caplog.text)
    waits = caplog.text.count("Waiting for Postgres")
    until(lambda: caplog.text.count("Waiting for Postgres") >= waits + 3)  # for the message, and twice for nothing
    impatient.sql("DROP TRIGGER dawdle ON ns.marks")
    until(lambda: client.run_counts() == {"succeeded": 2})
    assert client.letters() == []


def test_a_run_whose_dispatch_always_takes_too_long_is_blocked_alone(impatient):
    client = impatient.serve(flow := squares([]))
    impatient.sql(SLOW_FOR.format("INSERT ON ns.items", "NEW.input = '13'"))
    run = client.trigger(flow, [13])
    assert client.run(flow, [2], timeout=30) == {"square": [4]}
    assert "statement timeout" in client.wait(run, until=["blocked"], timeout=30).why
    impatient.sql("DROP TRIGGER dawdle ON ns.items")
    client.resume(run)
    assert client.wait(run, until=["succeeded"], timeout=30)


def test_a_timer_that_cannot_be_applied_holds_up_no_other(cluster):
    client = cluster.serve(flow := bystander())
    cluster.sql("ALTER TABLE ns.visits ADD CONSTRAINT stuck CHECK (run_id <> 'stuck' OR node = 'nap')")
    run = client.trigger(flow, 1, run_id="stuck")
    until(lambda: "CheckViolation" in client.get(run).why)
    assert client.run(flow, 2, timeout=20) == {"second_try": 2}
    cluster.sql("ALTER TABLE ns.visits DROP CONSTRAINT stuck")
    assert client.wait(run, timeout=30).status == "succeeded"
    until(lambda: not shown_faults(cluster))


@pytest.mark.parametrize(
    ("fault", "mend"),
    [
        ("BEGIN; LOCK ns.commands", "ROLLBACK"),
        (
            "REVOKE INSERT ON ns.runs FROM fanfold_orchestrator",
            "GRANT INSERT ON ns.runs TO fanfold_orchestrator",
        ),
    ],
)
def test_a_lock_or_a_missing_right_is_waited_out_and_fails_the_health_check(impatient, fault, mend):
    flow, client = squares([]), impatient.client
    orchestrator, _ = impatient.orchestrator(), impatient.worker(flow)
    until(lambda: not orchestrator.service.why_unhealthy())
    with impatient.database.session() as session:
        session.execute(fault)
        run = client.trigger(flow, [3])
        until(lambda: orchestrator.service.why_unhealthy() and "orchestrator_stalled" in shown_faults(impatient))
        session.execute(mend)
    assert client.wait(run, timeout=30).status == "succeeded"
    assert client.letters() == []
    until(lambda: not orchestrator.service.why_unhealthy() and not shown_faults(impatient))


def test_a_reader_that_is_closed_in_a_rebalance_does_not_freeze_its_process(cluster):
    script = Path(__file__).parents[1] / "apps/closing_readers.py"
    done = subprocess.run([sys.executable, script], env=cluster.env, capture_output=True, text=True)
    assert done.returncode == 0 and int(done.stdout) > 24, done.stderr
