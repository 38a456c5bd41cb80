"""The commands that start a run or a generation."""

from shlex import quote
from typing import Any

from fanfold_orchestrator.core.messages import CommandMessage
from fanfold_orchestrator.core.model import Run
from fanfold_orchestrator.core.rules import children
from fanfold_orchestrator.core.rules.generations import start_generation
from fanfold_orchestrator.core.unit_of_work import World
from fanfold_schemas import values
from fanfold_schemas.commands import Rerun, StartChild, Trigger
from fanfold_schemas.errors import NotFound, Refused
from fanfold_schemas.graph import INPUT, GraphSpec


def run_named(world: World, run_id: str) -> Run:
    run = world.runs.get(run_id)
    if run is None or run_id in world.deleted_runs:
        raise Refused(f"There is no run {run_id!r}. List them with: fanfold runs list")
    return run


def _graph(world: World, workflow: str, pinned: str | None = None) -> GraphSpec:
    try:
        graph = world.registry.graph(pinned or world.latest_graphs[workflow])
    except (KeyError, NotFound):
        graph = None
    if graph is None or graph.workflow != workflow:
        raise Refused(f"No workflow {workflow!r} is registered. Start its worker, or run: fanfold migrate APP")
    return graph


def _checked_input(world: World, graph: GraphSpec, run_id: str, text: str) -> bytes:
    value = text.encode()
    world.registry.check(graph, INPUT)(world.values, value)
    return values.stow(world.values, run_id, value)


def _is_same(world: World, one: bytes, other: bytes) -> bool:
    if one == other:
        return True
    try:
        if values.is_reference(other):
            values.check_reference(other)
        given = values.parse(values.resolve_within_limits(world.values, other))
        return bool(values.parse(values.resolve(world.values, one)) == given)
    except (ValueError, NotFound):
        return False


def trigger(world: World, message: CommandMessage, body: Trigger) -> dict[str, Any]:
    if body.run_id in world.deleted_runs:
        return {"run_id": body.run_id, "started": False}
    by = message.command.by
    if run := world.runs.get(body.run_id):
        if run.delivery and body.delivery:
            # The same record again is a replay. The same event in another record is only a duplicate.
            if run.delivery["origin"] == body.delivery.origin and run.status == "succeeded":
                start_generation(world, run, _graph(world, run.workflow, body.graph), run.current.input, by)
        elif run.workflow != body.workflow or not _is_same(world, run.generations[1].input, body.input.encode()):
            raise Refused(
                f"Run {run.id!r} already exists with a different workflow or input. Use a new run id, "
                f"or change this run's input with: fanfold rerun {quote(run.id)} --set FIELD=VALUE"
            )
        return {"run_id": run.id, "started": False}
    graph = _graph(world, body.workflow, body.graph)
    value = _checked_input(world, graph, body.run_id, body.input)
    run = Run(body.run_id, body.workflow, message.ids.traceparent, world.now, world.now, body.priority, body.labels)
    if body.budget:
        run.budget_dollars, run.budget_tokens = body.budget.dollars, body.budget.tokens
    if body.delivery:
        run.delivery = body.delivery.model_dump()
    start_generation(world, run, graph, value, by)
    world.runs[run.id] = run
    return {"run_id": run.id, "started": True}


def rerun(world: World, message: CommandMessage, body: Rerun) -> dict[str, Any]:
    run, by, scope = run_named(world, body.run_id), message.command.by, body.scope
    base = run.current
    if base.shadow:
        raise Refused(f"Run {run.id!r} exists only in a shadow of its parent. Rerun {run.parent!r} instead.")
    visit = base.current.get((scope.start or "").partition(".")[0])
    only_children = visit and visit.kind == "children" and visit.state == "open" and scope.items
    if visit and only_children and body.input is None and not body.shadow:
        # Their parent is still waiting for them, and a new generation of it would disturb their siblings.
        child_ids = [children.child_id(visit, key) for key in scope.items]
        for child in child_ids:
            inner = Rerun(run_id=child, scope=children.scope_within(visit, scope.start), effects=body.effects)
            world.send(f"{message.command.id}:{child}", inner, message.ids._replace(run_id=child), by)
        return {"generation": base.number, "children": child_ids}
    if base.status == "running" and not body.shadow:
        raise Refused(f"Run {run.id!r} is running. Pause or cancel it first, or run it again in shadow.")
    graph = _graph(world, run.workflow)
    value = _checked_input(world, graph, run.id, base.input.decode() if body.input is None else body.input)
    parent = (None, None) if body.shadow else (base.parent_step, base.parent_generation)
    generation = start_generation(world, run, graph, value, by, scope, body.shadow, body.effects, parent)
    return {"generation": generation.number}


def start_child(world: World, message: CommandMessage, body: StartChild) -> None:
    if body.run_id in world.deleted_runs or body.parent in world.deleted_runs:
        return
    graph = world.registry.graph(body.graph)
    run = world.runs.get(body.run_id) or Run(
        body.run_id, graph.workflow, message.ids.traceparent, world.now, world.now, body.priority, body.labels,
        body.parent, body.root,
    )  # fmt: skip
    try:
        if run.parent != body.parent:
            raise Refused("Another run already has this id.")
        if run.generation and not body.shadow and (run.current.parent_generation or 0) > body.parent_generation:
            raise Refused("A later generation of its parent has already started it.")
        value = _checked_input(world, graph, run.id, body.input)
        parent = body.parent_step, body.parent_generation
        start_generation(world, run, graph, value, body.parent, body.scope, body.shadow, body.effects, parent)
    except Refused as error:
        ids = message.ids._replace(run_id=body.parent, step_id=body.parent_step)
        children.tell_parent(world, ids, run.version + 1, "failed", str(error))
    else:
        world.runs[run.id] = run
