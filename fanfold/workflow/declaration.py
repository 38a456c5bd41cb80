"""`Workflow`: collects nodes as they are declared. What needs the whole graph is checked when it is loaded."""

import keyword
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Unpack, overload

from fanfold.client.budgets import BudgetLike
from fanfold.workflow.options import (
    ChildOptions,
    DecisionOptions,
    FanoutOptions,
    NodeRef,
    Redrive,
    TaskOptions,
    WaitOptions,
    check_stewardship,
    checked,
    instance_of,
    normalised,
    period,
)
from fanfold.workflow.refusals import about, check_name
from fanfold.workflow.schedules import schedule_of
from fanfold.workflow.scope import F, Scope
from fanfold.workflow.sources import Events, events
from fanfold_consumers.app import Schedule
from fanfold_schemas.durations import Duration
from fanfold_schemas.errors import WorkflowError
from fanfold_schemas.graph import FAIL, INPUT, Kind
from fanfold_topics.names import ORCHESTRATOR

CONTEXT = "ctx"
_RESERVED = (INPUT, CONTEXT, FAIL, ORCHESTRATOR)


@dataclass(frozen=True)
class Node:
    name: str
    kind: Kind
    options: dict[str, Any]
    function: Callable[..., Any] | None = None
    scope: Scope | None = None
    child: "Workflow | None" = None


class Workflow:
    """A graph of nodes. Its decorators return the function unchanged, so that tests can call it."""

    def __init__(
        self,
        name: str,
        *,
        input: Any = Any,
        owner: str | None = None,
        respond_within: Duration | None = None,
        retain: Duration | None = None,
        redrive: Redrive | None = None,
    ) -> None:
        check_name(name, "workflow")
        with about(f"Workflow {name!r}"):
            check_stewardship(owner, respond_within, redrive)
            self.retain: float | None = checked("retain", retain, period)
        self.name = name
        self.input = Any if input is None else input
        self.owner = owner
        self.respond_within = respond_within
        self.redrive = redrive
        self.nodes: dict[str, Node] = {}
        self.schedules: dict[str, Schedule] = {}
        self.module: str = sys._getframe(1).f_globals.get("__name__", "__main__")

    def __repr__(self) -> str:
        return f"Workflow({self.name!r})"

    @property
    def children(self) -> list["Workflow"]:
        return [node.child for node in self.nodes.values() if node.child]

    @overload
    def task(self, function: F, /, **options: Unpack[TaskOptions]) -> F: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> Callable[[F], F]: ...
    def task(self, function: Any = None, /, **options: Any) -> Any:
        """A node that is called once. Its parameters name the nodes whose outputs it needs."""
        declare = self._decorator("task", options)
        return declare if function is None else declare(function)

    def decision(self, *, edges: Mapping[str, NodeRef], **options: Unpack[DecisionOptions]) -> Callable[[F], F]:
        """A task that returns one of the labels in `edges`, or a model whose `next` field is one."""
        return self._decorator("decision", {**options, "edges": edges})

    @overload
    def fanout(self, name: str, /, *, over: NodeRef, run: "Workflow", **options: Unpack[ChildOptions]) -> str: ...
    @overload
    def fanout(self, /, *, over: NodeRef, **options: Unpack[FanoutOptions]) -> Callable[[F], F]: ...
    def fanout(self, given_name: Any = None, /, *, over: Any, run: Any = None, **options: Any) -> Any:
        """Call a function for each item of `over`, or with `run=`, start a child run for each."""
        options = {"name": given_name, **options, "over": over}
        if run is None:
            return self._decorator("fanout", options)
        name = options.pop("name")
        with self.about(name):
            checked("run", run, instance_of(Workflow, "a Workflow"))
            return self.add(Node(name, "children", normalised("children", options), child=run))

    def wait(self, name: str, **options: Unpack[WaitOptions]) -> str:
        """A node that ends on a signal or a timer, and holds no worker. Returns its name."""
        with self.about(name):
            return self.add(Node(name, "wait", normalised("wait", options)))

    def events(self, *types: str, node: NodeRef | None = None) -> Events:
        """What to give `Consumer.subscribe`. With no `types`: every event but those of items."""
        return events(self, *types, node=node)

    def schedule(
        self,
        cron: str,
        *,
        input: object = None,
        timezone: str = "UTC",
        name: str = "schedule",
        missed: Literal["latest", "all", "skip"] = "latest",
        overlap: bool = False,
        priority: int = 0,
        labels: Mapping[str, str] | None = None,
        budget: BudgetLike | None = None,
    ) -> None:
        """Start a run at each instant of `cron`. Unless `overlap`, one waits for the run before it to end."""
        with about(f"Workflow {self.name!r}, schedule {name!r}"):
            schedule = schedule_of(self.name, name, cron, timezone, missed, overlap, input, priority, labels, budget)
            if self.schedules.setdefault(name, schedule) is not schedule:
                raise WorkflowError("It is declared twice. Give each schedule its own name=.")

    def about(self, node: object) -> AbstractContextManager[None]:
        return about(f"Workflow {self.name!r}, node {node!r}")

    def _decorator(self, kind: Kind, options: Mapping[str, Any]) -> Callable[[F], F]:
        def declare(function: F) -> F:
            name = options.get("name") or getattr(function, "__name__", function)
            with self.about(name):
                if not callable(function):
                    raise WorkflowError("Only a function can be a handler. To name the node, use name=.")
                self.add(Node(str(name), kind, normalised(kind, options), function, Scope(function)))
            return function

        return declare

    def add(self, node: Node) -> str:
        name = node.name
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()) or keyword.iskeyword(name):
            raise WorkflowError("A node's name must be one that a parameter can have, in ASCII. Give it such a name.")
        if name in _RESERVED:
            raise WorkflowError("That name is reserved. Give the node another.")
        if name in self.nodes:
            raise WorkflowError("It is declared twice. Rename one, or give one a name=.")
        self.nodes[name] = node
        return name
