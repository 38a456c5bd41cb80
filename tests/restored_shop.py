"""A workflow whose effects show what a restore repeats, and the steps of a recovery."""

import threading
from collections import Counter, defaultdict

from harness import until

from fanfold import Context, Workflow, effect
from fanfold_orchestrator.recovery.restores import approve

OWN = {"owner": "tests", "respond_within": "1h"}


class Shop:
    """The outside world, which no restore takes back."""

    def __init__(self):
        self.charges = Counter()
        self.keys = defaultdict(set)
        self.entered = set()
        self.gates = defaultdict(threading.Event)
        """A name that begins with `slow` waits at its own, before its effects."""

        @effect(keep="It is a test")
        def charge(who: str) -> None:
            self.charges[who] += 1

        @effect(idempotent=True, keep="It is a test")
        def book(who: str, ctx: Context) -> None:
            self.keys[who].add(ctx.idempotency_key)

        self.charge, self.book, self.effects = charge, book, [charge, book]

    def serve(self, who):
        self.entered.add(who)
        assert not who.startswith("slow") or self.gates[who].wait(120)
        self.book(who)
        self.charge(who)

    def flow(self, name="pay", **options):
        flow = Workflow(name, input=list[str], **OWN)

        @flow.fanout(over="input", effects=self.effects, **options)
        def pay(who: str) -> str:
            self.serve(who)
            return who

        return flow

    def settle(self, cluster, *runs):
        """Take the runs to their end as a person would, by looking outside. Returns who was in doubt."""
        client, asked = cluster.client, set()

        def have_ended():
            for doubt in cluster.sql("SELECT id, arguments FROM ns.effects WHERE needs_person_since IS NOT NULL"):
                asked.add(who := doubt["arguments"].decode().split('"')[-2])
                client.resolve_effect(doubt["id"], "made" if self.charges[who] else "not_made")
            return all(client.get(run).status == "succeeded" for run in runs)

        until(have_ended)
        return asked


def recover(cluster, **options):
    with cluster.database.session() as session:
        return approve(session, cluster.settings, cluster.admin, "tests", **options)


def is_recovered(cluster):
    return not cluster.sql("SELECT id FROM ns.restores WHERE recovered_at IS NULL")
