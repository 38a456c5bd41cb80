"""The doctor on healthy and on broken installations."""

import json
import socket

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource
from harness import until
from psycopg.conninfo import conninfo_to_dict
from pydantic import SecretStr

from fanfold import END, Consumer, Workflow
from fanfold.doctor.checks import examine
from fanfold.workflow.loader import app_of
from fanfold_consumers.registration import register
from fanfold_foundation.settings import Settings

flow = Workflow("intake", owner="tests", respond_within="1h")


@flow.task(consumer=Consumer("intake", owner="tests", respond_within="1h", partitions=1))
def prepare() -> int:
    return 1


flow.wait("review", payload=bool, show=prepare, timeout="2d", on_timeout=END)

audit = Consumer("audit", owner="tests", respond_within="1h")


@audit.subscribe(flow.events("run.succeeded"))
def note(event) -> None: ...


def wrong(settings, check=None):
    found = examine(settings)
    assert all(it.remedy for it in found if it.status != "ok")
    return [it for it in found if it.status != "ok" and check in (None, it.check)]


@pytest.mark.slow
def test_it_follows_the_services_from_none_to_too_many(cluster):
    cluster.client.trigger(flow)
    done = cluster.cli("doctor")
    assert done.returncode == 1
    assert "PROBLEM  orchestrator  None is running" in done.stdout
    assert "fanfold orchestrator\n" in done.stdout

    cluster.orchestrator()
    until(lambda: [(it.check, it.status) for it in wrong(cluster.settings)] == [("workers", "problem")])
    [unserved] = wrong(cluster.settings)
    assert (unserved.message, unserved.remedy) == (
        "intake has no worker, and 1 item to do.",
        "Start one: fanfold worker APP intake",
    )

    cluster.worker(flow)
    done = cluster.cli("doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["healthy"], {it["status"] for it in report["findings"]}) == (0, True, {"ok"})
    checks = {"settings", "postgres", "migrations", "grants", "kafka", "topics", "orchestrator", "workers", "versions"}
    assert {it["check"] for it in report["findings"]} == checks | {"faults"}

    cluster.worker(flow)
    [idle] = wrong(cluster.settings, "workers")
    assert (idle.status, idle.message) == ("warning", "intake has 2 workers and 1 partition, which leaves 1 idle.")


def test_its_statements_mend_the_grants(cluster):
    cluster.sql(
        """GRANT UPDATE ON ns.items TO fanfold_worker; REVOKE INSERT ON ns.claims FROM fanfold_worker;
           REVOKE SELECT ON ns.letters FROM fanfold_worker; REVOKE DELETE ON ns.outbox FROM fanfold_orchestrator;
           REVOKE USAGE ON SEQUENCE ns.ids FROM fanfold_orchestrator;
           REVOKE EXECUTE ON FUNCTION ns.now FROM fanfold_worker"""
    )
    found = wrong(cluster.settings, "grants")
    assert len(found) == 6
    for finding in found:
        cluster.sql(finding.remedy.partition("run: ")[2])
    assert wrong(cluster.settings, "grants") == []
    swapped = cluster.settings.model_copy(update={"orchestrator_database_url": cluster.settings.worker_database_url})
    [login] = wrong(swapped, "grants")
    assert "logs in as fanfold_worker" in login.message


def test_missing_and_unknown_migrations(cluster):
    unmade = cluster.settings.model_copy(update={"namespace": f"{cluster.settings.namespace}_unmade"})
    found = {it.check: it for it in wrong(unmade)}
    assert found.keys() == {"migrations", "topics", "orchestrator"}
    assert found["migrations"].remedy.endswith("fanfold migrate")
    assert [name for name in cluster.admin.partition_counts() if name.startswith(unmade.namespace)] == []
    cluster.sql("INSERT INTO ns.migrations VALUES ('9999_later')")
    [newer] = wrong(cluster.settings, "migrations")
    assert "9999_later" in newer.message


def test_topics_that_are_missing_thin_or_forgetful(cluster):
    register(app_of(flow, audit), cluster.settings, cluster.database)
    names, kafka = cluster.names, cluster.admin.client
    changes = {
        names.dlq("intake"): ("retention.ms", "600000"),
        names.dlq("orchestrator"): ("retention.ms", "86400000"),
        names.work("intake"): ("retention.ms", "86400000"),
        names.results: ("cleanup.policy", "compact"),
    }
    resources = [
        ConfigResource(
            "topic", name, incremental_configs=[ConfigEntry(*it, incremental_operation=AlterConfigOpType.SET)]
        )
        for name, it in changes.items()
    ]
    for answer in (
        *kafka.incremental_alter_configs(resources).values(),
        *kafka.delete_topics([names.signals]).values(),
    ):
        answer.result()
    expected = {
        ("problem", f"Missing: {names.signals}."),
        ("problem", f"{names.dlq('intake')} keeps records for 10m, and the response time of intake is 1h."),
        ("warning", f"{names.dlq('orchestrator')} can drop a letter that is still open."),
        ("problem", f"{names.results} is compacted, which drops all but the last record of a run."),
        (
            "warning",
            f"{names.work('intake')} keeps records for 1d, and the timeout of intake.review is 2d. "
            "A replay within that time would miss records.",
        ),
    }
    until(lambda: {(it.status, it.message) for it in wrong(cluster.settings)} >= expected, 20)
    assert len(wrong(cluster.settings, "retention")) == 4
    [thin] = wrong(cluster.settings.model_copy(update={"replication": 3}), "replication")
    assert "fewer than 3 replicas" in thin.message


def test_with_both_servers_out_of_reach_it_says_why_and_keeps_the_secrets(servers, capfd):
    real = conninfo_to_dict(servers.database_url)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))  # ours, and it refuses connections
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        settings = Settings(
            kafka=address,
            database_url=f"postgresql://fanfold:hunter1@{real['host']}:{real['port']}/fanfold",
            orchestrator_database_url="postgres//me:hunter2",
            worker_database_url=f"postgresql://me:hunter3@{address}/fanfold",
            librdkafka={"sasl.password": "hunter4"},
        )
        found = examine(settings, patience=0.5)
        misplaced = examine(settings.model_copy(update={"librdkafka": {"security.protocol": SecretStr("hunter5")}}))
    assert [it.status for it in found] == ["ok", *["problem"] * 4]
    causes = ["Connection refused", "is not a Postgres URL", "password authentication failed", "Connection refused"]
    assert [cause in it.message for cause, it in zip(causes, found[1:], strict=True)] == [True] * 4
    variables = ["FANFOLD_WORKER_DATABASE_URL", "FANFOLD_ORCHESTRATOR_DATABASE_URL", "FANFOLD_DATABASE_URL", "KAFKA"]
    assert [name in it.remedy for name, it in zip(variables, found[1:], strict=True)] == [True] * 4
    assert "security.protocol" in misplaced[-1].message
    assert "hunter" not in repr([found, misplaced, capfd.readouterr()])
