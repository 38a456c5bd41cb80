"""What people do to the runs. They tell the truth about the outside system, and otherwise choose at random."""

from fanfold_schemas import commands
from fanfold_schemas.causes.effect_identity import MayBeRepeat, NamesSwapped
from fanfold_schemas.causes.effects import ArgumentsChanged, EffectsLeftOver
from model_based.actors import encode
from model_based.editing.checks import signature

_NAMES = ("ann", "bo", "cy")


def new_input(rng, flow):
    mark, names = f"in{rng.randrange(1000)}", rng.sample(_NAMES, rng.choice([1, 2, 2]))
    fields = {field.name: f"{field.uid}:{mark}" for field in flow.input_fields}
    return encode({"id": "all", "mark": mark, "names": names, **fields})


def rerun(rng, run, flow):
    """On `flow`, which is the current one. It never says `reuse`, which would be a person's word on a value."""
    node, scope, changed = rng.choice(flow.nodes), {}, None
    visit = run.current.current.get(node.name)
    keys = [item.key for item in run.visits[visit.data].items.values()] if visit and node.kind == "fanout" else []
    if keys and rng.random() < 0.5:
        scope = {"start": node.name, "items": [rng.choice(keys)]}
    elif rng.random() < 0.75:
        start = f"{node.name}.{node.steps[-1].name}" if node.steps and rng.random() < 0.5 else node.name
        scope = rng.choice([{"start": start}, {"moving": True}])
    if "items" not in scope and rng.random() < 0.35:
        changed = new_input(rng, flow)
    effects, identity = rng.choice([None] * 6 + ["keep", "redo"]), rng.choice([None] * 12 + ["same", "same", "new"])
    return commands.Rerun(run_id=run.id, scope=scope, input=changed, effects=effects, identity=identity)


def answers(rng, state, read):
    for visit, item in state.items():
        if visit.kind == "wait" and visit.state == "open" and item.state == "waiting":
            label = rng.choice([*visit.spec.edges, "yes", "yes"])
            payload = encode({"next": label, "shown": signature(read(item.input))})
            yield commands.Signal(run_id=visit.run_id, node=visit.node, generation=visit.generation, payload=payload)


def redrives(state):
    if letters := [letter.id for letter in state.open_letters() if letter.visit]:
        yield commands.Triage(letters=letters, action="retry")


def verdicts(rng, rows, outside):
    """On the effects that await a person."""
    for row in rows:
        write, result = outside.under_key(row.idempotency_key("make")), None
        if row.state == "manual":
            if (verdict := rng.choice(["undone", "kept"])) == "undone":
                outside.undo(int(row.result))
        else:
            verdict, result = ("made", str(write.receipt)) if write else ("not_made", None)
        yield commands.ResolveEffect(run_id=row.run_id, effect=row.id, verdict=verdict, result=result)


def resumes(rng, state):
    """One for each run that stands still, with a word only on what it has asked."""
    for run in state.runs.values():
        if run.parent or run.current.ended_at is not None:
            continue
        tree = [each for each in state.runs.values() if run.id in (each.id, each.root)]
        visits = [visit for each in tree for visit in each.current.visits if visit.state == "open"]
        causes = [item.cause for visit in visits for item in visit.items.values() if item.state == "held"]
        effects = identity = None
        for cause in causes:
            if isinstance(cause, MayBeRepeat | NamesSwapped):
                identity = "same" if isinstance(cause, MayBeRepeat) and not cause.unmatched else "new"
            elif isinstance(cause, ArgumentsChanged | EffectsLeftOver):
                effects = rng.choice(["keep", "redo", "redo"])
        if causes or run.status in ("paused", "blocked"):
            yield commands.Resume(run_id=run.id, effects=effects, identity=identity)
