"""What goes wrong between the version of a run, the current one, and the code that the workers have."""

from collections.abc import Iterator
from dataclasses import dataclass

from fanfold_schemas.errors import Blank, Cause, Remedy
from fanfold_schemas.graph import INPUT, UNDO
from fanfold_schemas.sentences import counted, some_of

_ITS_APP = Blank("ITS_APP")
"""The code of a version that may not be the one at hand."""


def _start_worker(version: str, *consumers: str) -> Remedy:
    return Remedy(f"Start a worker with the code of version {version}", "worker", _ITS_APP, *consumers)


def _roll_back(workflow: str, version: str) -> Remedy:
    return Remedy(f"If the workers were rolled back, make {version} current", "deploy", workflow, version=version)


@dataclass(frozen=True)
class WorkerDoesNotFit(Cause, code="worker_does_not_fit"):
    obstacle: str

    def __str__(self) -> str:
        return f"This worker's code does not fit the run's version: {self.obstacle}."


@dataclass(frozen=True)
class MeantForAnotherWorker(Cause, code="meant_for_another_worker"):
    def __str__(self) -> str:
        return "This step reached a worker that leaves such steps to one with other code, such as a newer prompt."


@dataclass(frozen=True)
class NoWorkerForVersion(Cause, code="no_worker_for_version"):
    """A node's steps wait, and use no attempts."""

    run_id: str
    workflow: str
    version: str
    node: str
    consumer: str
    workers_version: str | None
    """That of one of the consumer's live workers, if it has any with this workflow."""
    obstacle: str
    """Why that worker cannot take the steps."""
    top_run: str
    """The run, or the top of its tree, which is where the versions of children are chosen."""
    top_version: str
    top_is_current: bool

    def __str__(self) -> str:
        lack = f"The consumer {self.consumer} has no live worker with this workflow"
        if self.workers_version:
            lack = f"Those of {self.consumer} have version {self.workers_version}, which differs: {self.obstacle}"
        which = "the current version" if self.top_is_current else "version"
        return f"{self.node} waits for a worker that fits {which} {self.version} of {self.workflow}. {lack}."

    def remedies(self) -> Iterator[Remedy]:
        yield _start_worker(self.version, self.consumer)
        if self.node == UNDO:
            yield Remedy("Or leave its effects as they are", "cancel", self.run_id, undo=False)
            return
        if self.top_is_current and self.workers_version:
            yield _roll_back(self.workflow, self.workers_version)
        purpose = "Then move the run to it" if self.top_is_current else "Or move the run to the current version"
        if self.workers_version or not self.top_is_current:
            yield Remedy(purpose, "rerun", self.top_run, version=self.top_version)


@dataclass(frozen=True)
class FailedOnOlderVersion(Cause, code="failed_on_older_version"):
    """A node has dead letters, and its contract has changed since. A retry would never reach the new code."""

    node: str
    version: str
    change: str
    top_run: str
    top_version: str

    def __str__(self) -> str:
        return f"The current code cannot retry {self.node} in this run of version {self.version}: {self.change}."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Move the run to the current version", "rerun", self.top_run, version=self.top_version)


@dataclass(frozen=True)
class RunsStranded(Cause, code="runs_stranded"):
    """Live runs of one version have nodes ahead of them that the code of the current one cannot serve."""

    workflow: str
    version: str
    count: int
    examples: tuple[str, ...]
    obstacles: tuple[str, ...]
    """A line for each such node."""
    top_workflow: str
    top_version: str
    """These differ from `workflow` and `version` if the runs are children."""

    def __str__(self) -> str:
        runs = f"{counted(self.count, 'live run')} of {self.workflow} on version {self.version}"
        named = some_of(self.examples, self.count)
        return "\n".join([f"The current code cannot serve {runs}: {named}", *(f"  {each}" for each in self.obstacles)])

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy(f"Keep a worker with the code of version {self.version} until they end", "worker", _ITS_APP)
        yield Remedy("Or move them", "rerun_many", workflow=self.top_workflow, version=self.top_version)


@dataclass(frozen=True)
class CurrentVersionUnserved(Cause, code="current_version_unserved"):
    workflow: str
    version: str
    workers_version: str

    def __str__(self) -> str:
        return (
            f"New runs of {self.workflow} start on version {self.version}, but no worker has that code. "
            f"The workers have version {self.workers_version}."
        )

    def remedies(self) -> Iterator[Remedy]:
        yield _start_worker(self.version)
        yield _roll_back(self.workflow, self.workers_version)


@dataclass(frozen=True)
class WorkersDiffer(Cause, code="workers_differ"):
    workflow: str
    earlier: list[str]
    """The workers whose files are not those that were deployed last."""

    def __str__(self) -> str:
        return (
            f"Some workers of {self.workflow} get no steps, since others of the same version have source files that "
            f"were deployed later: {some_of(self.earlier[:3], len(self.earlier))}. Stop them, or deploy their code."
        )


