"""What happened under 0.1.0, up to the crash that its fixture preserves. make_0_1_0.py runs this on 0.1.0's code."""

import contextlib
import json
import os
import sys
import tempfile
import threading
from pathlib import Path

from harness import Cluster, until
from outcomes_0_1_0 import APPROVAL, LARGE_TEXT
from pydantic_core import to_jsonable_python
from upgrade_outside import Outside
from upgrade_storage import dump_kafka, dump_postgres, empty_namespace, write_fixture

import fanfold
from fanfold.local import LocalServers

HERE = Path(__file__).resolve().parent
APP = HERE / "app_0_1_0.py"
SECONDS_BACK = int(os.environ["UPGRADE_SECONDS_BACK"])
CLOCK = """CREATE OR REPLACE FUNCTION ns.now() RETURNS float8 LANGUAGE sql VOLATILE
           AS 'SELECT date_part(''epoch'', clock_timestamp()) - {}'"""
REFUSED, REJECTED, DOWN, TIMED_OUT = (403, ""), (422, ""), (503, ""), (504, "")

# The table, and what at least one of its rows must be like.
MUST_HOLD = {
    "runs": [
        *(f"status = '{status}'" for status in ("running", "waiting", "paused", "blocked", "compensating")),
        *(f"status = '{status}'" for status in ("succeeded", "failed", "cancelled")),
        "delivery IS NOT NULL AND status = 'running'",
        "delivery IS NOT NULL AND status = 'blocked'",
    ],
    "generations": [
        "shadow AND ended_at IS NULL",
        "shadow AND ended_at > 0",
        "halt IS NOT NULL",
        "early <> '[]'",
    ],
    "visits": ["data <> id", "carry IS NOT NULL", "cleared", "streaming AND state = 'open'", "state = 'routed'"],
    "items": [
        *(f"state = '{state}'" for state in ("parked", "running", "delayed", "waiting", "held", "failed")),
        *(f"state = '{state}'" for state in ("discarded", "unevaluated", "cancelled")),
    ],
    "letters": [f"class = '{name}' AND closed_at IS NULL" for name in ("poison", "invalid", "exhausted")],
    "effects": [
        f"state = '{state}'"
        for state in ("claimed", "in_doubt", "not_made", "made", "undoing", "manual", "undone", "kept")
    ],
    "model_calls": ["cached", "rejected", "cost IS NULL", "url = ''", "position('[redacted]' IN request) > 0"],
    "blobs": ["part = 1", "keys = ''"],
    "claims": ["NOT done"],
    "consumer_controls": ["paused"],
    "outbox": ["true"],
    "tombstones": ["true"],
}


class TroubledOutside(Outside):
    """Fails or holds up what it is told to, by run and name."""

    def __init__(self):
        super().__init__()
        self.failures, self.once, self.holds, self.held = {}, {}, {}, set()

    def hold(self, run, *names):
        self.holds |= {(run, name): threading.Event() for name in names}

    def release(self, run, *names):
        for name in names:
            self.holds.pop((run, name)).set()

    def await_holds(self):
        until(lambda: self.holds.keys() <= self.held)

    def handle_entry(self, entry):
        place = entry.run, entry.what
        failure = self.once.pop(place, None) or self.failures.get(place)
        if failure and failure != TIMED_OUT:
            return failure
        answer = super().handle_entry(entry)  # whatever times out or is held has happened
        if hold := self.holds.get(place):
            self.held.add(place)
            hold.wait()
        return failure or answer


