"""An outage of Kafka or Postgres delays work, and never fails it. OUTAGE_SECONDS=60 makes each last a minute."""

import os
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest
from chaos.servers import Servers
from harness import Cluster, namespace_on, until

from fanfold import Consumer, Outputs, Retry, Workflow
from fanfold.client.backend import new_command
from fanfold_schemas.commands import Signal
from fanfold_schemas.errors import Unavailable
from fanfold_schemas.ids import Ids, complete
from fanfold_topics.admin import Admin, Topic
from fanfold_topics.records import command_record

DEADLINE = 5
OUTAGE_SECONDS = float(os.environ.get("OUTAGE_SECONDS", DEADLINE + 1))
SLOTS, ITEMS = 8, 9


@pytest.fixture(scope="module")
def own_servers(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("outages"), brokers=1) as servers:
        yield servers


@pytest.fixture
def cluster(own_servers, tmp_path):
    with namespace_on(own_servers.endpoints) as settings, Cluster(settings, tmp_path) as cluster:
        yield cluster


def hurried(calls, go):
    """With one attempt each, so that any attempt which an outage used would be a dead letter."""
    flow = Workflow("hurried", input=list[int], owner="team", respond_within="1h")

    @flow.fanout(over="input", consumer=Consumer("few", slots=SLOTS), deadline=DEADLINE, retry=Retry(attempts=1))
    def double(number: int) -> int:
        calls[number] += 1
        go.wait()
        return 2 * number

    @flow.task()
    def total(double: Outputs[int]) -> int:
        return sum(double)

    return flow


def lasting(began, end):
    """Its step spans the outage, in which its worker may miss every heartbeat."""
    flow = Workflow("lasting", owner="team", respond_within="1h")

    @flow.task()
    def last() -> bool:
        began.set()
        return end.wait()

    return flow


def asking():
    flow = Workflow("asking", owner="team", respond_within="1h")
    flow.wait("answer", payload=str, timeout=DEADLINE)
    return flow


@pytest.mark.slow
@pytest.mark.parametrize("replaced", [False, True], ids=["same orchestrator", "new orchestrator"])
@pytest.mark.parametrize("server", ["kafka", "postgres"])
def test_no_attempt_is_used_and_no_timely_result_goes_stale(own_servers, cluster, server, replaced):
    calls, go, client = Counter(), threading.Event(), cluster.client
    began, end = threading.Event(), threading.Event()
    victim = own_servers.postgres if server == "postgres" else own_servers.brokers[0]
    orchestrator = cluster.orchestrator()
    cluster.worker(hurried(calls, go), lasting(began, end), asking())
    cluster.callback(go.set)
    cluster.callback(end.set)
    until(lambda: cluster.sql("SELECT id FROM ns.workers WHERE serving #> '{few,partitions}' <> '[]'"))
    long_run = client.trigger("lasting")
    assert began.wait(30)
    question = client.trigger("asking")
    client.wait(question, until="waiting", timeout=30)
    run = client.trigger("hurried", list(range(ITEMS)))
    until(lambda: len(calls) == SLOTS)
    answer = new_command(Signal(run_id=question, node="answer", payload='"yes"'), "someone")
    answer = command_record(cluster.names, answer, complete(Ids(question, "", ""), answer.id))

    if replaced:
        orchestrator.stop()
    if server == "kafka":
        cluster.producer.deliver([answer], timeout=30)
    victim.stop()
    try:
        if server == "postgres":
            cluster.producer.deliver([answer], timeout=30)
        go.set()
        time.sleep(OUTAGE_SECONDS)
    finally:
        victim.start()
    if replaced:
        cluster.orchestrator()

    assert client.wait(run, timeout=60).status == "succeeded"
    assert client.output(run) == {"total": ITEMS * (ITEMS - 1)}
    assert calls == Counter(range(ITEMS))
    assert client.wait(question, timeout=60).status == "succeeded"
    assert client.output(question) == {"answer": "yes"}
    end.set()
    assert client.wait(long_run, timeout=60).status == "succeeded"
    assert cluster.sql("SELECT outcome, error FROM ns.attempts") == []
    assert cluster.sql("SELECT error FROM ns.letters") == []


@pytest.mark.slow
def test_offsets_can_be_read_and_moved_after_an_outage_in_which_that_failed(own_servers, cluster):
    admin, [broker] = Admin(cluster.settings, timeout=0.5), own_servers.brokers
    place, group = (cluster.names.results, 0), cluster.names.group("looked_at")

    def works(offset):
        with suppress(Unavailable):
            admin.move(group, {place: offset})
            return admin.committed(group, [place]) == {place: offset} and admin.member_count(group) == 0

    until(lambda: works(1))
    broker.stop()
    try:
        for ask, *arguments in [(admin.move, {place: 1}), (admin.committed, [place]), (admin.member_count,)]:
            with pytest.raises(Unavailable):
                ask(group, *arguments)
    finally:
        broker.start()
    until(lambda: works(2))

    # Made again, a topic has another leader epoch, as after an election that cut no connection.
    def has_an_end():
        with suppress(Unavailable):
            return admin.end_offsets([place]) == {place: 0}

    until(has_an_end)
    until(lambda: cluster.admin.partition_counts().get(place[0]))
    cluster.admin.client.delete_topics([place[0]])[place[0]].result()
    until(lambda: place[0] not in cluster.admin.partition_counts())
    cluster.admin.provision([Topic(place[0], 1, None)])
    until(has_an_end, 20)
