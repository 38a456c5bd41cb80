"""Which workers may take a step. The orchestrator, the workers and the queries all ask here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fanfold_schemas.contracts import obstacle, writes_more
from fanfold_schemas.graph import GraphSpec
from fanfold_schemas.ids import digest

TRIAL_LABEL = "fanfold.trial"
"""The label of a run that `run` or `dev` started beside a deployment. It says who is trying their code."""

VERSION_HEADER = "version"
TRIAL_HEADER = "trial"

ASIDE = "?"
"""Ends the name of a queue whose visits have given up their concurrency keys until a worker can serve them."""


@dataclass(frozen=True)
class Offer:
    """The code that one worker has for one consumer."""

    graphs: Mapping[str, GraphSpec]
    """By workflow."""
    trial: str = ""
    """If set, it takes only the steps of this trial."""
    code: str = ""
    """What it signs its results with, if its app can skip items."""
    only: frozenset[str] = frozenset()
    """If it is kept for older runs: their versions."""

    def is_open_to(self, graph: GraphSpec, trial: str) -> bool:
        """Whether it is there for such a run at all, whatever its code."""
        return self.trial in ("", trial) and (not self.only or graph.version in self.only)

    def obstacle(self, graph: GraphSpec, node: str, trial: str, replay: bool = False) -> str | None:
        """Why it cannot take the steps of `node` in a run of `graph`. None if it can."""
        if not self.is_open_to(graph, trial):
            return f"the worker serves only {'its own trial' if self.trial else 'older versions'}"
        if (own := self.graphs.get(graph.workflow)) is None:
            return "the worker does not have this workflow"
        return obstacle(graph, own, node, replay)


@dataclass(frozen=True)
class WorkerShare:
    """What one live worker serves of one consumer."""

    slots: int
    partitions: list[int]
    offer: Offer
    outdated: frozenset[str] = frozenset()
    """The workflows of which it has another version than the current one."""
    deployed_at: float | None = None
    """Of its app's files, if they are known."""
    in_relief: bool = False
    """Its group is stuck in a rebalance, so it takes lost steps from any partition."""
    worker_id: str = ""

    def stands_in(self, graph: GraphSpec) -> bool:
        """Whether its code is neither that of a run of `graph` nor the current one."""
        return graph.workflow in self.outdated and self.offer.graphs[graph.workflow].version != graph.version


def trial_of(labels: Mapping[str, str]) -> str:
    """The id of the trial that a run with these labels belongs to. Empty if there is none."""
    return digest(labels[TRIAL_LABEL])[:12] if TRIAL_LABEL in labels else ""


def takers(
    shares: Sequence[WorkerShare], graph: GraphSpec, node: str, trial: str, replay: bool = False
) -> list[WorkerShare]:
    """Those that may take the steps. A trial's are left to its own worker, for as long as that is there.

    No worker adds a field to an older run's outputs while another is at work that would drop it in a later step. And
    one that stays from before a deploy gives way on newer runs, which it would serve with its older prompts and bugs.
    If that deploy kept the version, it gives way on all. Steps wait for a newer worker that is still joining its group.
    """
    able = [share for share in shares if share.offer.obstacle(graph, node, trial, replay) is None]
    able = [share for share in able if share.offer.trial] or able
    able = [share for share in able if node in share.offer.graphs[graph.workflow].by_name] or able  # for a score
    if replay:  # its outputs are not used, and it is for trying the current code
        able = [share for share in able if graph.workflow not in share.outdated] or able
    exact = [share for share in able if not writes_more(graph, share.offer.graphs[graph.workflow], node)]
    able = exact if any(share.partitions or share.in_relief for share in exact) else able
    return _latest_deployed([share for share in able if not share.stands_in(graph)] or able, graph.workflow)


def _latest_deployed(shares: list[WorkerShare], workflow: str) -> list[WorkerShare]:
    """Of each version, since an edit to a prompt or to a handler's body makes no new one."""
    versions = [share.offer.graphs[workflow].version for share in shares]
    latest = dict.fromkeys(versions, 0.0)
    for share, version in zip(shares, versions, strict=True):
        latest[version] = max(latest[version], share.deployed_at or 0)
    return [one for one, own in zip(shares, versions, strict=True) if (one.deployed_at or math.inf) >= latest[own]]


def queue_name(consumer: str, graph: GraphSpec, node: str, trial: str) -> str:
    """All the visits in one queue can go to the same workers, so none holds up another that could go."""
    name = f"{consumer}/{graph.workflow}/{node}/{graph.version}"
    return f"{name}/{trial}" if trial else name


def queue_parts(queue: str) -> tuple[str, str, str]:
    """Its version, node and trial."""
    _, _, node, version, *trial = queue.removesuffix(ASIDE).split("/")
    return version, node, "".join(trial)
