"""Starting generations: a run's first, and those that run it again."""

import copy
from collections.abc import Collection

from fanfold_orchestrator.core.model import LIVE_STATES, Generation, Run
from fanfold_orchestrator.core.rules import events, progress, visits
from fanfold_orchestrator.core.rules.children import SUPERSEDED, undone_generations
from fanfold_orchestrator.core.unit_of_work import World
from fanfold_schemas import values
from fanfold_schemas.commands import EffectPolicy, RerunScope
from fanfold_schemas.errors import Refused
from fanfold_schemas.graph import INPUT, UNDO, GraphSpec, NodeSpec


def nodes_to_run(
    graph: GraphSpec,
    base_graph: GraphSpec,
    settled: Collection[str],
    scope: RerunScope,
    input_changed: bool,
    undone: bool = False,
) -> set[str]:
    """The nodes that a rerun visits again. `undone` says that the base generation's effects were undone."""
    names = [node.name for node in graph.nodes]
    start = scope.start.partition(".")[0] if scope.start else None
    for name in (*filter(None, [start]), *scope.reuse):
        if name not in names:
            raise Refused(f"{graph.workflow!r} has no node {name!r}. Its nodes: {', '.join(names)}.")
    if scope.items and not (start and graph.by_name[start].is_wide):
        raise Refused("To rerun single items, name their fan-out as the node to start from.")
    if start and start != scope.start and graph.by_name[start].kind != "children":
        raise Refused(f"{start!r} has no child runs, so {scope.start!r} names nothing.")

    unusable = {
        node.name
        for node in graph.nodes
        if node.name not in settled
        or not _is_alike(node, graph, base_graph)
        or (undone and (node.effects or node.child))
    }
    required = graph.downstream(unusable | ({start} if start else set()))
    if clash := required.intersection(scope.reuse):
        raise Refused(f"{min(clash)!r} cannot be reused: it follows the start, or has no output that still stands.")
    wanted = set(names) if start is None else set()
    if input_changed:
        wanted |= {
            node.name for node in graph.nodes if node.over == INPUT or any(p.name == INPUT for p in node.parameters)
        }
    again = required | graph.downstream(wanted - set(scope.reuse)) - set(scope.reuse)
    return again | {name for head in graph.loop_heads if again.intersection(head.loop) for name in head.loop}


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


def start_generation(
    world: World,
    run: Run,
    graph: GraphSpec,
    value: bytes,
    by: str,
    scope: RerunScope | None = None,
    shadow: bool = False,
    effects: EffectPolicy | None = None,
    parent: tuple[str | None, int | None] = (None, None),
) -> Generation:
    """Raises `Refused` before it changes anything."""
    base = run.generations.get(run.generation)
    number = len(run.generations) + 1
    generation = Generation(run.id, number, graph.hash, value, by, world.now, shadow, effects=effects)
    generation.parent_step, generation.parent_generation = parent
    generation.reported = "running" if base is None or base.parent_step != parent[0] else None
    again: set[str] = set()
    if base:
        if base.ending and base.undo and base.ended_at is None and not shadow:
            raise Refused(f"Run {run.id!r} is still undoing its effects. Run it again once that has ended.")
        scope = scope or RerunScope()
        settled = {name for name, visit in base.current.items() if visit.state in ("succeeded", "skipped", "routed")}
        changed = values.fingerprint(value) != values.fingerprint(base.input)
        undone = base.number in undone_generations(run) or base.parent_generation in scope.undone
        again = nodes_to_run(graph, base.spec, settled, scope, changed, undone)
        generation.base, generation.scope = base.number, scope.model_dump(mode="json")
        generation.concurrency = dict(base.concurrency)
    run.add(generation, graph)
    if base:
        _reuse(world, generation, base, again)
    if not shadow:
        if base:
            _supersede(world, base, generation, by)
        run.generation = number
    generation.announced = "running"
    events.run_event(world, generation, "run.started", value)
    world.touch(generation)
    return generation


def _reuse(world: World, generation: Generation, base: Generation, again: set[str]) -> None:
    kept = {node.name for node in generation.spec.nodes} - again
    for earlier in base.visits:
        if earlier.node in kept:
            visit = copy.copy(earlier)
            visit.id, visit.generation, visit.sequence = next(world.ids), generation.number, len(generation.visits)
            visit.stored, visit.items, visit.chore, visit.queue = False, {}, None, None
            # What a closed visit still has under way is being cancelled, and only the original will hear of it.
            visit.cancelled, visit.calls = visit.cancelled + visit.live, 0
            for state in LIVE_STATES:
                setattr(visit, state, 0)
            generation.add(visit)
            world.touch_visit(visit)


def _supersede(world: World, base: Generation, generation: Generation, by: str) -> None:
    why = f"Superseded by generation {generation.number}."
    if base.parent_step == generation.parent_step:
        base.reported = SUPERSEDED
        world.touch(base)
    reused = {visit.data for visit in generation.visits}
    if base.ended_at is None and not base.ending:
        progress.end(world, base, "cancelled", why, undo=False, reused=reused)
    for visit in base.visits:
        if visit.data not in reused and visit.node != UNDO:
            visits.close_letters(world, visit, "rerun", by, why)
            visits.cancel_tolerated_children(world, visit)
