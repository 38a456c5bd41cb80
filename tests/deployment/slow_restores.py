"""What a recovery does with each kind of thing that a restore can lose."""

import itertools
import secrets
from pathlib import Path

import backups
import pytest
from harness import until
from restored_shop import OWN, Shop, is_recovered, recover

from fanfold import END, Consumer, Event, Workflow
from fanfold.doctor.checks import examine
from fanfold_topics.admin import consumer_topics
from fanfold_topics.names import ORCHESTRATOR


@pytest.fixture
def shop():
    return Shop()


def go_back(cluster, services):
    for service in services:
        service.stop()
    backups.restore(cluster)


def serve(cluster, *app):
    return [cluster.orchestrator(), cluster.worker(*app)]


def assert_nothing_repeated(shop):
    assert set(shop.charges.values()) == {1} and {len(keys) for keys in shop.keys.values()} == {1}


def test_the_documented_commands_recover_twice_from_one_backup(cluster, shop):
    flow = shop.flow()
    services = serve(cluster, flow)
    cluster.client.run(flow, ["old"], timeout=60)
    backups.back_up(cluster)
    refused = cluster.cli("recover")
    assert refused.returncode == 1 and "fanfold recover --since=TIME" in refused.stderr
    runs = []
    for name in ("first", "second"):
        runs.append(cluster.client.trigger(flow, [name], run_id=name))
        shop.settle(cluster, *runs)
        go_back(cluster, services)
        doctor = cluster.cli("doctor")
        assert doctor.returncode == 1 and "fanfold recover" in doctor.stdout
        as_worker = cluster.env | {"FANFOLD_DATABASE_URL": cluster.env["FANFOLD_WORKER_DATABASE_URL"]}
        assert "Only the database's owner" in cluster.cli("recover", env=as_worker).stderr
        assert "may have run since the backup" in cluster.cli("recover").stdout
        services = serve(cluster, flow)
        assert shop.settle(cluster, *runs) == set(runs)
    assert_nothing_repeated(shop)


def test_real_services_wait_for_the_recovery_and_a_large_input_can_be_sent_again(cluster):
    app, large = Path(__file__).parents[1] / "apps/restored.py", "large".ljust(10) + secrets.token_hex(500_000)
    assert cluster.cli("migrate", app).returncode == 0
    backups.back_up(cluster)
    services = [cluster.spawn("orchestrator"), cluster.spawn("worker", app)]
    cluster.client.run("pay", "small", run_id="small", timeout=90)
    cluster.client.run("pay", large, run_id="large", timeout=90)
    for service in services:
        service.terminate()
        service.wait(60)
    backups.restore(cluster)

    services = [cluster.spawn("orchestrator"), cluster.spawn("worker", app)]
    until(lambda: not is_recovered(cluster))
    assert cluster.cli("recover").returncode == 0
    until(lambda: is_recovered(cluster))
    assert [letter.run_id for letter in cluster.client.letters()] == ["large"]
    cluster.client.trigger("pay", large, run_id="large")
    for run in ("small", "large"):
        blocked = cluster.client.wait(run, until=("blocked", "succeeded"), timeout=90)
        assert "Postgres was restored, and it may have been made" in blocked.why
    assert (cluster.folder / "charges.txt").read_text().split() == ["small", "large"]
    assert [service.poll() for service in services] == [None, None]


def test_child_runs_are_started_once_and_keep_their_keys(cluster, shop):
    child, parent = Workflow("child", input=str, **OWN), Workflow("parent", input=list[str], **OWN)

    @child.task(effects=shop.effects)
    def pay(input: str) -> None:
        shop.serve(input)

    parent.fanout("each", over="input", run=child, concurrency=1)
    services = serve(cluster, parent)
    cluster.client.trigger(parent, ["before", "slow 1", "after", "slow 2", "unsent"], run_id="in flight")
    until(lambda: "slow 1" in shop.entered)
    backups.back_up(cluster)
    shop.gates["slow 1"].set()
    cluster.client.run(parent, ["new 1", "new 2"], run_id="lost", timeout=60)
    until(lambda: "slow 2" in shop.entered)
    services[0].stop()
    shop.gates["slow 2"].set()
    go_back(cluster, services)

    recover(cluster)
    serve(cluster, parent)
    assert shop.settle(cluster, "in flight", "lost") == {"slow 1", "after", "slow 2", "new 1", "new 2"}
    assert len(shop.charges) == 7
    assert_nothing_repeated(shop)
    assert cluster.sql("SELECT max(number) FROM ns.generations") == [{"max": 1}]


