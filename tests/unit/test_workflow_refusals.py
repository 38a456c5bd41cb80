"""A workflow that cannot run is refused at load, with the node and the remedy."""

import socket
from collections.abc import Iterator

import pytest
from pydantic import BaseModel

from fanfold import END, Consumer, History, Outputs, Redrive, Retry, Workflow, WorkflowError, effect
from fanfold.workflow.loader import app_of


class Doc(BaseModel):
    id: str


def handler(returns=None, /, **parameters):
    function = eval(f"lambda {', '.join(parameters)}: None")
    function.__annotations__ = parameters | ({"return": returns} if returns else {})
    return function


def task(name, function=None, **options):
    return lambda flow: flow.task(name=name, **options)(function or handler())


def decision(name, edges, function=None, **options):
    return lambda flow: flow.decision(name=name, edges=edges, **options)(function or handler())


def fanout(name, over, function=None, **options):
    return lambda flow: flow.fanout(name=name, over=over, **options)(function or handler(item=Doc))


def wait(name, **options):
    return lambda flow: flow.wait(name, **options)


def yields() -> int:
    yield 1


DOCS = task("docs", handler(list[Doc]))
FORK = (decision("fork", {"l": "left", "r": "right"}), task("left"), task("right"))

CASES = {
    "no nodes": [],
    "'b': Parameter 'splat'.*Did you mean 'split'": [task("split"), task("b", handler(splat=int))],
    "'a': Edge 'x' names 'sve'.*Did you mean 'save'": [decision("a", {"x": "sve"}), task("save")],
    "'a'.*Use fanfold.END": [task("a", then="END")],
    "'a': after= is the function yields, which is no node": [task("a", after=yields)],
    "'a'.*declared twice": [task("a"), task("a")],
    "'input'.*reserved": [task("input")],
    "'a-b'.*one that a parameter can have": [wait("a-b")],
    r"b -> a|a -> b.*never start": [task("a", handler(b=int)), task("b", handler(a=int))],
    "unbounded. Put max_visits= on 'a'": [task("a", then="b"), decision("b", {"again": "a", "done": END})],
    "Move max_visits= to 'a'": [decision("a", {"again": "b", "done": END}), task("b", then="a", max_visits=3)],
    "'a' has max_visits=, but no route leads back": [task("a", max_visits=2)],
    "'a': on_max_visits= must lead out": [task("a", then="b", max_visits=2, on_max_visits="b"), task("b", then="a")],
    "'b' is unreachable.*no way out": [task("a", then="a", max_visits=2), task("b", after="a")],
    "'a': parameter 'b' would never be set": [task("a", handler(b=History[int])), task("b", after="a")],
    "'join' is unreachable.*'left', 'right'": [*FORK, task("join", handler(left=int, right=int))],
    "'join': parameter 'left' is required, but edge 'r' of 'fork'": [
        decision("fork", {"l": "left", "r": "join"}),
        task("left", then="join"),
        task("join", handler(left=int)),
    ],
    "'b': parameter 'a' is required, but on_error=": [task("a", on_error="b"), task("b", handler(a=int))],
    "'b': parameter 'a' is required, but on_timeout=": [
        wait("a", edges={"ok": "b"}, timeout="1s", on_timeout="ok"),
        task("b", handler(a=str)),
    ],
    "'quit': parameter 'good' is required, but on_max_visits= of 'a'": [
        decision("a", {"again": "a", "ok": "good"}, max_visits=2, on_max_visits="quit"),
        task("good"),
        task("quit", handler(good=int)),
    ],
    "'each' is over 'docs', which has no output": [
        decision("fork", {"l": "docs", "r": "each"}),
        DOCS,
        fanout("each", "docs"),
    ],
    "'b': over= names 'a', which is not a list": [task("a", handler(Doc)), fanout("b", "a")],
    "'b': key=: 'idd' is not a field.*Did you mean 'id'": [DOCS, fanout("b", "docs", key="idd")],
    "'b': per_key=: 'tenant' is not a field": [fanout("b", "input", per_key=("tenant", 2))],
    "'b'.*first parameter receives the item": [DOCS, fanout("b", "docs", handler())],
    r"'b'.*'item' as list\[Item\]": [DOCS, fanout("b", "docs", batch=4)],
    "'b'.*cannot yield": [DOCS, fanout("b", "docs", handler(Iterator[int], item=list[Doc]), batch=4)],
    "'b'.*Outputs is for a fan-out": [DOCS, task("b", handler(docs=Outputs[Doc]))],
    "'a'.*It yields": [task("a", yields)],
    "'a'.*'next' is not a field of what it returns": [decision("a", {"x": END}, handler(Doc))],
    "'a'.*'next' is not a field of its payload": [wait("a", edges={"x": END}, payload=Doc)],
    "'a'.*cannot travel as JSON": [task("a", handler(socket.socket))],
    "'a'.*'Missing' cannot be resolved": [task("a", handler("Missing"))],
    "'a'.*no option 'retries'. Did you mean 'retry'": [task("a", retries=3)],
    "'a': timeout=: 'soon' is not a duration": [task("a", timeout="soon")],
    "'a': retry=: 0 is not allowed": [task("a", retry=Retry(attempts=0))],
    "'a': isolate=": [task("a", isolate="thread")],
    "'b': tolerate=: 0.01 is not allowed": [DOCS, fanout("b", "docs", tolerate=0.01)],
    "'b': concurrency=: 0 is not allowed": [DOCS, fanout("b", "docs", concurrency=0)],
    "'a': on_timeout= does nothing without timeout=": [wait("a", on_timeout=END)],
    "'a': on_timeout= must name the edge.*'reject'": [wait("a", edges={"reject": END}, timeout=1, on_timeout="rejec")],
    "'a'.*not an effect": [task("a", effects=[yields])],
    "'a'.*undo": [task("a", effects=[effect()(handler())])],
    "'each'.*its own descendant": [lambda flow: flow.fanout("each", over="input", run=flow)],
    "'flow.b' and 'flow_b' collide": [fanout("b", "input"), task("c", consumer="flow_b")],
    "'triage.flow' is also the triage group": [task("a", consumer="triage.flow")],
    "'c' is declared twice": [task("a", consumer=Consumer("c", slots=1)), task("b", consumer=Consumer("c"))],
}


@pytest.mark.parametrize("message", CASES)
def test_refused(message):
    flow = Workflow("flow")
    with pytest.raises(WorkflowError, match=message):
        for declare in CASES[message]:
            declare(flow)
        app_of(flow)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Workflow("my flow"), "cannot name a workflow"),
        (lambda: Workflow("flow", retain="forever"), "retain=.*not a duration"),
        (lambda: Consumer("orchestrator"), "reserved"),
        (lambda: Consumer("c", slots=0), "slots="),
        (lambda: Redrive(limit=-1), "whole number from 0"),
    ],
)
def test_refused_at_once(declare, message):
    with pytest.raises(WorkflowError, match=message):
        declare()
