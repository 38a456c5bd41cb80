"""A node's first name, from which the subjects of its events are made, outlasts renames and rollbacks."""

import pytest

from fanfold import Workflow
from fanfold.workflow.loader import app_of
from fanfold_schemas.subjects import first_name


def graph(nodes):
    """From words such as `new<old`, for a node `new` that has formerly="old"."""
    flow = Workflow("flow", input=int, owner="tests", respond_within="1h")
    for name, _, formerly in (word.partition("<") for word in nodes.split()):

        def handler(input: int) -> None: ...

        flow.task(name=name, **({"formerly": formerly} if formerly else {}))(handler)
    return app_of(flow).graphs["flow"]


@pytest.mark.parametrize(
    ("history", "node", "first"),
    [
        (["b<a"], "b", "b"),
        (["a", "b<a"], "b", "a"),
        (["a", "b"], "b", "b"),
        (["a", "b", "b<a"], "b", "a"),
        (["a", "b<a", "b"], "b", "a"),
        (["a", "b<a", "c<b"], "c", "a"),
        (["a", "b<a", "a"], "a", "a"),
        (["b<a", "a"], "a", "b"),
        (["b<a", "a", "b<a"], "b", "b"),
        (["a", "a b<a"], "b", "b"),
        (["a", "b<a c<a"], "b", "b"),
    ],
)
def test_first_name(history, node, first):
    assert first_name([graph(nodes) for nodes in history], node) == first
