"""Derives a graph's order, gates and loops from what its nodes declare."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fanfold.workflow.refusals import listed
from fanfold_schemas.errors import WorkflowError
from fanfold_schemas.graph import END, FAIL, INPUT, NodeSpec, Parameter


def arrange(nodes: Sequence[NodeSpec]) -> tuple[NodeSpec, ...]:
    """`nodes`, given as they were declared, with their derived fields and in an order in which they can run."""
    return _Topology(nodes).arranged()


def _targets(node: NodeSpec) -> list[str]:
    routes = (*node.edges.values(), node.then, node.on_error, node.on_timeout)
    return [target for target in dict.fromkeys(routes) if target and target not in (END, FAIL)]


def _may_be_carried(node: NodeSpec, parameter: Parameter) -> bool:
    return parameter.name != INPUT and (parameter.history or (parameter.optional and node.max_visits is not None))


class _Links:
    """Which node comes before which. It never holds a cycle."""

    def __init__(self, names: Iterable[str]) -> None:
        self.later: dict[str, list[str]] = {name: [] for name in names}

    def from_(self, start: str) -> dict[str, str]:
        """Each node that `start` leads to, and itself, with the node before it on a shortest path."""
        reached, queue = {start: start}, [start]
        for name in queue:
            for following in self.later[name]:
                if following not in reached:
                    reached[following] = name
                    queue.append(following)
        return reached

    def add(self, source: str, target: str) -> list[str]:
        """Adds the link, unless it would close a cycle: that is returned, from `target` to `source`."""
        reached = self.from_(target)
        if source not in reached:
            self.later[source].append(target)
            return []
        cycle = [source]
        while cycle[0] != target:
            cycle.insert(0, reached[cycle[0]])
        return cycle


class _Topology:
    def __init__(self, nodes: Sequence[NodeSpec]) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.position = {name: position for position, name in enumerate(self.nodes)}
        self.links = _Links(self.nodes)
        self.gates: dict[str, set[str]] = {name: set() for name in self.nodes}
        self.tails: dict[str, list[str]] = {}
        self.carried: set[tuple[str, str]] = set()
        """The source and the receiver of each parameter that comes from an earlier lap."""

    def arranged(self) -> tuple[NodeSpec, ...]:
        self._link_dependencies()
        self._link_routes()
        self._find_back_links()
        self._link_exits()
        loops = self._loops()
        self._check_carried(loops)
        waits = {name: self._waits_for(node, loops) for name, node in self.nodes.items()}
        order = self._order(waits)

        def in_order(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(sorted(names, key=order.index))

        return tuple(
            replace(
                self.nodes[name],
                parameters=tuple(
                    replace(parameter, carried=(parameter.name, name) in self.carried)
                    for parameter in self.nodes[name].parameters
                ),
                waits_for=in_order(waits[name]),
                gates=in_order(self.gates[name]),
                back_to=in_order(head for head, tails in self.tails.items() if name in tails),
                loop=in_order(loops.get(name, ())),
            )
            for name in order
        )

    def _link_dependencies(self) -> None:
        for node in self.nodes.values():
            needed = (parameter.name for parameter in node.parameters if not _may_be_carried(node, parameter))
            for source in (*needed, *node.after, node.over, node.show):
                if source and source != INPUT and (cycle := self.links.add(source, node.name)):
                    raise WorkflowError(
                        f"Node {node.name!r} depends on itself ({_cycle_text(cycle)}), so it can never start. "
                        "Remove one of those dependencies. To see an earlier lap of a loop, use a History parameter, "
                        "or one that is `| None` on the node with max_visits."
                    )

    def _link_routes(self) -> None:
        for node in self.nodes.values():
            for target in _targets(node):
                if self.nodes[target].max_visits is None:
                    if cycle := self.links.add(node.name, target):
                        raise self._unbounded(cycle)
                    self.gates[target].add(node.name)
        # The tails are not known yet, but a loop's way out certainly comes after its head.
        for node in self.nodes.values():
            self._link_exit(node, node.name)

    def _unbounded(self, cycle: list[str]) -> WorkflowError:
        unmarked = (name for name in cycle if self.nodes[name].max_visits is None)
        head = (
            cycle[0]
            if any(self.nodes[name].max_visits for name in cycle)
            else min(unmarked, key=self.position.__getitem__)
        )
        return WorkflowError(
            f"The cycle {_cycle_text(cycle)} is unbounded. Put max_visits= on {head!r}, where each lap starts."
        )

    def _undecided(self) -> Iterator[tuple[str, str, bool]]:
        """The links that may point backwards: source, target, and whether it is a route."""
        for node in self.nodes.values():
            yield from ((node.name, target, True) for target in _targets(node) if self.nodes[target].max_visits)
        for node in self.nodes.values():
            yield from ((each.name, node.name, False) for each in node.parameters if _may_be_carried(node, each))

    def _find_back_links(self) -> None:
        for source, target, is_route in sorted(self._undecided(), key=self._points_back):
            closes_cycle = self.links.add(source, target)
            if is_route and closes_cycle:
                self.tails.setdefault(target, []).append(source)
            elif is_route:
                self.gates[target].add(source)
            elif closes_cycle:
                self.carried.add((source, target))

    def _points_back(self, link: tuple[str, str, bool]) -> bool:
        return self.position[link[0]] >= self.position[link[1]]

    def _link_exits(self) -> None:
        for name, head in self.nodes.items():
            if head.max_visits and name not in self.tails:
                raise WorkflowError(
                    f"Node {name!r} has max_visits=, but no route leads back to it. "
                    "Add one, or move max_visits= to the node where each lap starts."
                )
            for tail in self.tails.get(name, ()):
                self._check_head(head, self.nodes[tail])
                if self._link_exit(head, tail):
                    self.gates[str(head.on_max_visits)].add(tail)

    def _check_head(self, head: NodeSpec, tail: NodeSpec) -> None:
        """With max_visits on the node that only leads back, the loop would silently start there."""
        declared_later = self.position[head.name] > self.position[tail.name]
        if declared_later and not self.gates[head.name] and head.name in self.gates[tail.name]:
            raise WorkflowError(
                f"The loop would start at {head.name!r}, which has max_visits=, though {tail.name!r} is declared "
                f"first. Move max_visits= to {tail.name!r}, or declare {head.name!r} before it."
            )

    def _link_exit(self, head: NodeSpec, source: str) -> bool:
        target = head.on_max_visits
        if target is None or target == END:
            return False
        if self.links.add(source, target):
            raise WorkflowError(
                f"Node {head.name!r}: on_max_visits= must lead out of the loop, and {target!r} is in it or before it. "
                "Name a later node, or END."
            )
        return True

    def _loops(self) -> dict[str, set[str]]:
        reach = {name: set(self.links.from_(name)) for name in self.nodes}
        loops = {head: set(tails) for head, tails in self.tails.items()}
        size = 0
        while size != (size := sum(map(len, loops.values()))):
            for head, members in loops.items():
                members.update([name for name in reach[head] if reach[name] & members])
                members.update(*(loops[inner] for inner in members & loops.keys() if inner != head))
        return loops

    def _check_carried(self, loops: dict[str, set[str]]) -> None:
        for name, node in self.nodes.items():
            for parameter in node.parameters:
                pair = (parameter.name, name)
                shared = loops.values() if parameter.history else [loops.get(name, set())]
                if pair in self.carried and not any(loop.issuperset(pair) for loop in shared):
                    raise WorkflowError(
                        f"Node {name!r}: parameter {parameter.name!r} would never be set, because that node runs "
                        "later and is not in its loop. Remove the parameter."
                    )

    def _waits_for(self, node: NodeSpec, loops: dict[str, set[str]]) -> set[str]:
        given = (parameter.name for parameter in node.parameters if (parameter.name, node.name) not in self.carried)
        waits = {name for name in (*given, *node.after, *self.gates[node.name], node.show) if name in self.nodes}
        over = {node.over} if node.over in self.nodes else set()
        waits.update(name for name in over if not self.nodes[name].is_wide)
        size = -1
        while size != (size := len(waits)):
            waits.update(*[loop for loop in loops.values() if node.name not in loop and loop & (waits | over)])
        return waits

    def _order(self, waits: dict[str, set[str]]) -> list[str]:
        """As declared, where that is possible."""
        left = dict(self.nodes)
        order: list[str] = []
        while left:
            ready = (name for name, node in left.items() if left.keys().isdisjoint({*waits[name], node.over}))
            if (name := next(ready, None)) is None:
                raise WorkflowError(
                    f"The loops at {listed(self.tails)} overlap so that each waits for another to end. "
                    "Put one wholly inside the other, or join them into one."
                )
            order.append(left.pop(name).name)
        return order


def _cycle_text(cycle: list[str]) -> str:
    return " -> ".join([*cycle, cycle[0]])
