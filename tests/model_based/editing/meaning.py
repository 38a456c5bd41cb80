"""What one version's code gives for an input, worked out from the author's model alone. It asks Fanfold nothing."""

import hashlib
from typing import NamedTuple

from model_based.editing.apps import INPUT, TOP


def mark_of(uid, marks):
    return hashlib.sha256(repr((uid, sorted(marks))).encode()).hexdigest()[:10]


def label_for(mark, labels):
    return labels[int(mark, 16) % len(labels)]


def uid_in(value):
    """Of the field that a value was written to."""
    return value.partition(":")[0]


class Expected(NamedTuple):
    outputs: dict
    """By uid, for each node that runs: its values, or its label."""
    effects: dict
    """By uid and for whom: what each is about."""


def evaluate(flow, given, answers):
    """`answers` holds the label that each wait was given, by uid."""
    outputs, effects = {INPUT: [given]}, {}
    for node in flow.nodes:
        gates = [each for each in flow.nodes if node.uid in each.edges.values()]
        if gates and not any(gate.edges.get(outputs.get(gate.uid)) == node.uid for gate in gates):
            continue
        if (node.over or node.show or INPUT) not in outputs:
            continue
        read = [(uid, value) for uid in node.reads for value in outputs.get(uid, ())]
        if node.kind == "wait":
            outputs[node.uid] = answers.get(node.uid, "unanswered")
        elif node.kind == "decision":
            outputs[node.uid] = label_for(_value(flow, node, "", read)["mark"], sorted(node.edges))
        elif node.kind == "children":
            children = [evaluate(flow.child(node), item, {}) for item in outputs[node.over]]
            outputs[node.uid] = [child.outputs[node.steps[-1].uid][0] for child in children]
            effects |= {place: about for child in children for place, about in child.effects.items()}
        elif node.kind == "list":
            outputs[node.uid] = [_value(flow, node, name, read, name) for name in given["names"]]
        elif node.kind == "fanout":
            items = outputs[node.over]
            outputs[node.uid] = [_value(flow, node, item["id"], [*read, (node.over, item)]) for item in items]
        else:
            outputs[node.uid] = [_value(flow, node, "all" if flow.name == TOP else given["id"], read)]
        for effect in node.effects:
            effects |= {(effect.uid, each["id"]): each["mark"] * effect.varies for each in outputs[node.uid]}
    del outputs[INPUT]
    return Expected(outputs, effects)


def _value(flow, node, who, read, *more):
    """A field counts as seen if the source holds it under any name, since it means the same after a rename."""
    mark = mark_of(node.uid, [*(value["mark"] for _, value in read), *more])
    saw = {
        found
        for uid, value in read
        for found in value.values()
        if isinstance(found, str) and uid_in(found) in {field.uid for field in flow.fields_of(uid)}
    }
    return {"id": who, "mark": mark, "saw": sorted(saw), **{each.name: f"{each.uid}:{mark}" for each in node.fields}}


def as_known_to(flow, node, value):
    """Without the optional fields that a worker of another version may also have written and read."""
    if node.steps:
        return as_known_to(flow.child(node), node.steps[-1], value.get(node.steps[-1].name, {}))
    known = {field.uid for uid in (*node.reads, node.over) if uid for field in flow.fields_of(uid)}
    saw = [found for found in value.get("saw", ()) if uid_in(found) in known]
    return {name: value.get(name) for name in ("id", "mark", *(field.name for field in node.fields))} | {"saw": saw}
