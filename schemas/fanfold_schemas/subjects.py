"""Where in a tree of runs an event happened, in terms that outlast the renaming of a node."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fanfold_schemas.graph import GraphSpec
from fanfold_schemas.ids import child_run_id


class Waypoint(NamedTuple):
    """One run on the way down to an event: the item whose child run is next, or the event's own node and item."""

    run_id: str
    graphs: tuple[GraphSpec, ...]
    """Those that the run has had, oldest first, after those of the runs that may have been in its place."""
    node: str
    """Empty for an event about the whole run."""
    lap: int
    key: str
    step_id: str

    @property
    def graph(self) -> GraphSpec:
        return self.graphs[-1]

    @property
    def first_name(self) -> str:
        return first_name(self.graphs, self.node)


def first_name(graphs: Sequence[GraphSpec], node: str) -> str:
    """What the earliest of `graphs` calls a node of the last. It follows `formerly=` both ways, for rollbacks."""
    latest, found, names = graphs[-1], node, [node]
    claimed = {name for other in latest.nodes if other.name != node for name in other.formerly}
    for graph in reversed(graphs):
        successors = (each.name for each in graph.nodes if set(each.formerly) & set(names))
        candidates = [*names, *(name for name in successors if name not in latest.by_name)]
        if spec := next((graph.by_name[name] for name in candidates if name in graph.by_name), None):
            found = spec.name
            names += [name for name in (found, *spec.formerly) if name not in (*names, *latest.by_name, *claimed)]
    return found


def graphs_below(graphs: Sequence[GraphSpec], node: str) -> Iterable[GraphSpec]:
    """Those of the child runs that the node has had under any of its names."""
    for graph in graphs[:-1]:
        if child := graph.children.get(first_name([graph, graphs[-1]], node)):
            yield child


def first_run_id(path: Sequence[Waypoint]) -> str:
    """The id that the event's run would have if no node above it had been renamed."""
    if all(each.first_name == each.node for each in path[:-1]):
        return path[-1].run_id
    run_id = path[0].run_id
    for each in path[:-1]:
        run_id = child_run_id(run_id, each.first_name, each.lap, each.key)
    return run_id
