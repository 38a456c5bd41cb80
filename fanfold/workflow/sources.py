"""What a subscriber can read: a workflow's events, or a topic."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Protocol

from fanfold.workflow.refusals import check_name, suggest
from fanfold_consumers.messages.methods import TOPIC_PATTERN
from fanfold_schemas.errors import WorkflowError

TYPES = (
    "run.started", "run.running", "run.waiting", "run.paused", "run.blocked", "run.compensating", "run.succeeded",
    "run.failed", "run.cancelled", "node.succeeded", "node.skipped", "node.routed", "node.waiting",
    "item.succeeded", "item.failed",
)  # fmt: skip


class DeclaredWorkflow(Protocol):
    """A `Workflow`. That class is built on this module, which therefore cannot name it."""

    @property
    def name(self) -> str: ...

    @property
    def nodes(self) -> Mapping[str, object]: ...


@dataclass(frozen=True)
class Events:
    """Which events of a workflow a subscriber receives."""

    workflow: DeclaredWorkflow | str
    types: tuple[str, ...]
    node: str | Callable[..., Any] | None


def events(workflow: DeclaredWorkflow | str, *types: str, node: str | Callable[..., Any] | None = None) -> Events:
    """Choose events of a workflow, to give to `Consumer.subscribe`. `workflow` is a `Workflow` or its name.

    Each of `types` is a type of event, such as `"run.succeeded"`, or a pattern, such as `"run.*"`. With none, the
    subscriber receives every event but those of items. `node` keeps only the events of that node.
    """
    check_name(getattr(workflow, "name", workflow), "workflow")
    chosen: set[str] = set()
    for pattern in types or (("node.*",) if node else ("run.*", "node.*")):
        matching = [each for each in TYPES if fnmatchcase(each, str(pattern))]
        if not matching:
            raise WorkflowError(f"{pattern!r} is not a type of event. {suggest(pattern, TYPES)}")
        if node and matching[0].startswith("run."):
            raise WorkflowError(f"{matching[0]!r} belongs to no node, so node= would drop it. Subscribe to it apart.")
        chosen.update(matching)
    return Events(workflow, tuple(sorted(chosen)), node)


def check_source(source: object) -> None:
    if not isinstance(source, Events) and not (isinstance(source, str) and re.fullmatch(TOPIC_PATTERN, source)):
        raise WorkflowError(
            f"{source!r} cannot be subscribed to. Give flow.events(...), fanfold.events('workflow'), or a topic's name."
        )
