"""What the orchestrator reacts to, and how records become that."""

from dataclasses import dataclass, field
from typing import Literal

from fanfold_schemas.commands import Command, decode_command, decode_plain
from fanfold_schemas.envelopes import COMMAND, REFUSAL, RESULT, Refusal, Result, Undecodable
from fanfold_schemas.errors import Refused
from fanfold_schemas.ids import Ids, StepRef, complete, parse_step_ids
from fanfold_topics.names import Names


@dataclass(slots=True)
class Received:
    ids: Ids
    origin: str
    record: bytes


@dataclass(slots=True)
class ResultMessage(Received):
    result: Result
    steps: list[StepRef | None]
    """One for each outcome."""
    checked_lists: dict[tuple[str, str, bytes], Exception | None] | None = None
    """By graph, node and reference: the verdicts on its long lists, if they have been checked beforehand."""


@dataclass(slots=True)
class CommandMessage(Received):
    command: Command
    plain_at: float = field(default=0, kw_only=True)
    """When it was written, if that was as plain JSON, whose sender cannot know what has been deleted."""


@dataclass(slots=True)
class AdmittedCommand(CommandMessage):
    """One that was parked while a worker judged its value."""

    verdicts: dict[str, bytes]


@dataclass(slots=True)
class RefusalMessage(Received):
    refusal: Refusal


@dataclass(slots=True)
class Unusable(Received):
    reason: Literal["undecodable", "missing_ids", "refused", "unprocessable"]
    error: str


@dataclass(slots=True, frozen=True)
class TimerDue:
    """The time has come for a retry, a deadline, a wait's timeout, or a step whose deferred calls have an outcome."""

    run_id: str
    step: StepRef
    state: str
    """Of its item, when the timer was found."""


@dataclass(slots=True, frozen=True)
class StepLost:
    """Its result will never come."""

    run_id: str
    step: StepRef
    worker_died: bool
    """Or else its work record or its result has vanished."""
    crashed: bool = False
    """The worker's supervisor saw it end, so it did not just go with its machine."""


@dataclass(slots=True, frozen=True)
class CredentialsWanted:
    """A cancelled step's batch is still at its provider, and no worker has the credentials to cancel it."""

    run_id: str
    step: StepRef


@dataclass(slots=True, frozen=True)
class LateEffects:
    """An effect was completed after its generation had been compensated."""

    run_id: str
    generation: int


@dataclass(slots=True, frozen=True)
class DoubtSettled:
    """An item is held for an effect in doubt whose call has reported after all."""

    run_id: str
    generation: int


@dataclass(slots=True, frozen=True)
class DeferralDue:
    """Commands wait for this run, and it has either started or is not coming."""

    run_id: str
    in_vain: frozenset[str]
    """The ids of those to refuse if it still has not started."""


@dataclass(slots=True, frozen=True)
class Fault:
    """A rule raised an error for this generation, so it is halted to let the others go on."""

    run_id: str
    generation: int
    error: str


Message = Received | TimerDue | StepLost | CredentialsWanted | LateEffects | DoubtSettled | DeferralDue | Fault


def interpret(names: Names, topic: str, ids: Ids, origin: str, record: bytes, written_at: int = 0) -> Received:
    """Never raises: a record that cannot be used becomes `Unusable`."""
    try:
        if topic == names.results:
            return _result(ids, origin, record)
        # Offsets start again when a topic is made anew, so they alone do not identify a command.
        seed = f"{origin}@{written_at}"
        ids = complete(ids, seed)
        if is_enveloped := topic == names.commands or COMMAND.holds(record):
            command = decode_command(record)
        else:
            command = decode_plain(record, "trigger" if topic == names.triggers else "signal", seed, ids.run_id)
        if names.for_command(command.body.kind) != topic:
            raise Refused(f"A {command.body.kind} belongs on {names.for_command(command.body.kind)}, not on {topic}.")
        ids = ids._replace(run_id=getattr(command.body, "run_id", None) or ids[0])
        return CommandMessage(ids, origin, record, command, plain_at=0 if is_enveloped else written_at / 1000)
    except Undecodable as error:
        return Unusable(complete(ids, origin), origin, record, "undecodable", str(error))
    except Refused as error:
        return Unusable(complete(ids, origin), origin, record, "refused", str(error))


def _result(ids: Ids, origin: str, record: bytes) -> Received:
    if REFUSAL.holds(record):
        return RefusalMessage(complete(ids, origin), origin, record, REFUSAL.decode(record))
    result = RESULT.decode(record)
    if not (ids[0] and ids[1]):
        absent = "step_id" if ids.run_id else "run_id"
        error = f"The result has no {absent} header. Copy the headers of the work record."
        return Unusable(complete(ids, origin), origin, record, "missing_ids", error)
    if not result["outcomes"]:
        raise Refused("The result has no outcomes. Give one for each step of the work record.")
    steps = parse_step_ids([outcome["step_id"] for outcome in result["outcomes"]])
    return ResultMessage(ids if ids[2] else complete(ids, origin), origin, record, result, steps)
