"""When a step fails, which of its recorded answers may be the cause, so that its retry asks for them again."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fanfold_consumers.errors import Invalid, Reject
from fanfold_consumers.ports.model_log import AnswerRef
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
    verdicts = {_is_about_an_answer(part) for part in _parts(error)}
    # If the error does not tell whether an answer caused it, a whole answer gets one more try.
    if True not in verdicts and not (
        None in verdicts and (all(one.cached for one in last) or any(one.truncated for one in last))
    ):
        return []
    # If new last answers have twice not helped, the bad one may be an earlier one.
    goes_back = len(open_answers) > len(last) and rejections([answer.ref for answer in last]) >= 2
    return [answer.ref for answer in (open_answers if goes_back else last)]


def suggests_bad_answer(error: BaseException) -> bool:
    return any(map(_is_about_an_answer, _parts(error)))


def _parts(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _parts(member)
    else:
        yield error


def _is_about_an_answer(error: BaseException | None) -> bool | None:
    """The outermost error of a known kind in its chain decides. None if there is none."""
    seen = set()
    is_judgment = isinstance(error, Reject) and not isinstance(error, FanfoldError)  # the handler's own
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        names = {kind.__name__ for kind in type(error).__mro__}
        if isinstance(error, Invalid):
            return True
        if not isinstance(error, Exception) or names & _ELSEWHERE:
            return False
        if names & _UNREADABLE:
            return True
        error = error.__cause__ or error.__context__
    return is_judgment or None
