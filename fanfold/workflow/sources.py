"""What a subscriber can read: a workflow's events, or a topic."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from fanfold.workflow.refusals import check_name, suggest
from fanfold_consumers.subscribers.outgoing import TOPIC_PATTERN
from fanfold_schemas.errors import WorkflowError

if TYPE_CHECKING:
    from fanfold.workflow.declaration import Workflow

TYPES = (
    "run.started", "run.running", "run.waiting", "run.paused", "run.blocked", "run.compensating", "run.succeeded",
    "run.failed", "run.cancelled", "node.succeeded", "node.skipped", "node.routed", "node.waiting",
    "item.succeeded", "item.failed",
)  # fmt: skip


@dataclass(frozen=True)
class Events:
    workflow: "Workflow | str"
    types: tuple[str, ...]
    node: str | Callable[..., Any] | None


def events(workflow: "Workflow | str", *types: str, node: str | Callable[..., Any] | None = None) -> Events:
    """A workflow's events, also by its name. A type may be a pattern, such as `run.*`."""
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
