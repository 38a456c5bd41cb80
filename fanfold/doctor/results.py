"""What a check of an installation finds."""

from dataclasses import dataclass
from typing import Literal

from fanfold.presentation.messages import remedy_lines
from fanfold.presentation.views import CauseView, cause_view
from fanfold_schemas.causes.setup import Misconfigured
from fanfold_schemas.errors import Cause, FanfoldError, Stated

Severity = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class CheckResult:
    check: str
    status: Severity
    """A problem stops work or can lose it."""
    message: str
    remedy: str | None = None
    cause: CauseView | None = None
    """What is wrong, as data."""


def good(check: str, message: str) -> CheckResult:
    return CheckResult(check, "ok", message)


def warning(check: str, cause: Cause | str, advice: str | None = None) -> CheckResult:
    return _result(check, "warning", cause, advice)


def problem(check: str, cause: Cause | str, advice: str | None = None) -> CheckResult:
    return _result(check, "problem", cause, advice)


def failure(check: str, error: Exception, advice: str) -> CheckResult:
    """`advice` is for an error that brings none of its own."""
    cause = error.cause if isinstance(error, FanfoldError) else Stated(str(error))
    if isinstance(cause, Misconfigured):
        return problem(check, cause.problem, cause.advice)
    return problem(check, cause, None if list(cause.remedies()) else advice)


def _result(check: str, status: Severity, cause: Cause | str, advice: str | None) -> CheckResult:
    """`advice` is a sentence that takes the place of the cause's remedies."""
    cause = Stated(cause) if isinstance(cause, str) else cause
    remedy = advice or "\n".join(remedy_lines(cause.remedies()))
    return CheckResult(check, status, " ".join(str(cause).split()), remedy, cause_view(cause))
