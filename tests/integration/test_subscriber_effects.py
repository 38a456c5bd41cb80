"""A subscriber's effects and messages happen once for each subject, through reruns, replays, deletions and renames."""

import contextlib
from collections import defaultdict

import pytest
from harness import Cluster, namespace_on, until

from fanfold import END, Consumer, Context, Event, Workflow, WorkflowError, effect
from fanfold.workflow.loader import app_of
from fanfold_consumers.registration import register

OWNED = {"owner": "team", "respond_within": "1h"}
done = defaultdict(list)
"""By causing run."""

orders = Workflow("orders", input=dict, **OWNED)
audits = Workflow("audits", input=str, **OWNED)


@orders.task(max_visits=2)
def order(input: dict) -> dict:
    return input


@orders.decision(edges={"again": "order", "done": END})
def check(order: dict, ctx: Context) -> str:
    return "again" if order.get("twice") and ctx.visit == 1 else "done"


@audits.task()
def audit(input: str) -> None:
    done[input].append("audit")


@effect
def invoice(amount: int, ctx: Context) -> None:
    done[ctx.run_id].append(f"invoice {amount}")


@invoice.undo
def credit(amount: int, ctx: Context) -> None:
    done[ctx.run_id].append(f"credit {amount}")


@effect(keep="It is a note")
def note(text: str, ctx: Context) -> None:
    done[ctx.run_id].append(text)


@note.update
def amend(text: str, ctx: Context) -> None:
    done[ctx.run_id].append(f"amend to {text}")


def bill(event: Event[dict], ctx: Context) -> None:
    wanted = event.payload
    if wanted.get("amount"):
        invoice(wanted["amount"])
    if "note" in wanted:
        note(wanted["note"], key=event.run_id)
    if "each" in wanted:
        invoice(0, key=event.id)
    if "audit" in wanted:
        ctx.trigger(audits, event.run_id)


def billing(consumer="billing", name="bill", **options):
    declared = Consumer(consumer, **OWNED)
    declared.subscribe(orders.events("node.succeeded", node=order), name=name, effects=[invoice, note], **options)(bill)
    return declared


class Desk:
    def __init__(self, cluster):
        self.cluster, self.client = cluster, cluster.client

    def deliveries(self, run):
        sql = "SELECT id, status, generation FROM ns.runs WHERE delivery ->> 'cause' = %s ORDER BY created_at"
        return self.cluster.sql(sql, run)

    def latest(self, run, count, status="succeeded"):
        """The id of the run's latest delivery, once it has this many."""
        until(lambda: len(found := self.deliveries(run)) == count and found[-1]["status"] == status)
        return self.deliveries(run)[-1]["id"]

    def start(self, run, **input):
        self.client.run(orders, input, run_id=run, timeout=60)
        return self.latest(run, 2 if input.get("twice") else 1)

    def rerun(self, run, count, status="succeeded", **changes):
        self.client.wait(run, generation=self.client.rerun(run, set=changes), timeout=60)
        return self.latest(run, count, status)

    def delete(self, run):
        self.client.delete([run])
        until(lambda: not self.cluster.sql("SELECT 1 FROM ns.runs WHERE id = %s", run))

    def rows(self, run):
        return self.cluster.sql("SELECT 1 FROM ns.effects WHERE cause = %s", run)


@contextlib.contextmanager
def open_desk(servers, folder):
    with namespace_on(servers, partitions=1, worker_timeout=20) as settings, Cluster(settings, folder) as cluster:
        cluster.orchestrator()
        yield Desk(cluster)


@pytest.fixture(scope="module")
def desk(servers, tmp_path_factory):
    with open_desk(servers, tmp_path_factory.mktemp("billing")) as desk:
        desk.cluster.worker(orders, audits, billing())
        yield desk


def test_a_rerun_repeats_no_effect_or_trigger_but_one_that_is_keyed_by_its_event(desk):
    desk.start("march", amount=5, note="sent", each=True, audit=True)
    desk.rerun("march", 2)
    until(lambda: "audit" in done["march"])
    assert sorted(done["march"]) == ["audit", "invoice 0", "invoice 0", "invoice 5", "sent"]
    assert len(desk.client.runs(workflow="audits", labels={"caused_by": "march"})) == 1
    plans = [(each.node, each.name, each.count) for each in desk.client.plan_rerun("march").effects]
    assert plans == [("billing.bill", "invoice", 3), ("billing.bill", "note", 1)]


