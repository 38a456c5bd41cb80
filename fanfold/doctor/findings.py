"""What a check of an installation finds."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "problem"]
    """A problem stops work or can lose it."""
    message: str
    remedy: str | None = None


def good(check: str, message: str) -> Finding:
    return Finding(check, "ok", message)


def warning(check: str, message: str, remedy: str) -> Finding:
    return Finding(check, "warning", message, remedy)


def problem(check: str, message: str, remedy: str) -> Finding:
    return Finding(check, "problem", " ".join(message.split()), remedy)


def failure(check: str, error: Exception, remedy: str) -> Finding:
    """`remedy` is for an error that does not end in its own."""
    cause, _, own = str(error).rpartition(" Check ")
    return problem(check, cause, f"Check {own}") if cause else problem(check, str(error), remedy)