class History:
    def __init__(self, cluster, outside):
        self.cluster, self.client, self.outside = cluster, cluster.client, outside

    def start(self, run_id, input=None, **options):
        """A run's id begins with its workflow's name."""
        self.client.trigger(run_id.partition("-")[0], {} if input is None else input, run_id=run_id, **options)

    def reach(self, status, run_id, **options):
        assert self.client.wait(run_id, until=[status], timeout=60, **options).status == status

    def run(self, status, run_id, input=None, **options):
        self.start(run_id, input, **options)
        self.reach(status, run_id)

    def rerun(self, status, run_id, **options):
        self.reach(status, run_id, generation=self.client.rerun(run_id, **options))

    def await_wait(self, run_id, node):
        until(lambda: self.client.waits(run_id, node=node))

    def await_log(self, kind, run_id, what, times=1):
        until(lambda: self.outside.count(kind, run_id, what) == times)

    def produce(self, topic, value):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.cluster.produce(f"{self.cluster.settings.namespace}.{topic}", data, partition=0)

    def play(self):
        cluster = self.cluster
        orchestrator = cluster.spawn("orchestrator", env=cluster.env | {"UPGRADE_DIE_PUBLISHING": "shelf-unpublished"})
        self.earlier_editions()
        assert cluster.cli("migrate", APP).returncode == 0
        first_to_die = cluster.spawn("worker", APP, "readers", "billing")
        others = cluster.sql("SELECT name FROM ns.consumers WHERE name NOT IN ('readers', 'billing', 'orchestrator')")
        last_to_die = cluster.spawn("worker", APP, *(consumer["name"] for consumer in others))
        for chapter in (self.digests, self.orders, self.subscribers, self.waits, self.others, self.stray_records):
            chapter()
        self.work_in_flight()

        cluster.kill(first_to_die)
        self.client.tune("digest-flight", concurrency={"read": 5})  # work that no worker reads
        self.run("succeeded", "order-event-unread", {"billed": True})
        until(lambda: not cluster.sql("SELECT 1 AS row FROM ns.outbox"))

        self.start("shelf-unpublished", books("ab"))
        orchestrator.wait(60)
        results = len(cluster.records(cluster.names.results))
        self.outside.release("digest-flight", "tagged 0")  # a result that no orchestrator reads
        until(lambda: len(cluster.records(cluster.names.results)) > results)
        cluster.kill(last_to_die)
        self.unread_commands()

    def earlier_editions(self):
        for edition, run_id in (("first", "quote-renamed"), ("second", "quote-extended")):
            env = self.cluster.env | {"UPGRADE_EDITION": edition}
            assert self.cluster.cli("migrate", f"{APP}:quote", env=env).returncode == 0
            worker = self.cluster.spawn("worker", f"{APP}:quote", env=env)
            self.run("waiting", run_id)
            worker.terminate()
            worker.wait(60)

    def digests(self):
        outside = self.outside
        outside.once["digest-done", "plain page 1"] = (200, "garbled")
        self.run("succeeded", "digest-done", labels={"team": "legal"}, priority=3, budget="100usd")
        self.run("succeeded", "digest-redacted", {"tool_input": {"authorization": "form 27b"}})
        for run_id in ("digest-rerun", "digest-shadowed"):
            self.run("succeeded", run_id)
            self.rerun("succeeded", run_id, set={"style": "terse"}, shadow=True)
        self.rerun("succeeded", "digest-rerun", set={"style": "terse"})
        self.rerun("succeeded", "digest-rerun", start="read", items=["1"])

        outside.failures |= {("digest-letters", "read 0"): DOWN, ("digest-letters", "open 1"): REJECTED}
        self.run("blocked", "digest-letters")
        self.run("blocked", "digest-budget", {"pages": 6}, budget="100 tokens")
        outside.failures["digest-credit", "plain page 2"] = (429, "insufficient_quota")
        self.run("blocked", "digest-credit")

        outside.hold("digest-paused", "read 0", "read 1")
        self.start("digest-paused")
        outside.await_holds()
        self.client.pause("digest-paused")
        outside.release("digest-paused", "read 0", "read 1")
        until(lambda: self.client.get("digest-paused").node("read").succeeded == 2)

    def orders(self):
        outside = self.outside
        for run_id in ("order-done", "order-changed", "order-shortened", "order-kept"):
            self.run("succeeded", run_id)
        self.rerun("blocked", "order-changed", set={"amount": 45})
        self.rerun("blocked", "order-shortened", set={"lines": ["ink"]})
        self.rerun("succeeded", "order-kept", set={"amount": 45, "lines": ["ink"]}, effects="keep")
        outside.failures["order-failed", "confirm"] = DOWN
        self.run("failed", "order-failed")
        for run_id, failure in (("order-doubt", TIMED_OUT), ("order-refused", REFUSED), ("order-cancelled", REFUSED)):
            outside.failures[run_id, "reserve ink"] = failure
            self.run("blocked", run_id)
        self.client.redrive(run_id="order-refused", why="try again")
        until(lambda: self.client.letters(run_id="order-refused"))
        self.client.cancel("order-cancelled", undo=True, by="ada", why="out of ink")
        self.reach("cancelled", "order-cancelled")
        self.run("succeeded", "order-deleted")
        until(lambda: self.client.run_counts(workflow="billing.invoice") == {"succeeded": 6})
        self.client.delete(["order-deleted"])

    def subscribers(self):
        for run_id in ("order-billed", "order-billed-twice"):
            self.run("succeeded", run_id, {"billed": True})
            self.await_log("gate", run_id, "billed")
        self.rerun("succeeded", "order-billed-twice")  # for 0.1.0, its event is a new one
        self.await_log("gate", "order-billed-twice", "billed", times=2)
        self.outside.failures["order-billing-blocked", "invoiced"] = DOWN
        self.run("succeeded", "order-billing-blocked", {"billed": True})
        until(lambda: self.client.letters(consumer="billing"))

        self.produce("payments", 5)
        self.produce("payments", b"\xffnot JSON")
        until(lambda: self.client.runs(workflow="payments.thank", status="succeeded"))
        until(lambda: self.client.letters(consumer="payments"))
        self.client.pause_consumer("payments")

    def waits(self):
        client = self.client
        for name in ("token", "early", "signal-unread", "cancel-unread", "cancelled", "rejected", "half", "done"):
            self.run("waiting", f"approval-{name}", "a mill")
        for person in ("ada", "bo"):
            client.signal("approval-early", "board", "approve", by=person)
        client.cancel("approval-cancelled")
        client.signal("approval-rejected", "legal", APPROVAL | {"next": "reject"})
        for run_id in ("approval-half", "approval-done"):
            client.signal(run_id, "legal", APPROVAL)
            self.await_wait(run_id, "board")
            client.signal(run_id, "board", "approve", by="ada", id="first vote")
        client.signal("approval-done", "board", "approve", by="bo")
        self.reach("succeeded", "approval-done")
        self.run("waiting", "reminder-due")
        [first] = until(lambda: client.runs(workflow="patrol", status="waiting"))
        client.signal(first.id, "sighting", "a fox")
        until(lambda: client.run_counts(workflow="patrol") == {"waiting": 1, "succeeded": 1})

    def others(self):
        client, outside = self.client, self.outside
        self.run("succeeded", "essay-done")
        self.run("succeeded", "mailroom-done")
        self.run("succeeded", "archive-done", LARGE_TEXT)
        until(lambda: client.runs(labels={"caused_by": "archive-done"}, status="succeeded"))
        self.run("succeeded", "shelf-done", books("ab"))
        self.rerun("succeeded", "shelf-done", start="books.blurb", items=["a"])
        outside.failures["shelf-blocked/books/b", "blurb"] = DOWN
        self.run("blocked", "shelf-blocked", books("ab"))
        outside.failures["campaign-tolerated", "meet bo"] = REJECTED
        self.run("succeeded", "campaign-tolerated", recipients("tolerated"))
        names = ("ada", "bo", "cy", "di")
        outside.failures |= {("campaign-triaged", f"meet {name}"): REJECTED for name in names}
        self.run("blocked", "campaign-triaged", recipients("triaged", names))
        letters = {letter.key: letter.id for letter in client.letters(run_id="campaign-triaged")}
        client.discard([letters["ada"]], why="moved away")
        client.resolve([letters["bo"]], output="by phone")
        client.resolve([letters["cy"]], input={"tenant": "triaged", "name": "cyril"})
        self.reach("succeeded", "campaign-triaged")

    def stray_records(self):
        before = len(self.client.letters())
        self.produce("results", b"\xffnot an envelope")
        self.produce("work.office", b"\xffnot an envelope")
        self.produce("signals", {"run_id": "approval-done", "node": "legal", "payload": APPROVAL})
        self.produce("triggers", {"workflow": "digest", "run_id": "refused", "input": "no job"})
        until(lambda: len(self.client.letters()) == before + 4)

    def work_in_flight(self):
        outside = self.outside
        self.run("succeeded", "digest-shadowing")
        outside.hold("digest-shadowing", "read 1")
        self.client.rerun("digest-shadowing", set={"style": "terse"}, shadow=True)
        outside.failures["order-undoing", "confirm"] = DOWN
        outside.failures["campaign-backoff", "meet bo"] = DOWN
        self.start("campaign-backoff", recipients("backoff"))
        outside.hold("shelf-flight/books/b", "blurb")
        outside.hold("shelf-flight/books/c", "blurb")
        for run_id, input, holds in (
            ("digest-flight", {"pages": 8}, ["read 2", "read 3", "tagged 0", "tagged 1", "score 4"]),
            ("order-reserving", {}, ["reserve ink"]),
            ("order-charging", {}, ["charge 30"]),
            ("order-undoing", {}, ["undo <charge 30>"]),
            ("order-billing", {"billed": True}, ["invoiced"]),
            ("campaign-parked", recipients("busy"), ["meet ada"]),
            ("essay-flight", {}, ["lap 2"]),
            (
                "mailroom-flight",
                {},
                ["filed Payment", "filed Scan", "filed Note", "filed Approve", "filed b'aGVsbG8='"],
            ),
            ("archive-flight", LARGE_TEXT, ["double 400"]),
            ("shelf-flight", books("abcd"), []),
        ):
            outside.hold(run_id, *holds)
            self.start(run_id, input)
        outside.await_holds()
        self.start("campaign-behind", recipients("busy"))
        until(
            lambda: self.cluster.sql("SELECT 1 AS row FROM ns.visits WHERE run_id = 'campaign-behind' AND parked = 3")
        )
        until(lambda: self.client.get("campaign-backoff").node("greet").delayed)
        until(lambda: self.client.get("mailroom-flight").node("sort_blob").succeeded == 3)

    def unread_commands(self):
        self.start("digest-unread")
        self.produce("triggers", {"workflow": "order", "run_id": "order-unread", "input": {}})
        self.produce("signals", {"run_id": "approval-signal-unread", "node": "legal", "payload": APPROVAL})
        self.produce("payments", 6)
        with fanfold.Client(self.cluster.settings, patience=1) as client, contextlib.suppress(fanfold.Unavailable):
            client.cancel("approval-cancel-unread")


