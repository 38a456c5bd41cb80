"""What a check of an installation finds wrong."""

from collections.abc import Iterator
from dataclasses import dataclass

from fanfold_schemas.durations import spoken
from fanfold_schemas.errors import Blank, Cause, Remedy
from fanfold_schemas.sentences import counted


@dataclass(frozen=True)
class LocalServersDown(Cause, code="local_servers_down"):
    def __str__(self) -> str:
        return "No servers are named, and the local ones are not running."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Set FANFOLD_KAFKA and FANFOLD_DATABASE_URL, or run", "local", "start")


@dataclass(frozen=True)
class MigrationsPending(Cause, code="migrations_pending"):
    namespace: str
    count: int
    first: str

    def __str__(self) -> str:
        return f"The schema {self.namespace} lacks {counted(self.count, 'migration')}, from {self.first}."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Check FANFOLD_NAMESPACE, or run", "migrate")


@dataclass(frozen=True)
class TopicsMissing(Cause, code="topics_missing"):
    topics: tuple[str, ...]

    def __str__(self) -> str:
        return f"Missing: {', '.join(self.topics)}."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Check this user's ACLs, or make them", "migrate", Blank("APP"))


@dataclass(frozen=True)
class OrchestratorDown(Cause, code="orchestrator_down"):
    def __str__(self) -> str:
        return "None is running, so no run moves."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Start one", "orchestrator")


@dataclass(frozen=True)
class NoWorkflows(Cause, code="no_workflows"):
    def __str__(self) -> str:
        return "No workflow is registered."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Start a worker", "worker", Blank("APP"))


@dataclass(frozen=True)
class DlqOverdue(Cause, code="dlq_overdue"):
    consumer: str
    owner: str
    seconds: float

    def __str__(self) -> str:
        return f"The DLQ of {self.consumer} has waited {spoken(self.seconds)} for {self.owner}."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("See", "letters", consumer=self.consumer)


@dataclass(frozen=True)
class ConsumerPaused(Cause, code="consumer_paused"):
    consumer: str
    node: str | None = None
    """The node that waits for it, when this explains a run."""

    def __str__(self) -> str:
        return f"{self.node}: the consumer {self.consumer} is paused." if self.node else f"{self.consumer} is paused."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Resume it", "resume_consumer", self.consumer)


@dataclass(frozen=True)
class ConsumerUnserved(Cause, code="consumer_unserved"):
    consumer: str
    backlog: int

    def __str__(self) -> str:
        work = f"{counted(self.backlog, 'item')} to do" if self.backlog else "nothing to do yet"
        return f"{self.consumer} has no worker, and {work}."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Start one", "worker", Blank("APP"), self.consumer)


@dataclass(frozen=True)
class ProcessExhausted(Cause, code="process_exhausted"):
    shortage: str

    def __str__(self) -> str:
        return f"The process that ran it had run out of {self.shortage}."


@dataclass(frozen=True)
class EventLoopBlocked(Cause, code="event_loop_blocked"):
    worker: str
    workflow: str
    node: str
    run_id: str

    def __str__(self) -> str:
        return (
            f"The handler {self.workflow}.{self.node} of the run {self.run_id!r} blocks the event loop of the worker "
            f"{self.worker}, so its other `async def` handlers wait. Make that handler a plain `def`."
        )
