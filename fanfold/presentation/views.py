"""Causes and remedies in the form that views hold and that the HTTP API sends."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from fanfold.presentation.calls import as_call
from fanfold.presentation.commands import as_command
from fanfold.presentation.operations import OPERATIONS, named_arguments
from fanfold_schemas.errors import Cause, FanfoldError, Remedy, Stated


@dataclass(frozen=True)
class RemedyView:
    """Something that can be done about a cause."""

    purpose: str
    """What it achieves, or when to choose it."""
    operation: str
    """The name of the client's method, or of the command if no client can do it."""
    arguments: dict[str, Any]
    """Its arguments by name. One that a person must fill in has a `placeholder`."""
    command: str
    """The command that does it, safe to paste into a shell."""
    call: str
    """The Python call that does it, or the command if no client can."""

    def remedy(self) -> Remedy:
        """The remedy that this shows, to word for another interface."""
        syntax, options = OPERATIONS[self.operation], dict(self.arguments)
        leading = list(takewhile(lambda name: name in options and name in syntax.operands, syntax.positional))
        return Remedy(self.purpose, self.operation, *[options.pop(name) for name in leading], **options)


@dataclass(frozen=True)
class CauseView:
    """Why something was refused, failed or stands still, and what can be done about it."""

    code: str
    """The kind of cause, for programs to test. It is `"stated"` if there is only a message."""
    message: str
    """What happened, in words. It names no command."""
    fields: dict[str, Any]
    """The facts of this kind of cause, by name."""
    remedies: list[RemedyView]
    """What can be done, with the likeliest first."""


def remedy_view(remedy: Remedy) -> RemedyView:
    return RemedyView(remedy.purpose, remedy.operation, named_arguments(remedy), as_command(remedy), as_call(remedy))


def cause_view(cause: Cause, message: str | None = None) -> CauseView:
    """`message` is for a text that says more than the cause does."""
    return _view(cause, str(cause) if message is None else message, cause.remedies())


def error_view(error: FanfoldError) -> CauseView:
    return _view(error.cause, error.message, error.remedies())


def _view(cause: Cause, message: str, remedies: Iterable[Remedy]) -> CauseView:
    fields = {} if isinstance(cause, Stated) else dict(vars(cause))
    return CauseView(cause.code, message, fields, [*map(remedy_view, remedies)])


def remedies_of(causes: Iterable[CauseView]) -> list[RemedyView]:
    """The remedies of several causes, each only once."""
    found: dict[str, RemedyView] = {}
    for cause in causes:
        for remedy in cause.remedies:
            found.setdefault(remedy.command, remedy)
    return list(found.values())
