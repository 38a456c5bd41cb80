"""Each kind of work wakes a consumer that has no worker, and nothing else keeps one."""

import json
import re
import threading
from types import SimpleNamespace

import confluent_kafka
import pytest
from alert_rules import firing
from batch_server import BatchServer
from deferred_cases import Case, make_workflows
from harness import kafka_config, until
from pydantic import BaseModel, field_validator
from version_flows import OWNED, quotes, version_of

from fanfold import Consumer, Retry, Workflow, effect
from fanfold.monitoring.prometheus import scrape
from fanfold.monitoring.scaler import scale
from fanfold.workflow.loader import app_of
from fanfold_consumers.worker.service import Worker
from fanfold_orchestrator.core.rules import free_retries
from fanfold_topics.admin import Topic


def wanted(cluster, query=""):
    status, text = scale(cluster.database, query)
    assert status == 200, text
    return json.loads(text)["replicas"]


def reaches(cluster, replicas, query=""):
    until(lambda: wanted(cluster, query) == replicas)


def backlog(cluster, name):
    """The stats, the metrics and the scaler must agree on it."""
    [stats] = [it.backlog for it in cluster.client.stats().consumers if it.name == name]
    [line] = [it for it in scrape(cluster.database).splitlines() if "_backlog{" in it and f'consumer="{name}"' in it]
    figures = {stats, int(line.split()[-1]), json.loads(scale(cluster.database, "")[1])["consumers"][name]["backlog"]}
    return figures.pop() if len(figures) == 1 else figures


def deployed(cluster, *flows):
    cluster.client.deploy(list(flows))
    cluster.orchestrator()
    assert wanted(cluster) == 0
    return cluster.client


def works_off(cluster, flow, is_done):
    """A worker is asked for, does the work, and is let go."""
    reaches(cluster, 1)
    worker = cluster.worker(flow)
    until(is_done)
    reaches(cluster, 0)
    worker.stop()


def gated(slots=2, partitions=4, **options):
    flow, gate, began = Workflow("gated", input=list[int], **OWNED), threading.Event(), []

    @flow.fanout(over="input", consumer=Consumer("gates", slots=slots, partitions=partitions), **options)
    def each(number: int) -> int:
        began.append(number)
        assert gate.wait(120)
        return number

    return flow, gate, began


def test_a_job_wakes_one_worker_and_then_as_many_as_it_can_use(cluster):
    flow, gate, began = gated()
    client = deployed(cluster, flow)
    client.trigger("gated", list(range(1000)), run_id="r")
    until(lambda: backlog(cluster, "gates") == 1000)
    assert [wanted(cluster, query) for query in ("", "consumer=gated", "calls_per_process=400")] == [1, 0, 3]
    cluster.worker(flow)
    until(lambda: began)
    assert [wanted(cluster, query) for query in ("", "processes=2", "processes=3")] == [4, 2, 1]
    client.cancel("r")
    gate.set()
    reaches(cluster, 0)


def test_a_concurrency_limit_bounds_the_workers_and_a_running_step_keeps_one(cluster):
    flow, gate, began = gated(concurrency=3)
    client = deployed(cluster, flow)
    client.trigger("gated", list(range(100)), run_id="r")
    cluster.worker(flow)
    until(lambda: len(began) == 2)
    assert (backlog(cluster, "gates"), wanted(cluster)) == (100, 2)
    client.pause_consumer("gates")
    assert wanted(cluster) == 1
    gate.set()
    reaches(cluster, 0)
    assert backlog(cluster, "gates") > 90
    client.pause("r")
    client.resume_consumer("gates")
    reaches(cluster, 0)
    until(lambda: backlog(cluster, "gates") == 0)
    client.resume("r")
    assert client.wait("r", until=["succeeded"]).node("each").retries == 0


def test_a_deadline_does_not_run_while_there_is_no_worker(cluster):
    flow, gate, _ = gated(deadline="8s", retry=Retry(attempts=1))
    client = deployed(cluster, flow)
    client.trigger("gated", [1], run_id="waits")
    # A timer that falls due later has fired, so the orchestrator has had its chance.
    clock = Workflow("clock", **OWNED)
    clock.wait("nap", timeout="10s")
    reaches(cluster, 1)
    client.wait(client.trigger(clock))
    assert client.get("waits").status == "running"
    gate.set()
    cluster.worker(flow)
    assert client.wait("waits").status == "succeeded"
    gate.clear()
    client.wait(client.trigger("gated", [2], run_id="overruns"))
    gate.set()
    assert [letter.reason for letter in client.letters()] == ["deadline"]


