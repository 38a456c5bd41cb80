"""Random graphs. Those that loading would refuse for their shape are drawn again."""

from dataclasses import replace

from fanfold.workflow.topology import arrange
from fanfold_schemas.errors import WorkflowError
from fanfold_schemas.graph import END, FAIL, INPUT, GraphSpec, NodeSpec, Parameter, RetrySpec

CONSUMERS = ("plain", "redriving", "unserved")
TOP = "flow0"


def random_graphs(rng):
    """By workflow: the top one, and those that its fan-outs run as children and grandchildren."""
    graphs, child = {}, None
    for depth in reversed(range(rng.choice([1, 2, 2, 3]))):
        child = graphs[f"flow{depth}"] = _graph(
            rng, f"flow{depth}", child, rng.randint(*[(2, 7), (1, 4), (1, 2)][depth])
        )
    return graphs


def _graph(rng, workflow, child, size):
    looping = rng.random() < 0.5
    for _ in range(1000):
        nodes = []
        for number in range(size):
            nodes.append(
                _node(
                    rng, f"n{number}", nodes, [f"n{later}" for later in range(number + 1, size)], child, workflow == TOP
                )
            )
        for _ in range(rng.choice([1, 1, 2]) * looping):
            _add_loop(rng, nodes)
        try:
            has_effects = any(node.effects for node in nodes) or bool(child and child.has_effects)
            return GraphSpec(workflow, "plain", arrange(nodes), has_effects=has_effects)
        except WorkflowError:
            continue
    raise AssertionError("No valid graph was drawn.")


def _sometimes(rng, chance, *choices):
    return rng.choice(choices) if rng.random() < chance else None


def _node(rng, name, earlier, later, child, top):
    kind = rng.choice(["task", "decision", "wait", "fanout", "fanout", *["children"] * (3 if child else 0)])
    lists = [node.name for node in earlier if node.many or node.is_wide] * 2
    if top or rng.random() < 0.03:  # a child's input is no list, so its start is then refused
        lists.append(INPUT)
    if kind in ("fanout", "children") and not lists:
        kind = "task"
    targets = [*later, END]
    sources = [node.name for node in earlier if rng.random() < 0.3]
    options = {"after": tuple(node.name for node in earlier[-1:] if rng.random() < 0.3)}
    if kind == "decision" or (kind == "wait" and rng.random() < 0.6):
        options["edges"] = {label: rng.choice(targets) for label in "ab"}
    else:
        options["then"] = _sometimes(rng, 0.15, *targets)
    if kind == "wait":
        timeout = _sometimes(rng, 0.6, 5, 500)
        timer = timeout and "edges" not in options and rng.random() < 0.3
        if not timer:
            options |= {"output_schema": {}, "count": rng.choice([1, 1, 2, 3])}
            options["on_timeout"] = timeout and _sometimes(rng, 0.6, *targets)
        return NodeSpec(name, kind, "plain", timeout=timeout, show=next(iter(sources), None), **options)

    options |= {"on_error": _sometimes(rng, 0.35, FAIL, *targets), "retry": RetrySpec(attempts=rng.randint(1, 3))}
    if kind in ("fanout", "children"):
        options |= {
            "over": rng.choice(lists),
            "concurrency": _sometimes(rng, 0.5, 1, 2, 3),
            "per_key": _sometimes(rng, 0.3, ("tenant", 1), ("tenant", 2)),
            **rng.choice([{}, {}, {"tolerate_count": 1}, {"tolerate_share": 0.5}]),
        }
    if kind == "children":
        return NodeSpec(name, kind, rng.choice(CONSUMERS), child=child.hash, **options)
    if kind == "fanout":
        options |= {"batch": rng.choice([1, 1, 2, 3]), "key": _sometimes(rng, 0.5, "id")}
    return NodeSpec(
        name,
        kind,
        rng.choice(CONSUMERS),
        tuple(Parameter(source, optional=rng.random() < 0.7) for source in sources),
        output_schema={"type": "string" if kind == "decision" else "object"},
        many=kind != "decision" and rng.random() < (0.6 if kind == "task" else 0.25),
        deadline=_sometimes(rng, 0.2, 20),
        effects=("write",) if rng.random() < 0.2 else (),
        **options,
    )


def _add_loop(rng, nodes):
    head = rng.randrange(len(nodes))
    tail = rng.randrange(head, len(nodes))
    way_out = _sometimes(rng, 0.7, END, *(node.name for node in nodes[tail + 1 :]))
    nodes[head] = replace(nodes[head], max_visits=rng.randint(1, 3), on_max_visits=way_out)
    node, start = nodes[tail], nodes[head].name
    if node.edges:
        back = {"edges": {**node.edges, rng.choice("ab"): start}}
    else:
        back = {"then" if node.kind == "wait" else rng.choice(["then", "on_error"]): start}
    nodes[tail] = replace(node, after=(*node.after, start) if head != tail else node.after, **back)
