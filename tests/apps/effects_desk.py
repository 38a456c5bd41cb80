"""What the effect tests share: one cluster for a module, and short ways to drive the shop."""

import contextlib
from pathlib import Path

import pytest
from apps.effects_receiver import Receiver
from harness import Cluster, namespace_on, until

APP = Path(__file__).parent / "effects_shop.py"


def job(fail=False, **orders):
    """`job(a="book x, charge x")` has one order, a, of two lines."""
    return {"fail": fail, "orders": [order(lines, key) for key, lines in orders.items()]}


def order(lines, key="one"):
    return {"id": key, "do": lines.split(", ") if lines else []}


class Desk:
    def __init__(self, cluster, receiver):
        self.cluster = cluster
        self.receiver = receiver
        self.client = cluster.client

    def run(self, workflow, input, expect="succeeded"):
        return self.reach(self.client.trigger(workflow, input), expect)

    def reach(self, run, status, generation=None):
        view = self.client.wait(run, timeout=60, generation=generation)
        assert view.status == status, view.reason
        return run

    def rerun(self, run, input=None, expect="succeeded", **options):
        """Gives the writes that it caused."""
        before = len(self.receiver.writes)
        self.reach(run, expect, self.client.rerun(run, set=input, **options))
        return self.receiver.writes[before:]

    def resolve(self, run, verdict, result=None):
        [waiting] = until(lambda: self.client.effects(run, needs_person=True))
        self.client.resolve_effect(waiting.id, verdict, result)

    def states(self, run):
        return {f"{each.name} {each.arguments['value']}": each.state for each in self.client.effects(run)}

    def errors(self, run):
        return [letter.error for letter in self.client.letters(run_id=run)]

    def rows(self):
        return sorted(row["value"] for row in self.cluster.sql("SELECT value FROM ns.shop_rows"))

    def reset(self):
        self.receiver.reset()
        self.cluster.sql("DELETE FROM ns.shop_rows")


@contextlib.contextmanager
def open_desk(servers, folder, **settings):
    """With an orchestrator and no worker."""
    with (
        namespace_on(servers, partitions=1, **settings) as settings,
        contextlib.closing(Receiver()) as receiver,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("EFFECTS_RECEIVER", receiver.url)
        patch.setenv("EFFECTS_SCHEMA", settings.namespace)
        with Cluster(settings, folder) as cluster:
            cluster.sql("CREATE TABLE ns.shop_rows (value text)")
            cluster.sql("GRANT SELECT, INSERT, DELETE ON ns.shop_rows TO fanfold_worker")
            cluster.orchestrator()
            yield Desk(cluster, receiver)