def test_a_timer_a_retry_a_redrive_an_admission_and_an_undo_each_wake_it(cluster):
    class Answer(BaseModel):
        text: str

        @field_validator("text")
        @classmethod
        def tidy(cls, text):
            return text.strip()

    flow, calls = Workflow("order", **OWNED), []

    @effect()
    def charge() -> None:
        calls.append("charge")

    @charge.undo
    def refund() -> None:
        calls.append("refund")

    flow.wait("nap", timeout="4s")

    @flow.task(after="nap", effects=[charge], retry=Retry(attempts=2, backoff="12s"))
    def pay() -> None:
        calls.append("pay")
        if calls.count("pay") < 3:
            raise RuntimeError("not yet")
        charge()

    flow.wait("ask", payload=Answer, after=pay)
    flow.wait("end", payload=str, after="ask")

    client = deployed(cluster, flow)
    client.wait(client.trigger("order", run_id="r"), until=["waiting"])
    assert wanted(cluster) == 0
    works_off(cluster, flow, lambda: calls == ["pay"])
    assert calls == ["pay"]
    works_off(cluster, flow, lambda: client.get("r").status == "blocked")
    client.redrive(run_id="r")
    works_off(cluster, flow, lambda: "charge" in calls)
    cluster.produce(cluster.names.signals, b'{"run_id": "r", "node": "ask", "payload": {"text": " yes "}}')
    works_off(cluster, flow, lambda: client.get("r").node("ask").succeeded)
    client.cancel("r", undo=True)
    works_off(cluster, flow, lambda: client.get("r").status == "cancelled")
    assert calls == ["pay"] * 3 + ["charge", "refund"]


def subscriber(cluster, **options):
    topic, handled = f"{cluster.settings.namespace}.orders", []
    cluster.admin.provision([Topic(topic, 2, None)])
    orders = Consumer("orders", **OWNED)

    @orders.subscribe(topic, **options)
    def note(order: int) -> None:
        handled.append(order)

    return orders, topic, handled


def test_a_subscribers_unread_records_and_its_replay_wake_it(cluster):
    orders, topic, handled = subscriber(cluster, start="latest")
    cluster.produce(topic, b"-1")
    client = deployed(cluster, orders)
    for number in range(5):
        cluster.produce(topic, b"%d" % number)
    until(lambda: backlog(cluster, "orders") == 5)
    client.pause_consumer("orders")
    assert wanted(cluster) == 0
    client.resume_consumer("orders")
    works_off(cluster, orders, lambda: len(handled) == 5)
    assert client.replay("orders", "earliest").records == 6
    until(lambda: backlog(cluster, "orders") == 6)
    works_off(cluster, orders, lambda: len(handled) == 11)


def test_the_end_of_a_kafka_transaction_keeps_no_worker(cluster):
    orders, topic, handled = subscriber(cluster)
    deployed(cluster, orders)
    producer = confluent_kafka.Producer({**kafka_config(cluster.settings), "transactional.id": topic})
    producer.init_transactions(30)
    for end in (producer.commit_transaction, producer.abort_transaction):
        producer.begin_transaction()
        producer.produce(topic, b"1")
        producer.flush(30)
        end(30)
        until(lambda: backlog(cluster, "orders") == 2)  # the record and the marker
        works_off(cluster, orders, lambda: handled == [1])


def test_a_topic_that_cannot_be_seen_keeps_one_worker(cluster):
    orders, topic, _ = subscriber(cluster)
    deployed(cluster, orders)
    cluster.admin.client.delete_topics([topic])[topic].result()
    reaches(cluster, 1)
    assert backlog(cluster, "orders") == 0


def test_a_replay_wakes_it_and_keeps_it_until_the_last_step_has_run(cluster):
    flow, gate, began = gated()
    client = deployed(cluster, flow)
    gate.set()
    client.trigger("gated", [1, 2], run_id="r")
    works_off(cluster, flow, lambda: client.get("r").status == "succeeded")
    gate.clear()
    client.replay("gates", "earliest")
    reaches(cluster, 1)
    cluster.worker(flow)
    until(lambda: len(began) == 4 and not cluster.sql("SELECT 1 FROM ns.unread_records"))
    until(lambda: backlog(cluster, "gates") == 2)
    assert wanted(cluster) == 1
    gate.set()
    reaches(cluster, 0)


@pytest.mark.parametrize("ending", ["succeeded", "cancelled"])
def test_a_deferred_batch_keeps_one_worker_and_gets_another_if_that_goes(cluster, ending):
    flows = make_workflows()
    client = deployed(cluster, *flows)
    with BatchServer() as provider:
        provider.seconds = None
        worker, case = cluster.worker(*flows), Case(cluster, provider, "openai")
        case.start().running_job()
        assert (backlog(cluster, "deferring.ask"), wanted(cluster, "consumer=deferring.ask")) == (0, 1)
        assert wanted(cluster, "consumer=plain.ask") == 0
        worker.stop()
        if ending == "cancelled":
            client.cancel(case.run)
        until(lambda: backlog(cluster, "deferring.ask") == 1)
        assert wanted(cluster) == 1
        provider.seconds = 0
        cluster.worker(*flows)
        assert case.end(ending).node("ask").retries == 0
        until(lambda: not cluster.sql("SELECT 1 FROM ns.model_batches WHERE ended_at IS NULL"))
        reaches(cluster, 0)
        assert provider.sizes == [4]


