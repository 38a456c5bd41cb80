"""Refuses a node that can never run, and a route that would arrive without a required parameter."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from fanfold.workflow.conditions import ALWAYS, NEVER, Condition, Conditions
from fanfold.workflow.refusals import listed
from fanfold_schemas.errors import WorkflowError
from fanfold_schemas.graph import FAIL, INPUT, NodeSpec


class _Exit(NamedTuple):
    route: str
    target: str | None
    has_output: bool


def _exits(node: NodeSpec) -> list[_Exit]:
    exits = [_Exit(f"edge {label!r}", target, True) for label, target in node.edges.items()]
    exits = exits or [_Exit("then=", node.then, True)]
    if node.on_error not in (None, FAIL):
        exits.append(_Exit("on_error=", node.on_error, False))
    if node.on_timeout:
        exits.append(_Exit("on_timeout=", node.on_timeout, False))
    return exits


def check_reachability(nodes: Sequence[NodeSpec], partial_outputs: set[tuple[str, str]]) -> None:
    """`nodes` are in running order. `partial_outputs` has the source and the receiver of each `Outputs` parameter."""
    paths = _Paths(nodes, partial_outputs)
    for node in nodes:
        paths.check(node)


class _Paths:
    """Works out when each node runs. It follows one lap of each loop, which for a node after the loop is the last."""

    def __init__(self, nodes: Sequence[NodeSpec], partial_outputs: set[tuple[str, str]]) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.partial_outputs = partial_outputs
        self.logic = Conditions()
        self.ends: dict[str, list[tuple[_Exit, Condition]]] = {}
        self.earlier: dict[str, set[str]] = {}

    def check(self, node: NodeSpec) -> None:
        logic = self.logic
        sources = {name for name in (*node.waits_for, node.over) if name in self.nodes}
        self.earlier[node.name] = sources.union(*(self.earlier[source] for source in sources))
        required = [each.name for each in node.parameters if not each.optional and each.name != INPUT]
        needs = {name: self._gives(name, node) for name in (*required, node.over) if name and name != INPUT}
        started = self._loops_have_ended(node)
        if node.gates:
            arrivals = [(route, logic.both(started, taken)) for route, taken in self._routes_to(node)]
            for route, taken in arrivals:
                for name in required:
                    if logic.both(taken, logic.negation(needs[name])) != NEVER:
                        raise WorkflowError(
                            f"Node {node.name!r}: parameter {name!r} is required, but {route} can lead here when "
                            f"{name!r} has no output. Annotate it `| None`."
                        )
                if node.over in needs and taken != NEVER and logic.both(taken, needs[node.over]) == NEVER:
                    raise WorkflowError(
                        f"Node {node.name!r} is over {node.over!r}, which has no output when {route} leads here. "
                        "Send that route elsewhere."
                    )
            started = reduce(logic.either, (taken for _, taken in arrivals))
        runs = reduce(logic.both, needs.values(), started)
        if runs == NEVER:
            cause = (
                "it follows a loop that has no way out. Give the loop another edge, or on_max_visits="
                if started == NEVER
                else f"no path gives it all of {listed(needs)}. Annotate those that may be skipped `| None`"
            )
            raise WorkflowError(f"Node {node.name!r} is unreachable: {cause}.")
        exits = _exits(node)
        self.ends[node.name] = [
            (way_out, logic.choice(len(self.ends), [runs if other is way_out else NEVER for other in exits]))
            for way_out in exits
        ]

    def _gives(self, source: str, receiver: NodeSpec) -> Condition:
        partial = (source, receiver.name) in self.partial_outputs
        ways = (
            taken
            for way_out, taken in self.ends[source]
            if way_out.has_output or (partial and way_out.target == receiver.name)
        )
        return reduce(self.logic.either, ways)

    def _routes_to(self, node: NodeSpec) -> Iterator[tuple[str, Condition]]:
        for gate in node.gates:
            for way_out, taken in self.ends[gate]:
                if way_out.target == node.name:
                    yield f"{way_out.route} of {gate!r}", taken
                elif (
                    way_out.target in self.nodes[gate].back_to and self.nodes[way_out.target].on_max_visits == node.name
                ):
                    yield f"on_max_visits= of {way_out.target!r}", taken

    def _loops_have_ended(self, node: NodeSpec) -> Condition:
        ended = ALWAYS
        for tail in sorted(self.earlier[node.name]):
            for way_out, taken in self.ends[tail]:
                if way_out.target in self.nodes[tail].back_to:
                    head = self.nodes[way_out.target]
                    if node.name not in head.loop and head.on_max_visits is None:
                        ended = self.logic.both(ended, self.logic.negation(taken))
        return ended
