"""When a step fails, which of its recorded answers may be the cause, so that its retry asks for them again."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fanfold_consumers.errors import Invalid, Reject
from fanfold_consumers.ports.model_log import AnswerRef
from fanfold_consumers.step.failures import chain_of, members_of
from fanfold_schemas.errors import FanfoldError

# These are matched against the names of an exception's classes, since the libraries may not be installed.
_ELSEWHERE = {
    "OSError", "APIError", "HTTPError", "DatabaseError", "InterfaceError", "DBAPIError", "PostgresError",
    "KafkaException", "BotoCoreError", "ClientError", "Unavailable", "MemoryError",
}  # fmt: skip
_UNREADABLE = {
    "ValueError", "LookupError", "TypeError", "AttributeError", "AssertionError", "SyntaxError", "ArithmeticError",
    "ValidationError", "YAMLError", "LengthFinishReasonError", "ContentFilterFinishReasonError",
}  # fmt: skip


class UsedAnswer(NamedTuple):
    """An answer that a handler was given."""

    ref: AnswerRef
    cached: bool
    truncated: bool
    asked_at: float
    answered_at: float
    effects_made: int
    """How many effects the step had made when the answer came."""


def blamed(
    error: BaseException,
    answers: Sequence[UsedAnswer],
    effects_made: int,
    rejections: Callable[[list[AnswerRef]], int],
) -> list[AnswerRef]:
    # An answer that an effect may have been built on must stay the same.
    open_answers = [answer for answer in answers if answer.effects_made == effects_made]
    if not open_answers:
        return []
    # Calls that were under way together cannot be told apart.
    last = [answer for answer in open_answers if answer.answered_at >= open_answers[-1].asked_at]
    verdicts = {_is_about_an_answer(part) for part in members_of(error)}
    # If the error does not tell whether an answer caused it, a whole answer gets one more try.
    if True not in verdicts and not (
        None in verdicts and (all(one.cached for one in last) or any(one.truncated for one in last))
    ):
        return []
    # If new last answers have twice not helped, the bad one may be an earlier one.
    goes_back = len(open_answers) > len(last) and rejections([answer.ref for answer in last]) >= 2
    return [answer.ref for answer in (open_answers if goes_back else last)]


def suggests_bad_answer(error: BaseException) -> bool:
    return any(map(_is_about_an_answer, members_of(error)))


def _is_about_an_answer(error: BaseException) -> bool | None:
    """The outermost error of a known kind in its chain decides. None if there is none."""
    for kind in map(type, chain_of(error)):
        names = {base.__name__ for base in kind.__mro__}
        if issubclass(kind, Invalid):
            return True
        if not issubclass(kind, Exception) or names & _ELSEWHERE:
            return False
        if names & _UNREADABLE:
            return True
    is_judgment = issubclass(type(error), Reject) and not issubclass(type(error), FanfoldError)  # the handler's own
    return is_judgment or None
