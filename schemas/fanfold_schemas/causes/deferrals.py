"""Why deferred model calls wait, or cannot go on. `run_id` is the top of the run's tree, which has the batches."""

from collections.abc import Iterator
from dataclasses import dataclass

from fanfold_schemas.durations import spoken
from fanfold_schemas.errors import Blank, Cause, Remedy
from fanfold_schemas.sentences import counted


@dataclass(frozen=True)
class CallDeferred(Cause, code="call_deferred"):
    """With a step that is handed back: it is not dispatched again until its calls have been answered."""

    def __str__(self) -> str:
        return "Its model call waits for a provider's batch."


@dataclass(frozen=True)
class AwaitsBatches(Cause, code="awaits_batches"):
    node: str
    items: int
    batches: int
    oldest_seconds: float

    def __str__(self) -> str:
        where = "Their requests are being gathered."
        if self.batches:
            where = f"Batches under way: {self.batches:,}, the oldest for {spoken(round(self.oldest_seconds))}."
        return f"{self.node!r} has {counted(self.items, 'item')} with deferred model calls. {where}"


@dataclass(frozen=True)
class BatchesDelayed(Cause, code="batches_delayed"):
    """Fanfold keeps trying."""

    host: str
    message: str

    def __str__(self) -> str:
        return f"The batches for {self.host} are held up. {self.message}"


@dataclass(frozen=True)
class BatchesUntended(Cause, code="batches_untended"):
    host: str

    def __str__(self) -> str:
        return f"No worker has the credentials for {self.host}, so its batches are not submitted, read or cancelled."

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Start a worker", "worker", Blank("APP"))


@dataclass(frozen=True)
class BatchesLeft(Cause, code="batches_left"):
    """The run has ended, and no worker is seeing its batches out."""

    url: str
    was_cancelled: bool
    """A worker then runs one of its steps as far as the call."""

    def __str__(self) -> str:
        return (
            "The run has batches that are neither cancelled nor read, so its cost is incomplete. No worker has their "
            f"credentials. The next request of any run to {self.url} with the same credentials will supply them. "
            "Until then the provider may go on with the batches and bill them, unless you cancel them in its console."
        )

    def remedies(self) -> Iterator[Remedy]:
        if self.was_cancelled:
            yield Remedy("If the code still makes the call, start a worker", "worker", Blank("APP"))


@dataclass(frozen=True)
class CannotDefer(Cause, code="cannot_defer"):
    run_id: str
    node: str
    reason: str

    def __str__(self) -> str:
        return (
            f"A model call of {self.node!r} cannot be deferred, and was not made. {self.reason} "
            "To make that node's calls at the ordinary price, give it defer=False."
        )

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Deploy the change, then go on", "resume", self.run_id)


@dataclass(frozen=True)
class RequestChanged(Cause, code="deferred_request_changed"):
    """A step that was woken did not ask for what it had waited for, so it might go on paying for ever."""

    run_id: str
    node: str
    before: str
    after: str

    def __str__(self) -> str:
        return (
            f"A step of {self.node!r} waited for one request and then made another: `{self.before}` became "
            f"`{self.after}`. A deferred step runs again to get its answer, so its requests must hold nothing that "
            "changes, such as the time or a random id."
        )

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Deploy a fix unless the change was meant, then pay for the new requests", "resume", self.run_id)


@dataclass(frozen=True)
class BatchRefused(Cause, code="batch_refused"):
    run_id: str
    host: str
    message: str

    def __str__(self) -> str:
        return (
            f"The deferred calls to {self.host} cannot go on. {self.message} "
            "To make a node's calls at the ordinary price, give it defer=False."
        )

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Put it right, then go on", "resume", self.run_id)


@dataclass(frozen=True)
class BatchInDoubt(Cause, code="batch_in_doubt"):
    """The provider may be working on a batch that cannot be found."""

    run_id: str
    host: str
    requests: int
    sent_at: str
    message: str

    def __str__(self) -> str:
        return (
            f"A batch of {counted(self.requests, 'request')} was sent to {self.host} at {self.sent_at}, and cannot be "
            f"identified there. {self.message} Look for it in the provider's console, and cancel it if it is running."
        )

    def remedies(self) -> Iterator[Remedy]:
        yield Remedy("Then submit its requests again", "resume", self.run_id)
