"""What the workloads are, for Fanfold and every peer. It imports only the standard library."""

import json
import math
import os
import sys
from importlib.metadata import version

SIZES = {"fanout": 10_000, "fanout_io": 5_000, "runs": 1_000, "latency": 50, "model_effect": 2_000}
WARM_UP = 20
LIMIT = 1_000
"""Items in flight."""
LONG_SECONDS = 10
"""A measurement that takes longer is not repeated."""


def make_item(i):
    return {"id": i, "value": i, "text": f"{i:08d}" * 20}


def expect(found, wanted):
    if found != wanted:
        raise AssertionError(f"Wrong answer: {found!r:.300} instead of {wanted!r:.300}")


def check_total(total, n):
    expect(total, n * (n - 1) // 2)


def check_effects(path, n):
    """Each item's effect was made once. Empties the file."""
    with open(path, "r+") as file:
        expect(sorted(file), sorted(f"{i} {i}\n" for i in range(n)))
        file.truncate(0)


def rate(n, seconds):
    return {"seconds": round(seconds, 4), "per_second": round(n / seconds, 1)}


def percentiles(seconds):
    times = sorted(seconds)
    found = {f"p{p}_ms": round(1000 * times[math.ceil(len(times) * p / 100) - 1], 2) for p in (50, 95)}
    return {"seconds": round(sum(times), 4), **found}


def wants_more(samples, repeats):
    return not samples or (len(samples) < repeats and samples[0]["seconds"] <= LONG_SECONDS)


def median(samples):
    key = "p50_ms" if "p50_ms" in samples[0] else "seconds"
    ordered = sorted(samples, key=lambda sample: sample[key])
    return {**ordered[len(samples) // 2], "samples": [sample[key] for sample in samples]}


def arguments(usage):
    """The workload, its size, and how often to measure it."""
    if len(sys.argv) < 2 or sys.argv[1] not in SIZES:
        sys.exit(usage)
    return sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else SIZES[sys.argv[1]], int(os.environ.get("REPEATS", "1"))


def report(package, workload, n, samples):
    print(json.dumps({"version": version(package), "workload": workload, "n": n, **median(samples)}), flush=True)