def test_each_lap_has_effects_of_its_own(desk):
    desk.start("laps", amount=5, twice=True)
    desk.rerun("laps", 4)
    assert done["laps"] == ["invoice 5"] * 2


def test_changed_arguments_follow_a_reruns_rules_and_a_replay_does_not_turn_them_back(desk):
    desk.start("april", amount=5, note="old")
    blocked = desk.rerun("april", 2, "blocked", amount=7, note="new")
    assert "other arguments" in desk.client.get(blocked).why
    desk.client.resume(blocked, effects="redo")
    desk.latest("april", 2)
    desk.client.replay("billing", "earliest")
    until(lambda: [(each["status"], each["generation"]) for each in desk.deliveries("april")] == [("succeeded", 2)] * 2)
    assert done["april"] == ["invoice 5", "old", "credit 5", "invoice 7", "amend to new"]


def test_an_effect_that_a_later_event_no_longer_makes_is_left_over_and_stays_undone(desk):
    first = desk.start("may", amount=5)
    blocked = desk.rerun("may", 2, "blocked", amount=0)
    assert "no longer makes 1 effect" in desk.client.get(blocked).why
    desk.client.resume(blocked, effects="redo")
    desk.latest("may", 2)
    assert desk.client.wait(first, generation=desk.client.rerun(first), timeout=60).status == "succeeded"
    assert done["may"] == ["invoice 5", "credit 5"]


def test_undoing_a_later_delivery_leaves_what_an_earlier_one_made(desk):
    desk.start("june", amount=5)
    blocked = desk.rerun("june", 2, "blocked", amount=7)
    desk.client.cancel(blocked, undo=True)
    desk.latest("june", 2, "cancelled")
    assert done["june"] == ["invoice 5"]


def test_effects_outlive_their_delivery_for_as_long_as_its_cause_is_kept(desk):
    desk.delete(desk.start("july", amount=5))
    desk.delete(desk.rerun("july", 1))
    assert (done["july"], len(desk.rows("july"))) == (["invoice 5"], 1)
    subjects = "SELECT 1 FROM ns.subjects WHERE tree = 'july'"
    assert desk.cluster.sql(subjects)
    desk.delete("july")
    assert (desk.rows("july"), desk.cluster.sql(subjects)) == ([], [])


def test_a_reruns_event_waits_if_all_record_of_the_earlier_one_has_been_deleted(desk):
    desk.delete(desk.start("august", amount=5))
    desk.client.pause_consumer("billing")
    until(lambda: not desk.cluster.admin.member_count(desk.cluster.names.subscription_group("billing.bill")))
    desk.client.wait("august", generation=desk.client.rerun("august"), timeout=60)
    desk.delete("august")
    desk.client.resume_consumer("billing")
    assert "has been deleted" in desk.client.get(desk.latest("august", 1, "blocked")).why
    assert done["august"] == ["invoice 5"]


def test_a_renamed_subscriber_is_refused_until_it_says_what_it_was_and_then_goes_on_from_there(servers, tmp_path):
    def deploy(consumer):
        register(app_of(orders, audits, consumer), desk.cluster.settings, desk.cluster.database)

    with open_desk(servers, tmp_path) as desk:
        first = desk.cluster.worker(orders, audits, billing())
        desk.start("before", amount=5, audit=True)
        until(lambda: "audit" in done["before"])
        first.stop()
        for renamed in (
            billing(name="charge"),
            billing("accounts", "charge"),
            billing("accounts", formerly="bill.ing"),
        ):
            with pytest.raises(WorkflowError, match=r"formerly='billing\.bill'\. If not, give it new=True"):
                deploy(renamed)

        desk.cluster.worker(orders, audits, billing("accounts", "charge", formerly="billing.bill"))
        desk.start("after", amount=6)
        assert len(desk.deliveries("before")) == 1
        desk.rerun("before", 2)
        desk.client.replay("accounts", "earliest")
        until(lambda: [each["status"] for each in desk.deliveries("before")] == ["succeeded"] * 3)
        assert (done["before"], done["after"]) == (["invoice 5", "audit"], ["invoice 6"])
        assert len(desk.client.runs(workflow="audits")) == 1
        assert desk.cluster.sql("SELECT name FROM ns.subscriptions") == [{"name": "accounts.charge"}]

        with pytest.raises(WorkflowError, match=r"Declare it with formerly='billing\.bill'"):
            deploy(billing("accounts", "charge"))
        deploy(billing("books", new=True))