def test_a_subscriber_is_in_doubt_about_a_run_that_ends_a_second_time(cluster, shop):
    flow, billing = Workflow("quiet", input=int, **OWN), Consumer("billing", **OWN)

    @flow.task()
    def nothing(input: int) -> None:
        pass

    @billing.subscribe(flow.events("run.succeeded"), effects=shop.effects)
    def bill(event: Event) -> None:
        shop.serve(event.run_id)

    services = serve(cluster, flow, billing)
    backups.back_up(cluster)
    cluster.client.run(flow, 1, run_id="lost", timeout=60)
    until(lambda: shop.charges)
    go_back(cluster, services)

    recover(cluster)
    serve(cluster, flow, billing)
    until(lambda: len(cluster.client.run_ids(workflow="billing.bill")) == 2)
    assert shop.settle(cluster, *cluster.client.run_ids()) == {"lost"}
    assert_nothing_repeated(shop)


def test_an_item_that_comes_back_under_another_key_is_in_doubt_and_a_later_rerun_is_not(cluster, shop):
    flow, drafts = Workflow("varying", input=list[str], **OWN), itertools.count()

    @flow.task()
    def extract(input: list[str]) -> list[str]:
        return [f"{who}: draft {next(drafts)}" for who in input]

    @flow.fanout(over=extract, effects=[shop.charge])
    def pay(line: str) -> None:
        shop.charge(line.partition(":")[0])

    services = serve(cluster, flow)
    backups.back_up(cluster)
    cluster.client.run(flow, ["ann"], run_id="lost", timeout=60)
    go_back(cluster, services)

    recover(cluster)
    serve(cluster, flow)
    assert shop.settle(cluster, "lost") == {"ann"} and shop.charges == {"ann": 1}
    assert cluster.sql("SELECT run_id FROM ns.open_doubts") == []


def test_an_effect_that_the_backup_shows_as_not_made_is_in_doubt(cluster, shop):
    flow = shop.flow()
    services = serve(cluster, flow)
    cluster.client.trigger(flow, ["slow"], run_id="run")
    until(lambda: "slow" in shop.entered)
    shop.gates["slow"].set()
    shop.settle(cluster, "run")
    cluster.sql("UPDATE ns.effects SET state = 'not_made' WHERE name = 'charge'")
    backups.back_up(cluster)
    shop.charges.clear()
    cluster.client.rerun("run")
    until(lambda: shop.charges)
    go_back(cluster, services)

    recover(cluster)
    serve(cluster, flow)
    [letter] = cluster.client.letters()
    assert "rerun was sent after the backup" in letter.error
    cluster.client.rerun("run")
    assert shop.settle(cluster, "run") == {"slow"} and shop.charges == {"slow": 1}


def test_an_answer_stands_only_for_a_question_that_the_backup_holds(cluster):
    flow, drafts = Workflow("asking", input=int, **OWN), itertools.count()

    @flow.task()
    def draft(input: int) -> int:
        return next(drafts)

    flow.wait("review", show=draft, edges={"send": END, "drop": END})
    client, services = cluster.client, serve(cluster, flow)

    def ask(run):
        client.wait(client.trigger(flow, 1, run_id=run), until=("waiting",), timeout=60)

    ask("asked before"), ask("cancelled")
    backups.back_up(cluster)
    ask("asked after")
    for run in ("asked before", "asked after"):
        client.signal(run, "review", "send")
    client.cancel("cancelled")
    go_back(cluster, services)

    recover(cluster)
    serve(cluster, flow)
    client.wait("asked after", until=("waiting",), timeout=60)
    assert [client.get(run).status for run in ("asked before", "cancelled")] == ["succeeded", "cancelled"]
    assert [(letter.run_id, letter.reason) for letter in client.letters()] == [("asked after", "refused")]


