"""Deferred calls while both services are killed with SIGKILL: at random, and at each step of a batch's life."""

import collections
import os
import random
import threading
import time
from pathlib import Path

import pytest
from batch_server import DROP, BatchServer
from harness import until

APP = Path(__file__).parents[1] / "apps/deferred_pairs.py"
ITEMS = int(os.environ.get("DEFERRED_ITEMS", 100_000))
SEED = int(os.environ.get("DEFERRED_SEED", random.randrange(1_000_000)))
FULL_PRICE = (10 * 0.15 + 5 * 0.6 + 10 * 1 + 5 * 5) / 1e6
_MOST_RANDOM_KILLS = 12


class Services:
    def __init__(self, cluster):
        self._cluster, self._lock, self.kills = cluster, threading.Lock(), collections.Counter()
        self._commands = {"orchestrator": ["orchestrator"], "worker": ["worker", APP]}
        self._processes = {name: cluster.spawn(*command) for name, command in self._commands.items()}

    def kill(self, name, when):
        with self._lock:
            self._cluster.kill(self._processes[name])
            self._processes[name] = self._cluster.spawn(*self._commands[name])
            self.kills[f"{name} {when}"] += 1


def test_nothing_is_submitted_twice_and_the_cost_is_half(cluster):
    print(f"\nDEFERRED_SEED={SEED} DEFERRED_ITEMS={ITEMS}")
    chance, began = random.Random(SEED), time.monotonic()
    with BatchServer(seconds=None) as provider:
        cluster.env |= {"OPENAI_BASE_URL": f"{provider.url}/v1", "ANTHROPIC_BASE_URL": provider.url}
        cluster.env |= {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused", "FANFOLD_WORKER_TIMEOUT": "10"}
        services, client = Services(cluster), cluster.client

        def before_the_reply(operation):
            return lambda: services.kill("worker", f"before the reply to {operation}") or DROP

        for operation in ("upload", "create", "list", "results"):
            provider.faults[operation].append(before_the_reply(operation))
        until(lambda: cluster.sql("SELECT 1 FROM ns.live_workers"), 120)
        run = client.trigger("pairs", ITEMS, defer=True)

        def idle_batches():
            """The provider's running batches, once every item waits for them."""
            sql = """SELECT (SELECT max(deferred) FROM ns.visits) AS deferred,
                            (SELECT count(*) FROM ns.claims) AS claims,
                            (SELECT count(*) FROM ns.deferred_calls WHERE batch IS NOT NULL) AS in_batches"""
            running = [job for job in provider.jobs if job.state == "running"]
            [found] = cluster.sql(sql)
            is_idle = found == {"deferred": ITEMS, "claims": 0, "in_batches": ITEMS}
            return running if is_idle and sum(len(job.requests) for job in running) == ITEMS else []

        rounds, random_kills, kill_at = 0, 0, time.monotonic() + chance.uniform(2, 10)
        while (view := client.get(run)).status == "running":
            if time.monotonic() > kill_at and random_kills < _MOST_RANDOM_KILLS:
                services.kill(chance.choice(["worker", "orchestrator"]), "at random")
                random_kills, kill_at = random_kills + 1, time.monotonic() + chance.uniform(5, 20 + ITEMS / 1000)
            if jobs := idle_batches():
                rounds += 1
                print(f"Round {rounds} after {time.monotonic() - began:.0f} s: all items wait, and none is claimed.")
                if rounds == 1:
                    provider.faults["create"].append(before_the_reply("create"))
                # The worker dies part of the way through the answers, and the orchestrator while it wakes their steps.
                doomed = [
                    ("worker", f"SELECT 1 FROM ns.model_tree_totals WHERE calls > {(rounds - 0.7) * ITEMS}"),
                    ("orchestrator", f"SELECT 1 FROM ns.visits WHERE node = 'ask' AND deferred < {ITEMS}"),
                ]
                for job in jobs:
                    provider.finish(job)
                for name, sql in doomed:
                    until(lambda sql=sql: cluster.sql(sql), 600)
                    services.kill(name, "while answers came")
            time.sleep(0.5)

        assert view.status == "succeeded", view.why
        print(f"{time.monotonic() - began:.0f} s, batches of {provider.sizes}, killed: {dict(services.kills)}")
        assert client.output(run, "ask") == [f"re: re: {number}" for number in range(ITEMS)]
        assert (rounds, provider.direct, client.letters(), view.node("ask").retries) == (2, [], [], 0)
        assert (len(provider.submitted), set(provider.submitted.values())) == (2 * ITEMS, {1})
        assert (view.usage.calls, view.usage.cost) == (2 * ITEMS, pytest.approx(ITEMS * FULL_PRICE / 2))