@dataclass(frozen=True)
class UnknownVersion(Cause, code="unknown_version"):
    workflow: str
    version: str

    def __str__(self) -> str:
        return f"The workflow {self.workflow!r} has no version {self.version!r}."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("List its versions", "versions", self.workflow)


@dataclass(frozen=True)
class VersionNotStored(Cause, code="version_not_stored"):
    version: str

    def __str__(self) -> str:
        return f"Version {self.version} is from Fanfold 0.1.0, which stored no schedules or policies with a graph."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Deploy it from its code", "deploy", Blank("APP"))


@dataclass(frozen=True)
class CannotMove(Cause, code="cannot_move"):
    run_id: str
    workflow: str
    asked: str
    actual: str

    def __str__(self) -> str:
        if self.asked == self.actual:
            return f"Run {self.run_id!r} is on version {self.actual}, which is the current one."
        return f"Run {self.run_id!r} is on version {self.actual}, not {self.asked}."

    def remedies(self) -> Iterator[Remedy]:
        if self.asked == self.actual:
            yield Remedy("First deploy the code to move it to", "deploy", Blank("APP"))
        yield Remedy("List the versions", "versions", self.workflow)


@dataclass(frozen=True)
class OnlyChildrenLive(Cause, code="only_children_live"):
    workflow: str
    version: str
    top_workflow: str
    top_version: str

    def __str__(self) -> str:
        return f"The live runs of {self.workflow} on version {self.version} are children, and move with their parents."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Move the parents", "rerun_many", workflow=self.top_workflow, version=self.top_version)


@dataclass(frozen=True)
class StillRunning(Cause, code="still_running"):
    run_id: str

    def __str__(self) -> str:
        return f"Run {self.run_id!r} is running. Pause or cancel it first, or run it again in shadow."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Pause it", "pause", self.run_id)
        yield Remedy("Or leave it alone, and try the rerun in shadow", "rerun", self.run_id, shadow=True)


@dataclass(frozen=True)
class CannotReuse(Cause, code="cannot_reuse"):
    run_id: str
    node: str
    reason: str

    def __str__(self) -> str:
        return f"{self.node!r} cannot be reused: {self.reason}."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Let it run again", "rerun", self.run_id, start=self.node)


@dataclass(frozen=True)
class ChildOutputChanged(Cause, code="child_output_changed"):
    run_id: str
    top_run: str
    change: str

    def __str__(self) -> str:
        return (
            f"On the current version, the child {self.run_id!r} gives an output that its parent may misread: "
            f"{self.change}."
        )

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Run the whole tree again on the current version", "rerun", self.top_run)


@dataclass(frozen=True)
class InputFieldDropped(Cause, code="input_field_dropped"):
    """It looks like a rename, which would silently put a default in the place of a value that was given."""

    run_id: str
    removed: str
    added: str

    def __str__(self) -> str:
        return (
            f"The input of {self.run_id!r} has the field {self.removed}, which the current version no longer reads, "
            f"and lacks its new field {self.added}."
        )

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Give the new field", "rerun", self.run_id, set={self.added: Blank("VALUE")})
        yield Remedy("Or go on with its default", "rerun", self.run_id, reuse=[INPUT])


@dataclass(frozen=True)
class FormerNameUsed(Cause, code="former_name_used"):
    """A value from outside has a field that seems to have been renamed, and lacks the field's new name."""

    source: str
    """`INPUT`, or the wait."""
    former: str
    successors: tuple[str, ...]

    def __str__(self) -> str:
        subject = "The input" if self.source == INPUT else f"The signal for {self.source!r}"
        return (
            f"{subject} has the field {self.former}, which only another version reads, and lacks "
            f"{' or '.join(self.successors)}, which this one has in its place. Send the value under that name, or "
            f"leave {self.former} out. To accept it as it is, keep its name in the model, as a field or an alias."
        )


@dataclass(frozen=True)
class InputMeansOtherwise(Cause, code="input_means_otherwise"):
    """An enum was numbered anew, or a named tuple reordered. The input would still fit, and be misread."""

    run_id: str
    change: str

    def __str__(self) -> str:
        return f"The current version may misread the input of {self.run_id!r}: {self.change}."

    def remedies(self) -> Iterator[Remedy]:
        corrected = {"FIELD": Blank("VALUE")}
        yield Remedy("Give the value as it is now written", "rerun", self.run_id, set=corrected, reuse=[INPUT])
        yield Remedy("Or take the input as it is", "rerun", self.run_id, reuse=[INPUT])


@dataclass(frozen=True)
class InputNoLongerFits(Cause, code="input_no_longer_fits"):
    run_id: str
    problem: str

    def __str__(self) -> str:
        return f"Run {self.run_id!r} cannot move to the current version as it is. {self.problem}"

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Change its input", "rerun", self.run_id, set={"FIELD": Blank("VALUE")})