def test_a_restore_that_left_no_sign_is_recovered_on_a_persons_word(cluster, shop):
    flow = shop.flow()
    services = serve(cluster, flow)
    backups.back_up(cluster)
    cluster.client.run(flow, ["new"], run_id="lost", timeout=60)
    go_back(cluster, services)
    group = cluster.names.group("orchestrator")
    cluster.admin.client.delete_consumer_groups([group])[group].result()

    assert cluster.cli("recover", "--since", "5m").returncode == 0
    serve(cluster, flow)
    assert shop.settle(cluster, "lost") == {"new"}
    assert_nothing_repeated(shop)


def test_every_live_run_is_in_doubt_if_the_work_topic_is_gone(cluster, shop):
    flow, topic = shop.flow(), cluster.names.work("pay.pay")
    services = serve(cluster, flow)
    backups.back_up(cluster)
    cluster.client.run(flow, ["new"], run_id="lost", timeout=60)
    go_back(cluster, services)
    cluster.admin.client.delete_topics([topic])[topic].result()
    until(lambda: topic not in cluster.admin.partition_counts())

    assert recover(cluster).has_gaps
    cluster.orchestrator()
    cluster.worker(flow)
    assert shop.settle(cluster, "lost") == {"new"}
    assert_nothing_repeated(shop)


def test_a_run_whose_trigger_is_gone_is_named_and_is_in_doubt_when_it_is_sent_again(cluster, shop):
    child, parent = Workflow("child", input=str, **OWN), Workflow("parent", input=list[str], **OWN)
    child.task(name="pay", effects=shop.effects)(lambda input: shop.serve(input))
    parent.task(name="names")(lambda input: input)
    parent.fanout("each", over="names", run=child)
    services, topics = serve(cluster, parent), {cluster.names.triggers, cluster.names.work("child")}
    backups.back_up(cluster)
    cluster.client.run(parent, ["new"], run_id="lost", timeout=60)
    go_back(cluster, services)
    for deletion in cluster.admin.client.delete_topics(list(topics)).values():
        deletion.result()
    until(lambda: topics.isdisjoint(cluster.admin.partition_counts()))
    cluster.admin.provision(consumer_topics(cluster.settings, ORCHESTRATOR))

    assert recover(cluster).has_gaps
    serve(cluster, parent)
    until(lambda: is_recovered(cluster))
    [lost] = [each.cause for each in examine(cluster.settings) if each.cause and each.cause.code == "runs_lost"]
    assert lost.fields["examples"] == ("lost",)
    cluster.client.trigger(parent, ["new"], run_id="lost")
    assert shop.settle(cluster, "lost") == {"new"}
    assert_nothing_repeated(shop)


def test_the_lost_triggers_can_be_dropped_and_a_later_reset_does_not_bring_them_back(cluster, shop):
    flow, admin = shop.flow(), cluster.admin
    services = serve(cluster, flow)
    backups.back_up(cluster)
    cluster.client.run(flow, ["new"], run_id="lost", timeout=60)
    go_back(cluster, services)

    recover(cluster, takes_in=False)
    orchestrator = cluster.orchestrator()
    until(lambda: is_recovered(cluster))
    orchestrator.stop()
    admin.move(cluster.names.group("orchestrator"), admin.first_offsets(admin.places(cluster.names.inbox)))
    serve(cluster, flow)
    for run in map(str, range(6)):  # so that every partition has been read
        cluster.client.run(flow, [run], run_id=run, timeout=60)
    assert "lost" not in cluster.client.run_ids() and cluster.client.letters() == []
