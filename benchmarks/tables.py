"""A sitting's results as Markdown: each target with its ratio, and then every figure."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from benchmarks.contenders import CONTENDERS
from benchmarks.peers.common import SIZES

COMPARED = {
    "fanout": ("per_second", "items/s"),
    "fanout_batch": ("per_second", "items/s"),
    "fanout_io": ("seconds", "s"),
    "runs": ("per_second", "runs/s"),
    "latency": ("p50_ms", "ms at p50"),
    "model_effect": ("per_second", "items/s"),
}
IDEAL_IO_SECONDS = 2.5
PEERS = [name for name, contender in CONTENDERS.items() if contender.peer]
QUEUED = [name for name in PEERS if CONTENDERS[name].uses_queue]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def cell(workload: str, found: dict) -> str:
    if workload == "idle":
        return ", ".join(f"{name} {share}%" for name, share in found["percent_of_a_core"].items())
    text = number(found[COMPARED.get(workload, ("per_second",))[0]]) + "\\*" * (len(found["samples"]) == 1)
    return text if found["n"] == SIZES.get(workload, SIZES["fanout"]) else f"{text} (of {found['n']:,})"


@dataclass(frozen=True)
class Target:
    workload: str
    what: str
    read: Callable[[dict], tuple[float, str]]
    """The figure, and whom it is against. Raises `LookupError` if a measurement is missing."""
    must: float | None
    aim: float | None
    unit: str = "x"
    at_most: bool = False

    def row(self, figures: dict) -> list[str]:
        try:
            value, against = self.read(figures[self.workload])
        except LookupError:
            return [f"`{self.workload}`", self.what, "not measured", "", ""]
        verdicts = [self._verdict(value, bound) for bound in (self.must, self.aim)]
        return [f"`{self.workload}`", self.what + against, number(value) + self.unit, *verdicts]

    def _verdict(self, value: float, bound: float | None) -> str:
        if bound is None:
            return ""
        met = value <= bound if self.at_most else value >= bound
        return f"{'at most ' * self.at_most}{bound:g}{self.unit}: {'met' if met else '**short**'}"


def _against(names: Sequence[str], key: str = "per_second") -> Callable[[dict], tuple[float, str]]:
    def read(found: dict) -> tuple[float, str]:
        best = sorted(found.keys() & {*names}, key=lambda name: found[name][key], reverse=key == "per_second")[0]
        return found["fanfold"][key] / found[best][key], f" ({CONTENDERS[best].title})" * (len(names) > 1)

    return read


def _ours(read: Callable[[dict], float]) -> Callable[[dict], tuple[float, str]]:
    return lambda found: (read(found["fanfold"]), "")


_IO = _ours(lambda found: found["seconds"] / IDEAL_IO_SECONDS)
_FLATNESS = _ours(lambda found: found["time_per_item_ratio"])
_ORCHESTRATOR_MB = _ours(lambda found: found["peak_rss_mb"]["orchestrator"])
_WORKER_MB = _ours(lambda found: found["peak_rss_mb"]["worker"] + found["peak_rss_mb"]["supervisor"])
_IDLE = _ours(lambda found: max(found["percent_of_a_core"][name] for name in ("orchestrator", "worker", "supervisor")))
_QUEUED_LATENCY = _against(["temporal", "dbos_queue"], "p50_ms")

TARGETS = [
    Target("fanout", "Rate, to the fastest peer with a queue", _against(QUEUED), 10, None),
    Target("fanout", "Rate, to the fastest peer", _against(PEERS), None, 10),
    Target("fanout", "Rate, to the bare pipeline", _against(["bare"]), None, 0.5),
    Target("fanout_batch", "Rate, to Celery chunks", _against(["celery_chunks"]), 1, 2),
    Target("fanout_batch", "Rate, to Celery chunks with fsync", _against(["celery_chunks_always"]), 1, 2),
    Target("fanout_io", f"Time, to the ideal {IDEAL_IO_SECONDS} s", _IO, 1.2, 1.05, at_most=True),
    Target("runs", "Rate, to the fastest peer", _against(PEERS), 3, 5),
    Target("latency", "p50, to the quicker of Temporal and DBOS queues", _QUEUED_LATENCY, 0.5, None, at_most=True),
    Target("latency", "p50, to DBOS in process", _against(["dbos"], "p50_ms"), None, 1, at_most=True),
    Target("million", "Time per item, to that at a tenth of the size", _FLATNESS, 1.2, None, at_most=True),
    Target("million", "Peak memory of the orchestrator", _ORCHESTRATOR_MB, 300, 150, " MB", at_most=True),
    Target("million", "Peak memory of the worker with its supervisor", _WORKER_MB, 300, 150, " MB", at_most=True),
    Target("model_effect", "Rate, to the fastest peer", _against(PEERS), 2, 5),
    Target("idle", "Share of a core, of the busiest service", _IDLE, 2, 0.5, "%", at_most=True),
]


def markdown(results: dict) -> str:
    figures, machine, rows = results["figures"], results["machine"], []
    for name, contender in CONTENDERS.items():
        found = {workload: figures[workload][name] for workload in COMPARED if name in figures.get(workload, {})}
        if found:
            title = contender.title + f" ({next(iter(found.values()))['version']})" * bool(contender.peer)
            cells = [cell(workload, found[workload]) if workload in found else "" for workload in COMPARED]
            rows.append([title, *cells, contender.durability])
    sittings = len({each["sitting"] for rivals in figures.values() for each in rivals.values()})
    method = (
        "Each figure is the median of three, or one run if marked \\*. A peer that is far from the fastest at a "
        "workload runs it once, at the smaller size shown, or not at all.\n"
        f"Clients, services and servers share {machine['cores']} {machine['architecture']} cores and "
        f"{machine['memory_gb']} GB, with {machine['system']}, Python {machine['python']} and "
        f"PostgreSQL {machine['postgres']}."
    ) + f" The figures come from {sittings} sittings." * (sittings > 1)
    targets = table(["Workload", "Measure", "Fanfold", "Must", "Aim"], (target.row(figures) for target in TARGETS))
    head = ["", *(f"`{workload}`, {unit}" for workload, (_, unit) in COMPARED.items()), "Durability"]
    return "\n\n".join([targets, table(head, rows), method])
