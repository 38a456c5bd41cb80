"""Runs one workload on Fanfold, checks its answers, and prints one line of JSON."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.deployment import Deployment, deployed
from benchmarks.meter import Meter, cpu_seconds, services
from benchmarks.model_server import model_and_effects
from benchmarks.peers import common
from benchmarks.peers.common import WARM_UP, check_effects, check_total, expect, make_item, percentiles, rate
from fanfold_schemas.ids import new_id
from fanfold_topics.names import ORCHESTRATOR

Figures = dict[str, Any]
TIMEOUT = "15m"
IDLE_SECONDS = 10
STEADY_WINDOW_SECONDS = 60
_OUTCOMES = """SELECT count(*) FROM ns.visits v JOIN ns.items i ON i.visit = v.data
               WHERE v.run_id = %s AND v.node = 'handle' AND i.state = 'succeeded'"""


@dataclass(frozen=True)
class Options:
    repeats: int = 1
    hold: bool = False
    profile: Path | None = None

    @contextmanager
    def profiling(self, deployment: Deployment) -> Iterator[None]:
        found = services(deployment)
        pids = {name: found[name][0].pid for name in ("orchestrator", "worker")} | {"client": os.getpid()}
        if self.hold:
            print(pids, f"in {deployment.settings.namespace}. Press Enter to measure.", file=sys.stderr)
            input()
        with ExitStack() as stack:
            for name, pid in pids.items() if self.profile else ():
                self.profile.mkdir(parents=True, exist_ok=True)
                command = ["py-spy", "record", "--nonblocking", "--gil", "--format=raw", "--rate=200", f"--pid={pid}"]
                spy = subprocess.Popen([*command, f"--output={self.profile / name}.txt"], stdout=sys.stderr)
                stack.enter_context(spy)
                stack.callback(spy.send_signal, signal.SIGINT)
            yield

    def measure(self, deployment: Deployment, once: Callable[[], Figures]) -> Figures:
        samples: list[Figures] = []
        with self.profiling(deployment):
            while common.wants_more(samples, self.repeats):
                samples.append(once())
        return common.median(samples)


def one_fanout(deployment: Deployment, workflow: str, n: int) -> Figures:
    run = new_id()
    with Meter(deployment) as meter:
        check_total(deployment.client.run(workflow, n, run_id=run, timeout=TIMEOUT)["join"], n)
    expect(deployment.value(_OUTCOMES, run), n)
    nodes = {node.node: round(node.ended_at - node.started_at, 3) for node in deployment.client.get(run).nodes}
    return rate(n, meter.seconds) | {"node_seconds": nodes} | meter.costs(n)


def many_runs(deployment: Deployment, n: int) -> Figures:
    client = deployment.client
    earlier = client.run_counts(workflow="steps").get("succeeded", 0)
    with Meter(deployment) as meter:
        began = time.perf_counter()
        runs = client.trigger_many("steps", map(make_item, range(n)))
        deployment.until(lambda: client.run_counts(workflow="steps") == {"succeeded": earlier + n}, pause=0.01)
        finished = time.perf_counter() - began
        for i, run in enumerate(runs):
            expect(client.output(run)["c"]["value"], i + 3)
    return rate(n, meter.seconds) | {"seconds_before_reading_outputs": round(finished, 3)} | meter.costs(n)


def runs_in_turn(deployment: Deployment, n: int) -> Figures:
    times = []
    with Meter(deployment) as meter:
        for i in range(n):
            began = time.perf_counter()
            expect(deployment.client.run("steps", make_item(i), timeout=TIMEOUT)["c"]["value"], i + 3)
            times.append(time.perf_counter() - began)
    return percentiles(times) | meter.costs(n)


@contextmanager
def warmed_up(workflow: str = "fanout", scale: int = 1) -> Iterator[Deployment]:
    with deployed("standard.py", scale) as deployment:
        one_fanout(deployment, workflow, WARM_UP)
        many_runs(deployment, WARM_UP)
        yield deployment


def fanout(n: int, options: Options, workflow: str = "fanout") -> Figures:
    with warmed_up(workflow) as deployment:
        return options.measure(deployment, lambda: one_fanout(deployment, workflow, n))


def runs(n: int, options: Options) -> Figures:
    with warmed_up() as deployment:
        return options.measure(deployment, lambda: many_runs(deployment, n))


def latency(n: int, options: Options) -> Figures:
    with warmed_up() as deployment:
        return options.measure(deployment, lambda: runs_in_turn(deployment, n))


def model_effect(n: int, options: Options) -> Figures:
    with model_and_effects() as environment, deployed("model_effect.py", environment=environment) as deployment:

        def once(n: int) -> Figures:
            figures = one_fanout(deployment, "model_effect", n)
            check_effects(environment["EFFECTS_FILE"], n)
            return figures

        once(WARM_UP)
        return options.measure(deployment, lambda: once(n))


def million(n: int, options: Options) -> Figures:
    """Against a tenth of the size, each in fresh processes and tables."""
    tenth, whole = fanout(n // 10, options), fanout(n, options)
    return whole | {"time_per_item_ratio": round(tenth["per_second"] / whole["per_second"], 3), "tenth": tenth}


def idle(n: int, options: Options) -> Figures:
    """With no runs, and then with `n` that wait."""
    with deployed("idle.py") as deployment:
        client = deployment.client

        def percent_of_a_core() -> dict[str, float]:
            time.sleep(2)
            with options.profiling(deployment), Meter(deployment) as meter:
                time.sleep(IDLE_SECONDS)
            return {name: round(100 * used / meter.seconds, 2) for name, used in meter.cpu.items() if name != "client"}

        run = client.trigger("idle", 7)
        client.wait(run, until="waiting", timeout=TIMEOUT)
        client.signal(run, "approval", "approve")
        client.wait(run, timeout=TIMEOUT)
        expect(client.output(run), {"step19": 7})
        figures = {"percent_of_a_core": percent_of_a_core()}
        if n:
            with Meter(deployment) as meter:
                for start in range(0, n, 5000):
                    client.trigger_many("idle", range(start, min(n, start + 5000)))
                deployment.until(lambda: client.run_counts().get("waiting") == n, pause=0.5)
            figures |= {"with_waiting_runs": percent_of_a_core(), "starting": rate(n, meter.seconds) | meter.costs(n)}
        return figures


def fairness(n: int, options: Options) -> Figures:
    """The slowest of five 10-item runs, each started behind the same large run, which is then cancelled."""
    with warmed_up() as deployment:
        client, times = deployment.client, []
        large = client.trigger("fanout", n)
        progress = "SELECT coalesce(max(succeeded), 0) FROM ns.visits WHERE run_id = %s AND node = 'handle'"
        deployment.until(lambda: deployment.value(progress, large) >= n // 50)
        with options.profiling(deployment):
            for _ in range(5):
                began = time.perf_counter()
                check_total(client.run("fanout", 10, timeout=TIMEOUT)["join"], 10)
                times.append(round(time.perf_counter() - began, 3))
        if not (left := n - deployment.value(progress, large)):
            raise AssertionError(f"The large run ended before the small ones, which took {times} s.")
        client.cancel(large)
        return {"seconds": max(times), "each": times, "large_run_items_left": left}


def children(n: int, options: Options) -> Figures:
    with deployed("children.py") as deployment:
        client = deployment.client

        def held_at_approval(n: int) -> str:
            run, risky = client.trigger("parent", n), len(range(0, n, 20))
            counters = "SELECT succeeded, waiting FROM ns.visits WHERE run_id = %s AND node = 'handle'"
            deployment.until(lambda: deployment.rows(counters, run) == [(n - risky, risky)])
            expect(client.run_counts(parent=run), {"succeeded": n - risky, "waiting": risky})
            return run

        def check(run: str, n: int, generation: int = 1) -> None:
            expect(client.wait(run, generation=generation, timeout=TIMEOUT).status, "succeeded")
            check_total(client.output(run)["join"], n)

        def approve(run: str, n: int) -> None:
            for child in client.run_ids(parent=run, status="waiting"):
                client.signal(child, "approval", "approve")
            check(run, n)

        approve(held_at_approval(WARM_UP), WARM_UP)
        with options.profiling(deployment), Meter(deployment) as meter:
            run = held_at_approval(n)
        with Meter(deployment) as approving:
            approve(run, n)
        versions = "SELECT id, version FROM ns.runs WHERE parent = %s"
        before = set(deployment.rows(versions, run))
        with Meter(deployment) as rerunning:
            check(run, n, client.rerun(run, start="handle", items=["1"]))
        touched = set(deployment.rows(versions, run)) - before
        expect([client.run_input(child)["id"] for child, _ in touched], [1])
        later = {"approve_seconds": round(approving.seconds, 3), "rerun_one_seconds": round(rerunning.seconds, 3)}
        return rate(n, meter.seconds) | later | meter.costs(n)


def scale_out(n: int, options: Options) -> Figures:
    """`n` items in 200 runs, since runs are what orchestrators share."""
    return {"scales": {scale: _shared_by(scale, max(1, n // 200), options) for scale in (1, 2, 4)}}


def _shared_by(scale: int, size: int, options: Options) -> Figures:
    with warmed_up(scale=scale) as deployment:
        client, orchestrators = deployment.client, services(deployment)["orchestrator"]
        inbox = deployment.admin.places(deployment.names.inbox)
        first, before = deployment.admin.end_offsets(inbox), list(map(cpu_seconds, orchestrators))
        with options.profiling(deployment), Meter(deployment) as meter:
            started = client.trigger_many("fanout", [size] * 200)
            for run in started:
                client.wait(run, timeout=TIMEOUT)
                check_total(client.output(run)["join"], size)
        cpu = [cpu_seconds(process) - earlier for process, earlier in zip(orchestrators, before, strict=True)]
        last, members = deployment.admin.end_offsets(inbox), deployment.members(deployment.names.group(ORCHESTRATOR))
        records = [sum(last[place] - first[place] for place in member) for member in members]
        by_worker = """SELECT count(*) FROM ns.visits v JOIN ns.items i ON i.visit = v.id
                       WHERE v.run_id = ANY(%s) AND v.node = 'handle' AND i.state = 'succeeded' GROUP BY i.worker"""
        items = [count for (count,) in deployment.rows(by_worker, started)]
        expect((sum(items), client.letters()), (200 * size, []))
    amounts = {"worker_items": items + [0] * (scale - len(items)), "orchestrator_records": records}
    amounts["orchestrator_cpu"] = cpu
    shares = {name: sorted(round(each / sum(parts), 3) for each in parts) for name, parts in amounts.items()}
    return rate(200 * size, meter.seconds) | {"shares": shares} | meter.costs(200 * size)


def steady(minutes: int, options: Options) -> Figures:
    """A 10,000-item fan-out and 100 three-step runs, again and again. Nothing is deleted."""
    with warmed_up() as deployment, options.profiling(deployment):
        dead = "SELECT sum(n_dead_tup)::bigint FROM pg_stat_user_tables WHERE schemaname = %s"
        size, windows = common.SIZES["fanout"], []
        for _ in range(minutes):
            items, ends = 0, time.monotonic() + STEADY_WINDOW_SECONDS
            with Meter(deployment) as meter:
                while time.monotonic() < ends:
                    small = deployment.client.trigger_many("steps", map(make_item, range(100)))
                    check_total(deployment.client.run("fanout", size, timeout=TIMEOUT)["join"], size)
                    for i, run in enumerate(small):
                        deployment.client.wait(run, timeout=TIMEOUT)
                        expect(deployment.client.output(run)["c"]["value"], i + 3)
                    items += size
            dead_rows = deployment.value(dead, deployment.settings.namespace)
            windows.append(rate(items, meter.seconds) | {"dead_rows": dead_rows} | meter.costs(items))
            print(f"Minute {len(windows)}: {json.dumps(windows[-1])}", file=sys.stderr)
    rates, quarter = [window["per_second"] for window in windows], max(1, minutes // 4)
    change = statistics.mean(rates[-quarter:]) / statistics.mean(rates[:quarter])
    return {"per_second_by_minute": rates, "last_quarter_to_first": round(change, 3), "last_minute": windows[-1]}


WORKLOADS: dict[str, tuple[Callable[[int, Options], Figures], int]] = {
    "fanout": (fanout, common.SIZES["fanout"]),
    "fanout_batch": (partial(fanout, workflow="fanout_batch"), common.SIZES["fanout"]),
    "fanout_io": (partial(fanout, workflow="fanout_io"), common.SIZES["fanout_io"]),
    "runs": (runs, common.SIZES["runs"]),
    "latency": (latency, common.SIZES["latency"]),
    "model_effect": (model_effect, common.SIZES["model_effect"]),
    "million": (million, 1_000_000),
    "idle": (idle, 100_000),
    "fairness": (fairness, 1_000_000),
    "children": (children, 10_000),
    "scale_out": (scale_out, 100_000),
    "steady": (steady, 20),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ours", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("n", type=int, nargs="?", help="items or runs; waiting runs for idle; minutes for steady")
    parser.add_argument("--repeats", type=int, default=1, help="report the median of this many")
    parser.add_argument("--hold", action="store_true", help="after the warm-up, print the pids and wait for Enter")
    parser.add_argument("--profile", type=Path, metavar="FOLDER", help="write each process's stacks, with py-spy")
    given = parser.parse_args()
    workload, size = WORKLOADS[given.workload]
    n = size if given.n is None else given.n
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the services and the namespace go too
    figures = workload(n, Options(given.repeats, given.hold, given.profile))
    print(json.dumps({"version": version("fanfold"), "workload": given.workload, "n": n, **figures}))


if __name__ == "__main__":
    main()
