"""Which edge a node takes. An output names a label; only the graph names a node."""

from bisect import bisect_right
from typing import Any

from fanfold_orchestrator.core.model import Visit
from fanfold_schemas.errors import Refused
from fanfold_schemas.graph import NodeSpec
from fanfold_schemas.limits import bounded


class Unfit(Refused):
    """An output that the graph does not allow."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def label_of(spec: NodeSpec, output: Any) -> str | None:
    if not spec.edges:
        return None
    label: str = spec.label_in(output)
    if not spec.has_edge(label):
        allowed = ", ".join(map(repr, spec.edges))
        raise Unfit("unknown_edge", f"Unknown edge {bounded(repr(label), 200)}: {spec.name!r} allows {allowed}.")
    return label


def chosen_by(visit: Visit, output: Any) -> tuple[str | None, str | None]:
    """The label in `output`, and where the run goes."""
    label = label_of(visit.spec, output)
    return label, follow(visit, visit.spec.then if label is None else visit.spec.edges[label])


def follow(visit: Visit, target: str | None) -> str | None:
    """`target`, or where its `on_max_visits` leads if it is a loop's head with no visit left."""
    if target is None or target not in visit.spec.back_to:
        return target
    generation = visit.owner
    head = generation.spec.by_name[target]
    # A loop inside another counts afresh in each of the outer one's laps.
    outer_heads = (node.name for node in generation.spec.nodes if target in node.loop and node is not head)
    since = max((generation.current[name].sequence for name in outer_heads if name in generation.current), default=-1)
    if since > generation.current[target].sequence:
        since = -1
    laps = generation.visits_to(target)
    used = len(laps) - bisect_right(laps, since, key=lambda lap: lap.sequence)
    if generation.current[target].number and used < (head.max_visits or 1):
        return target
    if head.on_max_visits is None:
        raise Unfit(
            "max_visits",
            f"{visit.node!r} chose {target!r}, which has had its {head.max_visits} visits. "
            "Raise max_visits, or set on_max_visits.",
        )
    return head.on_max_visits
