"""What workers and people do, at random."""

import json

from fanfold_schemas import commands
from fanfold_schemas.envelopes import FACTS
from model_based.rules import shown_by

_FAILURES = ["error"] * 6 + [
    "rejected",
    "rejected",
    "timeout",
    "crash",
    "returned",
    "held",
    "halted",
    "stopped",
    "unfit",
]


def elements(rng, mark):
    return [element(rng, f"{mark}-{number}") for number in range(rng.choice([0, 1, 2, 3, 3, 4, 6]))]


def element(rng, mark):
    return {"id": mark, "tenant": rng.randrange(2)}


def encode(value):
    return json.dumps(value, separators=(",", ":"))


def _output(rng, spec, mark):
    if spec.edges:
        return rng.choice(list(spec.edges))
    return elements(rng, mark)[:3] if spec.many else element(rng, mark)


def outcome(rng, spec, work, step, failure_rate):
    """An output names its step, so that a stale one cannot pass for the current one."""
    kind = rng.choice(_FAILURES) if rng.random() < failure_rate else "succeeded"
    if kind == "stopped" and b"shadow" not in work["arguments"].get(FACTS, b""):
        kind = "invalid"
    output = "nonsense" if kind == "unfit" else _output(rng, spec, step["step_id"])
    if kind in ("succeeded", "unfit"):
        return {"step_id": step["step_id"], "kind": "succeeded", "output": encode(output).encode(), "error": ""}
    return {"step_id": step["step_id"], "kind": kind, "output": b"", "error": f"Failure: {kind}"}


def signal(rng, run, spec, visit):
    """Its sender signs with what they were shown, so that the rules can tell what the answer was given for."""
    payload = rng.choice(list(spec.edges) or ["yes"])
    generation = run.current if rng.random() < 0.7 else rng.choice(list(run.generations.values()))
    asked = [one for one in generation.visits_to(spec.name) if one.number == visit and one.kind == "wait"]
    shown = shown_by(run.visits[asked[0].data]) if asked else ""
    person = f"{rng.choice(['ann', 'bo', 'cy', 'di', 'eve', 'flo'])}:{shown}"
    named = None if asked and spec.show and rng.random() < 0.3 else generation.number
    place = {"run_id": run.id, "node": spec.name, "generation": named, "visit": max(1, visit)}
    return commands.Signal(payload=encode(payload), person=person, **place)


def triage(rng, state, letter, actions):
    action, value = rng.choice(actions), None
    if action == "input":
        value = encode(element(rng, "corrected"))
    elif action == "output":
        visit = state.runs[letter.run_id].visits[letter.visit] if letter.visit else None
        output = _output(rng, visit.spec, "resolved") if visit else None
        for each in output if isinstance(output, list) else ():
            each["by"] = "resolved"
        value = encode(output or [element(rng, "resolved")])
    return commands.Triage(letters=(letter.id,), action=action, value=value)


def _rerun(rng, run):
    nodes = run.current.spec.nodes
    node = rng.choice([None, *nodes, *(node for node in nodes if node.is_wide)])
    start, keys = node and node.name, ()
    if node and node.is_wide and (visit := run.current.current.get(node.name)) and rng.random() < 0.7:
        known = [item.key for item in run.visits[visit.data].items.values()]
        keys = tuple(rng.sample(known, min(len(known), rng.randint(1, 2))))
    if node and node.child and rng.random() < 0.3:
        start += ".n0"
    changed = encode(elements(rng, "in")) if rng.random() < 0.15 and not run.parent else None
    scope = commands.RerunScope(start=start, items=keys)
    return commands.Rerun(run_id=run.id, scope=scope, input=changed, shadow=rng.random() < 0.3)


def command(rng, state):
    """Sensible or not: a command that makes no sense must be refused."""
    runs = list(state.runs.values())
    run = rng.choice(runs if rng.random() < 0.3 else [run for run in runs if not run.parent])
    kind = rng.choice(["triage"] * 5 + ["signal"] * 4 + ["resume"] * 3 + ["rerun"] * 3 + ["pause", "cancel", "tune"])
    nodes = run.current.spec.nodes
    if kind == "triage" and (letters := [letter for letter in state.open_letters() if letter.visit] or state.letters):
        letter = rng.choice(letters if isinstance(letters, list) else list(letters.values()))
        return triage(rng, state, letter, ["redrive", "retry", "input", "output", "discard"])
    if kind == "signal" and (waits := [node for node in nodes if node.kind == "wait"]):
        spec = rng.choice(waits)
        return signal(rng, run, spec, len(run.current.visits_to(spec.name)) + rng.choice([0, 0, 0, 1, -1]))
    if kind == "tune" and (wide := [node.name for node in nodes if node.is_wide]):
        return commands.Tune(
            run_id=run.id, concurrency={rng.choice(wide): rng.randint(1, 4)}, priority=rng.randrange(3)
        )
    if kind == "rerun":
        return _rerun(rng, run)
    if kind == "cancel":
        return commands.Cancel(run_id=run.id, undo=rng.random() < 0.5)
    return commands.Pause(run_id=run.id) if kind == "pause" else commands.Resume(run_id=run.id)


def remedies(rng, state):
    """What each run's status and each letter ask a person to do."""
    found = [triage(rng, state, letter, ["retry", "discard"]) for letter in state.open_letters() if letter.visit]
    for run in state.runs.values():
        live = run.live_generations()
        if any(generation.status in ("paused", "blocked") for generation in live):
            found.append(commands.Resume(run_id=run.id))
        for visit in run.visits.values():
            if visit.kind == "wait" and visit.state == "open" and visit.counts.waiting:
                found.append(signal(rng, run, visit.spec, visit.number))
    return found