def books(titles):
    return [{"title": title} for title in titles]


def recipients(tenant, names=("ada", "bo", "cy")):
    return [{"tenant": tenant, "name": name} for name in names]


def readings(cluster):
    """All that the client says of each run, as the method's name, its arguments and its result."""
    found = []

    def read(method, *arguments, **options):
        result = getattr(cluster.client, method)(*arguments, **options)
        found.append([method, arguments, options, to_jsonable_python(result)])
        return result

    for row in cluster.sql("SELECT id FROM ns.runs ORDER BY id"):
        run = read("get", run_id := row["id"])
        read("effects", run_id)
        read("waits", run_id)
        for generation in run.generations:
            at = {"generation": generation.number}
            read("run_input", run_id, **at)
            if generation.status == "succeeded":
                read("output", run_id, **at)
            if generation.base and generation.ended_at:
                read("diff", run_id, generation.base, generation.number)
            visits = [visit for visit in cluster.client.get(run_id, **at).nodes if not visit.node.startswith("@")]
            for visit in visits:
                if visit.state == "succeeded" and not visit.cleared:
                    read("output", run_id, visit.node, **at)
                if visit.number:
                    for item in read("items", run_id, visit.node, visit=visit.number, limit=2000, **at)[:8]:
                        if run.ended_at and generation.number == run.generation:
                            read("item", run_id, visit.node, item.key, visit=visit.number)
    for letter in read("letters", closed=None):
        read("letter", letter.id)
    read("runs")
    read("run_counts")
    read("stats")
    return found


