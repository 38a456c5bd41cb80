"""Breaks and mends topics as an administrator might, and looks at what Fanfold says about it."""

from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType
from harness import until

from fanfold import Retry, Workflow
from fanfold.doctor.checks import examine
from fanfold_topics.admin import Topic

OWNED = {"owner": "team", "respond_within": "1h"}
KAFKAS_LIMIT = 1_048_588


def configure(cluster, topic, name, value):
    entry = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=[entry])
    cluster.admin.client.incremental_alter_configs([resource])[resource].result()

    def has_taken_effect():
        asked = ConfigResource(ResourceType.TOPIC, topic)
        return cluster.admin.client.describe_configs([asked])[asked].result()[name].value == str(value)

    until(has_taken_effect)


def limit_records(cluster, topic, size=KAFKAS_LIMIT):
    configure(cluster, topic, "max.message.bytes", size)


def delete(cluster, *topics):
    """Returns what makes them again."""
    counts = cluster.admin.partition_counts()
    for deletion in cluster.admin.client.delete_topics(list(topics)).values():
        deletion.result()
    until(lambda: not cluster.admin.partition_counts().keys() & set(topics))
    return lambda: cluster.admin.provision(Topic(name, counts[name], None) for name in topics)


def bystander():
    """It ends only if a timer and a retry fire."""
    flow = Workflow("bystander", input=int, **OWNED)
    flow.wait("nap", timeout="50ms")

    @flow.task(after="nap", retry=Retry(backoff="50ms"))
    def second_try(ctx, input: int) -> int:
        if ctx.attempt == 1:
            raise ValueError("not yet")
        return input

    return flow


def faults_found(cluster):
    """The doctor's words for each."""
    return [one.message for one in examine(cluster.settings) if (one.check, one.status) == ("faults", "problem")]


def shown_faults(cluster):
    """The codes of their causes."""
    sql = "SELECT cause::jsonb ->> 'code' AS code FROM ns.faults WHERE expires_at > ns.now()"
    return {row["code"] for row in cluster.sql(sql)}
