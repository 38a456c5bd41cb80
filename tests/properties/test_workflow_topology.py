"""Invariants of every graph that is accepted, on generated graphs."""

from dataclasses import replace
from itertools import product

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from fanfold.workflow.reachability import check_reachability
from fanfold.workflow.topology import arrange
from fanfold_schemas.errors import WorkflowError
from fanfold_schemas.graph import END, NodeSpec, Parameter


@st.composite
def declared_nodes(draw, loops):
    names = [f"n{position}" for position in range(draw(st.integers(2, 7)))]
    nodes = {}
    for position, name in enumerate(names):
        sources = draw(st.lists(st.sampled_from(names[:position]), max_size=2, unique=True)) if position else []
        targets = draw(st.lists(st.sampled_from([*names[position + 1 :], END]), max_size=3))
        parameters = tuple(Parameter(source, optional=draw(st.booleans())) for source in sources)
        nodes[name] = NodeSpec(name, "task", "c", parameters, edges={str(n): to for n, to in enumerate(targets)})
    for _ in range(loops):
        head = draw(st.sampled_from(names))
        following = [head]
        for name in following:
            following += [to for to in nodes[name].edges.values() if to != END and to > name]
        tail = draw(st.sampled_from(following))
        nodes[tail] = replace(nodes[tail], edges={**nodes[tail].edges, f"back to {head}": head})
        way_out = draw(st.sampled_from([None, None, END, names[-1]]))
        history = (Parameter(tail, optional=True, history=True),) * draw(st.booleans())
        parameters = tuple({p.name: p for p in (*nodes[head].parameters, *history)}.values())
        nodes[head] = replace(nodes[head], max_visits=3, on_max_visits=way_out, parameters=parameters)
    return list(nodes.values())


def test_arranged_graphs_are_ordered_bounded_and_closed():
    with_loops = []

    @seed(1)
    @settings(max_examples=400, deadline=None, database=None)
    @given(st.integers(0, 3).flatmap(declared_nodes))
    def check(declared):
        try:
            nodes = {node.name: node for node in arrange(declared)}
        except WorkflowError:
            assert any(node.max_visits for node in declared)
            return
        order = list(nodes)
        assert sorted(order) == [node.name for node in declared]
        heads = [node for node in nodes.values() if node.loop]
        with_loops.append(len(heads))
        for name, node in nodes.items():
            assert set(node.gates) <= set(node.waits_for) <= set(order[: order.index(name)])
            assert bool(node.loop) == bool(node.max_visits)
            for target in set(node.edges.values()) - {END}:
                assert (target in node.back_to) != (name in nodes[target].gates)
            for head in node.back_to:
                assert {name, head} <= set(nodes[head].loop)
                assert nodes[head].on_max_visits in (None, END) or name in nodes[nodes[head].on_max_visits].gates
            for parameter in node.parameters:
                assert parameter.carried != (parameter.name in node.waits_for)
            for head in heads:
                if name in head.loop:
                    assert set(node.loop) <= set(head.loop)
                elif not set(node.waits_for).isdisjoint(head.loop):
                    assert set(head.loop) <= set(node.waits_for)

    check()
    assert sum(count > 1 for count in with_loops) > 20


def runs_soundly(nodes):
    """By trying every combination of edges: each node can run, and no chosen node is skipped."""
    ever = set()
    for choices in product(*(list(node.edges.values()) or [END] for node in nodes)):
        chose = {}
        for node, choice in zip(nodes, choices, strict=True):
            given_all = all(parameter.optional or parameter.name in chose for parameter in node.parameters)
            chosen = node.name in chose.values()
            if chosen and not given_all:
                return False
            if given_all and (chosen or not node.gates):
                chose[node.name] = choice
        ever.update(chose)
    return len(ever) == len(nodes)


@seed(2)
@settings(max_examples=300, deadline=None, database=None)
@given(declared_nodes(loops=0))
def test_exactly_the_unsound_graphs_are_refused(declared):
    nodes = arrange(declared)
    try:
        check_reachability(nodes, set())
    except WorkflowError:
        assert not runs_soundly(nodes)
    else:
        assert runs_soundly(nodes)