def check(cluster, fixture):
    wanted = [f"{table} WHERE {condition}" for table, conditions in MUST_HOLD.items() for condition in conditions]
    missing = [rows for rows in wanted if not cluster.sql(f"SELECT 1 AS row FROM ns.{rows}")]
    assert not missing, missing
    unread = {
        topic.partition(".")[2]
        for topic, partitions in fixture["topics"].items()
        for offsets in fixture["groups"].values()
        if 0 < sum(offset for name, _, offset in offsets if name == topic) < sum(map(len, partitions))
    }
    assert unread >= {"triggers", "signals", "commands", "results", "work.readers", "events.order", "payments"}, unread
    text = json.dumps(fixture)
    for path in map(str, (HERE, Path.cwd(), Path.home(), sys.prefix, sys.base_prefix)):
        assert f"{path}/" not in text and path.encode().hex() not in text, f"The fixture names {path}"


def main():
    assert Path(fanfold.__file__).resolve().is_relative_to(Path.cwd()), "Run make_0_1_0.py"
    endpoints = LocalServers().start()
    with contextlib.ExitStack() as stack:
        namespace = stack.enter_context(empty_namespace(endpoints))
        outside = stack.enter_context(TroubledOutside())
        options = {"owner": "platform", "respond_within": "1h", "partitions": 2, "worker_timeout": 60}
        settings = fanfold.Settings(**vars(endpoints), namespace=namespace, **options)
        cluster = stack.enter_context(Cluster(settings, stack.enter_context(tempfile.TemporaryDirectory())))
        cluster.env |= outside.environment()
        assert cluster.cli("migrate").returncode == 0
        cluster.sql(CLOCK.format(SECONDS_BACK))
        History(cluster, outside).play()
        cluster.sql(CLOCK.format(0))
        migrations = sorted(Path("schemas/fanfold_schemas/migrations").iterdir())
        fixture = {
            "namespace": namespace,
            "migrations": {path.name: path.read_text("utf-8") for path in migrations},
            **dump_postgres(endpoints, namespace),
            **dump_kafka(endpoints, namespace),
            "outside": outside.log,
            "readings": readings(cluster),
        }
        for record in (record for topic in fixture["topics"].values() for records in topic for record in records):
            record["timestamp"] -= 1000 * SECONDS_BACK  # librdkafka has a clock of its own
        check(cluster, fixture)
    write_fixture(HERE / "fixture_0_1_0.json.xz", fixture)


if __name__ == "__main__":
    main()
