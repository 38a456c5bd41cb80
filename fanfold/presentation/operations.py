"""The operations that a remedy can name, with the command and the client's method that perform each."""

from dataclasses import dataclass

from fanfold_schemas.errors import Remedy


@dataclass(frozen=True)
class Operation:
    """How one operation takes its arguments."""

    command: str
    """The words that follow `fanfold`."""
    positional: tuple[str, ...] = ()
    """The names of the method's positional parameters, in order."""
    operands: tuple[str, ...] = ()
    """The parameters that the command takes without an option's name, in order."""
    in_client: bool = True


_RUN = ("run_id",)
_NODE = ("run_id", "node")
_LETTERS = ("ids",)

OPERATIONS = {
    "trigger": Operation("trigger", ("workflow", "input"), ("workflow",)),
    "signal": Operation("signal", (*_NODE, "payload"), (*_NODE, "label")),
    "pause": Operation("pause", _RUN, _RUN),
    "resume": Operation("resume", _RUN, _RUN),
    "cancel": Operation("cancel", (*_RUN, "undo"), _RUN),
    "tune": Operation("tune", _RUN, _RUN),
    "pause_consumer": Operation("pause", ("name",)),
    "resume_consumer": Operation("resume", ("name",)),
    "redrive": Operation("dlq redrive", _LETTERS, _LETTERS),
    "resolve": Operation("dlq resolve", _LETTERS, _LETTERS),
    "discard": Operation("dlq discard", _LETTERS, _LETTERS),
    "resolve_effect": Operation("effects resolve", ("id", "verdict", "result"), ("id", "verdict")),
    "rerun": Operation("rerun", _RUN, _RUN),
    "replay": Operation("replay", ("consumer", "to"), ("consumer",)),
    "delete": Operation("runs delete", ("run_ids",), ("run_ids",)),
    "get": Operation("runs show", (*_RUN, "generation"), _RUN),
    "runs": Operation("runs list"),
    "output": Operation("runs output", (*_NODE, "generation"), _NODE),
    "items": Operation("runs items", _NODE, _NODE),
    "item": Operation("runs items", (*_NODE, "key"), _NODE),
    "waits": Operation("waits list", _RUN),
    "letters": Operation("dlq list"),
    "letter": Operation("dlq show", ("id",), ("id",)),
    "dlq_status": Operation("dlq status"),
    "effects": Operation("effects list", _RUN),
    "diff": Operation("diff", (*_RUN, "a", "b"), (*_RUN, "a", "b")),
    "stats": Operation("stats"),
    "migrate": Operation("migrate", ("app",), ("app",), in_client=False),
    "worker": Operation("worker", ("app", "consumers"), ("app", "consumers"), in_client=False),
    "orchestrator": Operation("orchestrator", in_client=False),
    "local": Operation("local", ("action",), ("action",), in_client=False),
    "topics": Operation("topics", ("app",), ("app",), in_client=False),
    "doctor": Operation("doctor", in_client=False),
}


def named_arguments(remedy: Remedy) -> dict[str, object]:
    """All of a remedy's arguments, by the name of their parameter."""
    names = OPERATIONS[remedy.operation].positional[: len(remedy.arguments)]
    given = dict(zip(names, remedy.arguments, strict=True)) | remedy.options
    return {name: value for name, value in given.items() if value is not None}
