"""What an author does to an app between two deploys. Each edit changes a copy, or raises `IndexError` if it cannot."""

from model_based.editing.apps import END, INPUT, lists_among, readable_among, showable_among


def _pick(author, flow, *kinds):
    return author.rng.choice([node for node in flow.all_nodes() if node.kind in kinds])


def _earlier(flow, node):
    return flow.nodes[: flow.nodes.index(node)]


def _fields(author, flow):
    return author.rng.choice([flow.input_fields, *(node.fields for node in flow.all_nodes() if node.fields)])


def _effect(author, flow):
    return author.rng.choice([(node, effect) for node in flow.all_nodes() for effect in node.effects])


def rename_field(author, flow):
    author.rng.choice(_fields(author, flow)).name = author.name("f")


def rename_optional_field(author, flow):
    author.rng.choice([field for field in _fields(author, flow) if field.optional]).name = author.name("f")


def add_field(author, flow):
    _fields(author, flow).append(author.field())


def remove_field(author, flow):
    fields = _fields(author, flow)
    fields.remove(author.rng.choice(fields))


def rename_node(author, flow):
    node = author.rng.choice(flow.all_nodes())
    if node.kind != "wait" and author.rng.random() < 0.4:
        node.formerly.append(node.name)
    node.name = author.name("n")


def add_node(author, flow):
    author.lead_edges(flow, author.add_node(flow, author.rng.randint(1, len(flow.nodes))))


def remove_node(author, flow):
    needed = {uid for node in flow.nodes for uid in (node.over, node.show)}
    flow.nodes.remove(gone := author.rng.choice([node for node in flow.nodes[1:] if node.uid not in needed]))
    for node in flow.nodes:
        node.reads, node.after = ([uid for uid in uids if uid != gone.uid] for uids in (node.reads, node.after))
        node.edges = {label: END if uid == gone.uid else uid for label, uid in node.edges.items()}


def add_or_remove_step(author, flow):
    node = _pick(author, flow, "children")
    node.steps = node.steps[:1] if node.steps[1:] else [*node.steps, author.step(node)]


def add_or_remove_parameter(author, flow):
    node = author.rng.choice([node for node in flow.nodes if node.kind not in ("wait", "children")])
    fixed = INPUT if node.kind == "list" else node.over
    _toggle(node.reads, author.rng.choice([uid for uid in readable_among(_earlier(flow, node)) if uid != fixed]))


def add_or_remove_after(author, flow):
    node = author.rng.choice(flow.nodes)
    _toggle(node.after, author.rng.choice(_earlier(flow, node)).uid)


def _toggle(uids, uid):
    uids.remove(uid) if uid in uids else uids.append(uid)


def run_over_another_list(author, flow):
    node = _pick(author, flow, "fanout", "children")
    node.over = author.rng.choice([uid for uid in lists_among(_earlier(flow, node)) if uid != node.over])
    node.reads = [uid for uid in node.reads if uid != node.over]


def show_something_else(author, flow):
    node = _pick(author, flow, "wait")
    node.show = author.rng.choice([uid for uid in showable_among(_earlier(flow, node)) if uid != node.show])


def lead_edges_elsewhere(author, flow):
    author.lead_edges(flow, _pick(author, flow, "wait", "decision"))


def add_or_remove_edge(author, flow):
    node = _pick(author, flow, "wait", "decision")
    if not node.edges.pop("later", None):
        node.edges["later"] = author.rng.choice([each.uid for each in flow.nodes[flow.nodes.index(node) + 1 :]])


def add_or_remove_key(author, flow):
    node = _pick(author, flow, "fanout", "children")
    node.keyed = not node.keyed


def add_or_remove_batch(author, flow):
    node = _pick(author, flow, "fanout")
    node.batched = not node.batched


def edit_handler(author, flow):
    _pick(author, flow, "task", "fanout").revision += 1


def rename_effect(author, flow):
    _, effect = _effect(author, flow)
    if author.rng.random() < 0.3:
        effect.declared_name = effect.declared_name or effect.function
    effect.function = author.name("e")
    effect.revision += author.rng.random() < 0.3


def add_effect(author, flow):
    effects = _pick(author, flow, "task", "fanout").effects
    effects.insert(author.rng.randint(0, len(effects)), author.effect())


def remove_effect(author, flow):
    node, effect = _effect(author, flow)
    node.effects.remove(effect)


def move_effect(author, flow):
    source, effect = _effect(author, flow)
    target = author.rng.choice([n for n in flow.all_nodes() if n.kind in ("task", "fanout") and n is not source])
    source.effects.remove(effect)
    target.effects.append(effect)
    if author.rng.random() < 0.3 and source in flow.nodes:
        next(node for node in flow.nodes if target in (node, *node.steps)).formerly.append(source.name)


def add_or_remove_key_of_call(author, flow):
    _, effect = _effect(author, flow)
    effect.keyed = not effect.keyed


EDITS = (
    rename_field, rename_optional_field, *[rename_node, rename_effect] * 2,
    add_field, remove_field, add_node, remove_node, add_or_remove_step, add_or_remove_parameter, add_or_remove_after,
    run_over_another_list, show_something_else, lead_edges_elsewhere, add_or_remove_edge, add_or_remove_key,
    add_or_remove_batch, edit_handler, add_effect, remove_effect, move_effect, add_or_remove_key_of_call,
)  # fmt: skip
