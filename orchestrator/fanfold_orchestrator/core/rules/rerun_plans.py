"""What a rerun visits again and what it reuses. The dry run and the real one both ask here, and it changes nothing."""

from dataclasses import dataclass

from fanfold_orchestrator.core.model import Generation, Run, Visit
from fanfold_orchestrator.core.rules.children import undone_generations
from fanfold_orchestrator.core.rules.questions import with_waits_to_ask
from fanfold_schemas.commands import RerunScope
from fanfold_schemas.errors import Refused
from fanfold_schemas.graph import INPUT, GraphSpec, NodeSpec
from fanfold_schemas.states import SETTLED_VISIT_STATES


@dataclass(frozen=True)
class RerunDecision:
    nodes: frozenset[str]
    """Those that are visited again. The others keep their outputs."""
    awaiting: Visit | None = None
    """An open visit that still awaits the named child runs. They are rerun in place, with no new generation here."""


def plan_rerun(run: Run, graph: GraphSpec, scope: RerunScope, input_changed: bool, shadow: bool) -> RerunDecision:
    """For a rerun that a person asks for. Raises `Refused`."""
    base = run.current
    if base.shadow:
        raise Refused(f"Run {run.id!r} exists only in a shadow of its parent. Rerun {run.parent!r} instead.")
    visit = base.current.get(scope.start_node or "")
    if visit and visit.kind == "children" and visit.state == "open" and scope.items and not (input_changed or shadow):
        # A new generation of their parent would disturb their siblings.
        return RerunDecision(frozenset([visit.node]), visit)
    if base.status == "running" and not shadow:
        raise Refused(f"Run {run.id!r} is running. Pause or cancel it first, or run it again in shadow.")
    return RerunDecision(nodes_to_run(base, graph, scope, input_changed, shadow))


def nodes_to_run(
    base: Generation, graph: GraphSpec, scope: RerunScope, input_changed: bool, shadow: bool
) -> frozenset[str]:
    """For any generation that follows `base`. Raises `Refused`."""
    if base.ending and base.undo and base.ended_at is None and not shadow:
        raise Refused(f"Run {base.run_id!r} is still undoing its effects. Run it again once that has ended.")
    _check_scope(graph, scope)
    start, reuse = scope.start_node, set(scope.reuse)
    required = graph.downstream(_unusable(base, graph, scope) | ({start} if start else set()))
    if clash := required & reuse:
        raise Refused(f"{min(clash)!r} cannot be reused: it follows the start, or has no output that still stands.")
    wanted = {node.name for node in graph.nodes if start is None or (input_changed and _reads_input(node))}
    again = required | (graph.downstream(wanted - reuse) - reuse)
    again = again.union(*(head.loop for head in graph.loop_heads if again.intersection(head.loop)))
    return with_waits_to_ask(base, graph, frozenset(again), reuse, input_changed)


def _check_scope(graph: GraphSpec, scope: RerunScope) -> None:
    names, start = [node.name for node in graph.nodes], scope.start_node
    for name in (*filter(None, [start]), *scope.reuse):
        if name not in names:
            raise Refused(f"{graph.workflow!r} has no node {name!r}. Its nodes: {', '.join(names)}.")
    if scope.items and not (start and graph.by_name[start].is_wide):
        raise Refused("To rerun single items, name their fan-out as the node to start from.")
    if start and start != scope.start and graph.by_name[start].kind != "children":
        raise Refused(f"{start!r} has no child runs, so {scope.start!r} names nothing.")


def _reads_input(node: NodeSpec) -> bool:
    return node.over == INPUT or any(parameter.name == INPUT for parameter in node.parameters)


def _unusable(base: Generation, graph: GraphSpec, scope: RerunScope) -> set[str]:
    """The nodes whose earlier visits cannot stand, whatever was asked for."""
    settled = {name for name, visit in base.current.items() if visit.state in SETTLED_VISIT_STATES}
    undone = base.number in undone_generations(base.run) or base.parent_generation in scope.undone
    return {
        node.name
        for node in graph.nodes
        if node.name not in settled
        or not _is_alike(node, graph, base.spec)
        or (undone and (node.effects or node.child))
    }


def _is_alike(node: NodeSpec, graph: GraphSpec, base_graph: GraphSpec) -> bool:
    """Whether the earlier visit to `node` still makes sense in `graph`."""
    earlier = base_graph.by_name.get(node.name)
    return (
        earlier is not None
        and all(
            getattr(node, name) == getattr(earlier, name)
            for name in ("kind", "many", "over", "edges", "then", "gates", "on_error", "on_timeout", "loop")
        )
        and set(graph.key_fields(node.name)) <= set(base_graph.key_fields(node.name))
    )
