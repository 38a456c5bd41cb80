"""What happens after a failure: retries, and then redrives of the dead letter."""

import math
from dataclasses import dataclass

from fanfold.workflow.refusals import errors_about
from fanfold.workflow.value_checks import checked, duration, instance_of, positive_duration, text, whole_number
from fanfold_schemas.durations import Duration
from fanfold_schemas.errors import WorkflowError
from fanfold_schemas.graph import RetrySpec


@dataclass(frozen=True)
class Retry:
    """How often a failing step is tried, and the backoff between its attempts. Each pause is jittered."""

    attempts: int = 3
    """How many attempts a step has, counting the first. After the last, it becomes a dead letter."""
    backoff: Duration = "1s"
    """The pause after the first attempt."""
    factor: float = 2
    """How many times longer each pause is than the one before."""
    max_backoff: Duration = "1m"
    """The longest pause."""

    def spec(self) -> RetrySpec:
        """The checked form that a graph stores, with its durations in seconds."""
        if not isinstance(self.factor, int | float) or not 1 <= self.factor < math.inf:
            raise WorkflowError(f"factor={self.factor!r} is not allowed. Give a number of at least 1.")
        return RetrySpec(
            whole_number(self.attempts), duration(self.backoff), float(self.factor), duration(self.max_backoff)
        )


@dataclass(frozen=True)
class Redrive:
    """How often an `exhausted` dead letter may be given new attempts, and whether that happens by itself."""

    limit: int = 3
    """How many times one item may be redriven."""
    after: Duration | None = None
    """Redrive a letter automatically once it is this old. By default only a person does it."""

    def __post_init__(self) -> None:
        with errors_about("Redrive"):
            whole_number(self.limit, least=0)
            checked("after", self.after, duration)


def check_dlq_policy(owner: object, respond_within: object, redrive: object) -> None:
    checked("owner", owner, text)
    checked("respond_within", respond_within, positive_duration)
    checked("redrive", redrive, instance_of(Redrive, "a fanfold.Redrive"))