def test_older_workers_are_wanted_only_for_what_the_current_code_cannot_serve(cluster):
    old, new = quotes("total"), quotes("amount")
    client, older = deployed(cluster, old), f"version={version_of(old)}"
    client.trigger("quotes", [1, 2], run_id="r")
    reaches(cluster, 1)
    client.deploy(new)
    assert (wanted(cluster), wanted(cluster, older)) == (1, 0)  # the first node has not changed
    worker = cluster.worker(new)
    until(lambda: (wanted(cluster), wanted(cluster, older)) == (0, 1))
    worker.stop()
    client.signal("r", "accept", "yes")
    assert (wanted(cluster), wanted(cluster, f"{older}&consumer=pricers")) == (0, 1)
    cluster.worker(old)
    assert client.wait("r").status == "succeeded"
    assert (client.output("r", "bill"), wanted(cluster, older)) == (30, 0)


def test_a_step_that_no_worker_fits_still_waits_however_often_others_wake(cluster, monkeypatch):
    monkeypatch.setattr(free_retries, "MOST_IN_A_ROW", 2)
    old, new = quotes("total"), quotes("amount")
    client = deployed(cluster, old)
    cluster.worker(old, consumers=["quotes"])
    client.trigger("quotes", [1], run_id="r")
    client.deploy(new)

    def is_sent():
        return any(node.running for node in client.get("r").nodes if node.node == "price")

    for _ in range(4):
        until(is_sent)
        worker = cluster.worker(new, consumers=["pricers"])
        until(lambda: not is_sent())
        worker.stop()
    client.signal("r", "accept", "yes")
    cluster.worker(old)
    assert client.wait("r").status == "succeeded"


def test_a_refresh_wakes_a_worker_and_still_runs_only_what_changed(cluster):
    flow = Workflow("daily", input=list[str], **OWNED)
    ran = SimpleNamespace(_words=[], _more=[])  # names with an underscore are left out of the app's code

    @flow.task()
    def listing(input: list[str]) -> list[str]:
        return [*input, *ran._more]

    @flow.fanout(over=listing, skip_unchanged=True)
    def shout(word: str) -> str:
        ran._words.append(word)
        return word.upper()

    client = deployed(cluster, flow)
    client.trigger("daily", ["a", "b"], run_id="r")
    works_off(cluster, flow, lambda: client.get("r").status == "succeeded")
    ran._more.append("c")
    cluster.worker(flow, consumers=["daily"])
    generation = client.refresh("r")
    until(lambda: backlog(cluster, "daily.shout") == 3)
    assert wanted(cluster, "consumer=daily.shout") == 1
    cluster.worker(flow)
    assert client.wait("r", generation=generation).node("shout").unchanged == 2
    assert sorted(ran._words) == ["a", "b", "c"]


def test_a_trials_steps_wake_nobody_while_its_own_worker_is_there(cluster):
    flow, gate, began = gated()
    client = deployed(cluster, flow)
    trier = cluster._start(Worker(app_of(flow), cluster.settings, registrant="guest", trier="ada"))
    until(trier.service.ready.is_set)
    client.trigger(flow, [1], labels=trier.service.labels)
    until(lambda: began)
    assert wanted(cluster) == 0
    trier.stop()
    reaches(cluster, 1)
    gate.set()


def test_workers_beyond_the_partitions_raise_an_alert(cluster, tmp_path):
    flow, _, _ = gated(partitions=1)
    deployed(cluster, flow)
    whole = cluster.worker(flow)
    cluster.worker(flow, consumers=["gated"])
    assert firing(tmp_path, scrape(cluster.database)) == set()
    whole.stop()
    for _ in range(2):
        cluster.worker(flow, consumers=["gates"])
    until(lambda: re.search('idle_workers{.*"gates".*} 1', scrape(cluster.database)))
    assert firing(tmp_path, scrape(cluster.database)) == {"FanfoldWorkersIdle"}


@pytest.mark.parametrize(
    ("query", "status", "said"),
    [
        ("consumer=gate", 404, "Did you mean 'gates'?"),
        ("version=000000000000", 404, "000000000000"),
        ("consumers=gates", 400, "consumers"),
        ("consumer=%00", 400, "consumer"),
        ("processes=0", 400, "processes"),
    ],
)
def test_a_wrong_question_is_an_error_and_never_zero(cluster, query, status, said):
    cluster.client.deploy(gated()[0])
    answer = scale(cluster.database, query)
    assert answer[0] == status and said in json.loads(answer[1])["error"]
