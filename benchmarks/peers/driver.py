"""Warms a peer up, times a workload and checks its answers."""

import os
import time

from benchmarks.peers import common
from benchmarks.peers.common import WARM_UP, check_effects, check_total, percentiles, rate


async def drive(package, workload, n, repeats, *, fanout, at_once, one_run):
    """`fanout(n, delay, with_model)` gives the total. `at_once(n)` and `one_run(i)` check their own runs."""

    async def measure(workload, n):
        if workload == "latency":
            times = []
            for i in range(n):
                began = time.perf_counter()
                await one_run(i)
                times.append(time.perf_counter() - began)
            return percentiles(times)
        began = time.perf_counter()
        if workload == "runs":
            await at_once(n)
        else:
            check_total(await fanout(n, 0.5 if workload == "fanout_io" else 0.0, workload == "model_effect"), n)
        seconds = time.perf_counter() - began
        if workload == "model_effect":
            check_effects(os.environ["EFFECTS_FILE"], n)
        return rate(n, seconds)

    await measure("model_effect" if workload == "model_effect" else "fanout", WARM_UP)
    await measure("runs", WARM_UP)
    samples = []
    while common.wants_more(samples, repeats):
        samples.append(await measure(workload, n))
    common.report(package, workload, n, samples)
