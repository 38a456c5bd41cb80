"""Two ways to drive the shop's workflows, with the same methods: on real servers, and under `simulate`."""

import contextlib
from pathlib import Path

import pytest
from apps import effects_shop
from apps.effects_receiver import Receiver
from harness import Cluster, namespace_on, until

from fanfold.presentation.commands import as_command
from fanfold.testing import simulate

APP = Path(effects_shop.__file__)


def job(fail=False, **orders):
    """`job(a="book x, charge x")` has one order, a, of two lines."""
    return {"fail": fail, "orders": [order(lines, key) for key, lines in orders.items()]}


def order(lines, key="one"):
    return {"id": key, "do": lines.split(", ") if lines else []}


class Shop:
    """What a subclass calls a run is its own affair: a run's id, or a `Simulation`."""

    def run(self, workflow, input, expect="succeeded"):
        return self.reach(self.start(workflow, input), expect)

    def rerun(self, run, input=None, expect="succeeded", **options):
        """Returns the writes that it caused."""
        before = len(self.receiver.writes)
        self.reach(run, expect, self.start_rerun(run, set=input, **options))
        return self.receiver.writes[before:]

    def resolve(self, run, verdict, result=None):
        [waiting] = until(lambda: self.needing_person(run))
        self.resolve_effect(run, waiting.id, verdict, result)

    def states(self, run):
        return {f"{each.name} {each.arguments['value']}": each.state for each in self.effects(run)}


class ServedShop(Shop):
    def __init__(self, cluster, receiver):
        self.cluster, self.client, self.receiver = cluster, cluster.client, receiver

    def start(self, workflow, input):
        return self.client.trigger(workflow, input)

    def start_rerun(self, run, **options):
        return self.client.rerun(run, **options)

    def reach(self, run, status, generation=None):
        view = self.client.wait(run, timeout=60, generation=generation)
        assert view.status == status, view.reason
        return run

    def resume(self, run, **options):
        self.client.resume(run, **options)

    def cancel(self, run, **options):
        self.client.cancel(run, **options)

    def resolve_effect(self, run, effect, verdict, result=None):
        self.client.resolve_effect(effect, verdict, result)

    def correct(self, run, input):
        self.client.resolve(run_id=run, input=input)

    def redrive(self, run):
        self.client.redrive(run_id=run)

    def id_of(self, run):
        return run

    def output(self, run, node):
        return self.client.output(run, node)

    def effects(self, run):
        return self.client.effects(run)

    def needing_person(self, run):
        return self.client.effects(run, needs_person=True)

    def errors(self, run):
        return [letter.error for letter in self.client.letters(run_id=run)]

    def reason(self, run):
        return self.client.get(run).reason

    def advice(self, run):
        return self.client.get(run).next_commands

    def rows(self):
        return sorted(row["value"] for row in self.cluster.sql("SELECT value FROM ns.shop_rows"))

    def reset(self):
        self.receiver.reset()
        self.cluster.sql("DELETE FROM ns.shop_rows")


class SimulatedShop(Shop):
    def __init__(self, receiver):
        self.receiver = receiver

    def start(self, workflow, input):
        return simulate(getattr(effects_shop, workflow), input)

    def start_rerun(self, run, **options):
        run.rerun(**options)

    def reach(self, run, status, generation=None):
        assert run.advance("1s").status == status, run.reason
        return run

    def resume(self, run, **options):
        run.resume(**options)

    def cancel(self, run, **options):
        run.cancel(**options)

    def resolve_effect(self, run, effect, verdict, result=None):
        run.resolve_effect(effect, verdict, result)

    def correct(self, run, input):
        run.resolve(*run.letters, input=input)

    def redrive(self, run):
        run.redrive()

    def id_of(self, run):
        return run.run_id

    def output(self, run, node):
        return run.output_of(node)

    def effects(self, run):
        return run.effects

    def needing_person(self, run):
        return [each for each in run.effects if each.state in ("in_doubt", "manual")]

    def errors(self, run):
        return [letter.error for letter in run.letters]

    def reason(self, run):
        return run.reason

    def advice(self, run):
        return list(map(as_command, run._remedies()))


@contextlib.contextmanager
def open_receiver():
    with contextlib.closing(Receiver()) as receiver, pytest.MonkeyPatch.context() as patch:
        patch.setenv("EFFECTS_RECEIVER", receiver.url)
        yield receiver


@contextlib.contextmanager
def open_shop(servers, folder, **settings):
    """With an orchestrator and no worker."""
    with (
        namespace_on(servers, partitions=1, **settings) as settings,
        open_receiver() as receiver,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("EFFECTS_SCHEMA", settings.namespace)
        with Cluster(settings, folder) as cluster:
            cluster.sql("CREATE TABLE ns.shop_rows (value text)")
            cluster.sql("GRANT SELECT, INSERT, DELETE ON ns.shop_rows TO fanfold_worker")
            cluster.orchestrator()
            yield ServedShop(cluster, receiver)
