"""An app as its author thinks of it. Each field, effect and node has a `uid` that outlasts its renames."""

import itertools
from dataclasses import dataclass, field

TOP = "shop"
INPUT = "input"
END = "END"
LISTS = ("list", "fanout")
"""The kinds that a fan-out can run over."""
VALUES = ("task", "list", "fanout", "children")
"""The kinds whose output a handler can read."""


@dataclass
class Field:
    uid: str
    name: str
    optional: bool


@dataclass
class Effect:
    uid: str
    function: str
    style: str
    """keep, undo, idempotent or update."""
    varies: bool
    """Whether its arguments depend on what its handler reads."""
    declared_name: str | None = None
    keyed: bool = False
    revision: int = 0


@dataclass
class Node:
    """It refers to other nodes by uid: to earlier ones, except in `edges`."""

    uid: str
    name: str
    kind: str
    reads: list = field(default_factory=list)
    after: list = field(default_factory=list)
    over: str | None = None
    show: str | None = None
    edges: dict = field(default_factory=dict)
    fields: list = field(default_factory=list)
    effects: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    """The tasks of its child workflow, one after another."""
    formerly: list = field(default_factory=list)
    keyed: bool = False
    batched: bool = False
    loose: bool = False
    """Its handler takes dicts, and so does not declare the fields that it reads."""
    revision: int = 0

    @property
    def child_workflow(self):
        return f"child_{self.uid}"


@dataclass
class Flow:
    name: str
    input_fields: list
    nodes: list

    def __getitem__(self, uid):
        return next(node for node in self.nodes if node.uid == uid)

    def child(self, node):
        return Flow(node.child_workflow, self[node.over].fields, node.steps)

    def tree(self):
        return [self, *(self.child(node) for node in self.nodes if node.steps)]

    def all_nodes(self):
        return [node for flow in self.tree() for node in flow.nodes]

    def fields_of(self, uid):
        """Those that a reader of `uid` finds in each of its values."""
        if uid == INPUT:
            return self.input_fields
        return (self[uid].steps[-1] if self[uid].steps else self[uid]).fields


class Author:
    """Draws the parts of an app. It never uses a name twice, so a name that comes back means what it meant."""

    def __init__(self, rng):
        self.rng = rng
        self._numbers = itertools.count(1)

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def flow(self):
        flow = Flow(TOP, [self.field()], [])
        flow.nodes.append(self.node("list", flow, 0))
        for _ in range(self.rng.randint(2, 4)):
            self.add_node(flow, len(flow.nodes))
        if self.rng.random() < 0.5:
            place = self.rng.randint(1, len(flow.nodes))
            flow.nodes.insert(place, self.node("wait", flow, place))
        for node in flow.nodes:
            self.lead_edges(flow, node)
        return flow

    def field(self):
        uid = self.name("f")
        return Field(uid, uid, optional=self.rng.random() < 0.75)

    def effect(self):
        uid, rng = self.name("e"), self.rng
        style = rng.choice(["keep", "undo", "undo", "idempotent", "update"])
        return Effect(uid, uid, style, varies=rng.random() < 0.4, keyed=rng.random() < 0.3)

    def add_node(self, flow, place):
        kinds = ["task", "task", "fanout", "fanout", "fanout", "wait", "children", "children", "decision", "list"]
        flow.nodes.insert(place, node := self.node(self.rng.choice(kinds), flow, place))
        return node

    def node(self, kind, flow, place):
        rng, uid, earlier = self.rng, self.name("n"), flow.nodes[:place]
        node = Node(uid, uid, kind, after=[each.uid for each in earlier[-1:] if rng.random() < 0.6])
        if kind in ("fanout", "children"):
            node.over, node.keyed = rng.choice(lists_among(earlier)), rng.random() < 0.5
        if kind == "wait":
            node.show = rng.choice(showable_among(earlier))
        if kind in ("wait", "decision"):
            node.edges = {"yes": END, "no": END}
        if kind == "children":
            for _ in range(rng.randint(1, 2)):
                node.steps.append(self.step(node))
        elif kind != "wait":
            sources = [each for each in readable_among(earlier) if each != node.over]
            node.reads = [each for each in sources if rng.random() < 0.5 or (kind, each) == ("list", INPUT)]
            node.loose = rng.random() < 0.2
        if kind in ("task", "list", "fanout"):
            node.fields = [self.field() for _ in range(rng.randint(1, 2))]
        if kind in ("task", "fanout"):
            node.effects = [self.effect() for _ in range(rng.choice([0, 1, 1, 2]))]
        return node

    def step(self, parent):
        uid, effects = self.name("n"), [self.effect() for _ in range(self.rng.randint(0, 1))]
        reads = [INPUT, *(each.uid for each in parent.steps[-1:])]
        return Node(uid, uid, "task", reads, fields=[self.field()], effects=effects)

    def lead_edges(self, flow, node):
        later = [each.uid for each in flow.nodes[flow.nodes.index(node) + 1 :]]
        for label in node.edges:
            node.edges[label] = self.rng.choice([*later, *[END] * (1 if label == "yes" else 3)])


def lists_among(nodes):
    return [node.uid for node in nodes if node.kind in LISTS]


def readable_among(nodes):
    return [INPUT, *(node.uid for node in nodes if node.kind in VALUES)]


def showable_among(nodes):
    return [INPUT, *(node.uid for node in nodes if node.kind in ("task", "list"))]
