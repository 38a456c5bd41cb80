"""An error as text: what happened, and then a line for each remedy."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from fanfold.presentation.commands import as_command
from fanfold.presentation.views import CauseView
from fanfold_schemas.errors import FanfoldError, Remedy

Wording = Callable[[Remedy], str | None]
"""Writes a remedy for one interface, or gives None if that interface cannot carry it out."""


def remedy_lines(remedies: Iterable[Remedy], wording: Wording = as_command) -> list[str]:
    """Each remedy's purpose, followed by what to type."""
    return [f"{remedy.purpose}: {text}" for remedy in remedies if (text := wording(remedy))]


def with_remedies(message: str, remedies: Iterable[Remedy], wording: Wording = as_command) -> str:
    """`message`, with the remedies indented below it."""
    return "\n  ".join([message, *remedy_lines(remedies, wording)])


def error_text(error: FanfoldError, wording: Wording = as_command) -> str:
    """The same whichever interface the error has already passed through."""
    return with_remedies(error.message, error.remedies(), wording)


def cause_text(cause: CauseView) -> str:
    """Its message, with its commands below."""
    return with_remedies(cause.message, (remedy.remedy() for remedy in cause.remedies))


@contextmanager
def errors_worded(wording: Wording) -> Iterator[None]:
    """Makes the `str` of an error that leaves the block end with its remedies."""
    try:
        yield
    except FanfoldError as error:
        error.args = (error_text(error, wording),)
        raise
