"""A Postgres that takes no writes for a while, and Kafka properties that Fanfold cannot use."""

import contextlib
import uuid

import psycopg
import pytest
from alert_rules import firing
from confluent_kafka.admin import ConfigResource
from harness import Cluster, namespace_on, until

from fanfold import Client, Unavailable, Workflow
from fanfold.client import arrivals
from fanfold.doctor.checks import examine
from fanfold.monitoring.metrics import kafka_metrics
from fanfold.monitoring.prometheus import scrape
from fanfold_foundation.postgres import Database
from fanfold_topics.admin import consumer_topics, event_topic


@pytest.fixture
def own_login(cluster):
    """Settings whose login can be made read-only without touching any other test."""
    role, password = cluster.settings.namespace, uuid.uuid4().hex
    cluster.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{password}' IN ROLE fanfold_worker")
    url = psycopg.conninfo.make_conninfo(cluster.settings.database_url.get_secret_value(), user=role, password=password)
    kafka = {"kafka": cluster.settings.kafka, "librdkafka": cluster.settings.librdkafka}
    yield type(cluster.settings)(**kafka, namespace=role, database_url=url)
    cluster.sql(f"DROP ROLE {role}")


def test_no_connection_stays_on_a_read_only_postgres(cluster, own_login, tmp_path):
    role, write = own_login.namespace, "DELETE FROM ns.claims"
    cluster.sql(f"ALTER ROLE {role} SET default_transaction_read_only = on")
    with contextlib.closing(Database(own_login, "worker", 2)) as database:
        with database.session(), database.session():
            own = database.connect()
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            own.execute(write)
        assert own.connection.closed, "so whoever holds it connects again"
        [found] = [each for each in examine(own_login) if each.check == "writes"]
        assert (found.status, found.cause.code) == ("problem", "database_read_only")
        assert firing(tmp_path, scrape(database)) == {"FanfoldDatabaseUnwritable"}

        cluster.sql(f"ALTER ROLE {role} RESET default_transaction_read_only")
        tries = iter(range(4))
        database.patiently(lambda session: session.execute(write), give_up=lambda: next(tries, None) is None)
        until(lambda: f'fanfold_database_unwritable{{fanfold_namespace="{role}"}} 0' in scrape(database))


def test_a_run_that_stands_still_names_a_read_only_postgres_first(cluster, own_login):
    flow = Workflow("idle", owner="team", respond_within="1h")
    flow.task(name="only")(lambda: None)
    cluster.orchestrator()
    run = cluster.client.trigger(flow)
    cluster.sql(f"ALTER ROLE {own_login.namespace} SET default_transaction_read_only = on")
    until(lambda: cluster.client.get(run).causes)
    with Client(own_login) as client:
        assert client.get(run).causes[0].code == "database_read_only"
    assert [each.check for each in examine(own_login) if each.status != "ok"] == ["writes"]


def test_a_run_whose_trigger_cannot_be_read_names_a_read_only_postgres(cluster, own_login, monkeypatch):
    flow = Workflow("idle", owner="team", respond_within="1h")
    flow.task(name="only")(lambda: None)
    monkeypatch.setattr(arrivals, "_UNSERVED_SECONDS", 0)
    run = cluster.client.trigger(flow)
    cluster.sql(f"ALTER ROLE {own_login.namespace} SET default_transaction_read_only = on")
    with Client(own_login) as client, pytest.raises(Unavailable, match=r"waiting in Kafka.*takes no writes"):
        client.get(run)
    with Client(own_login) as client, pytest.raises(Unavailable, match=r"still queued.*takes no writes"):
        client.wait(client.trigger("idle"), timeout=0.1)


def test_properties_that_cannot_work_are_left_out_and_named(servers, tmp_path):
    properties = {
        "partition.assignment.strategy": "cooperative-sticky",
        "group.protocol": "consumer",
        "group.instance.id": "one",
        "transactional.id": "one",
    }
    flow = Workflow("flow", input=int, owner="tests", respond_within="1h")

    @flow.task()
    def double(input: int) -> int:
        return 2 * input

    with namespace_on(servers, librdkafka=properties) as settings, Cluster(settings, tmp_path) as cluster:
        assert cluster.serve(flow).run(flow, 2, timeout=60) == {"double": 4}
        said = [each.message for each in examine(settings) if (each.check, each.status) == ("settings", "warning")]
        assert len(said) == 4 and "FANFOLD_KAFKA_PARTITION_ASSIGNMENT_STRATEGY is ignored" in said[0]
        scraped = scrape(cluster.database, kafka_metrics(settings, cluster.admin))
        assert firing(tmp_path, scraped) == {"FanfoldKafkaSettingIgnored"}


def test_a_lone_broker_syncs_what_cannot_be_sent_again(cluster):
    names = cluster.names
    cluster.admin.provision([*consumer_topics(cluster.settings, "mine"), event_topic(cluster.settings, "mine")])
    synced = [names.triggers, names.signals, names.commands, names.events("mine")]
    topics = [ConfigResource("topic", name) for name in (*synced, names.results, names.work("mine"))]
    answers = cluster.admin.client.describe_configs(topics)
    assert [each.name for each in topics if answers[each].result()["flush.messages"].value == "1"] == synced
