"""When a step fails, which of its recorded answers may be the cause, so that its retry asks for them again."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fanfold_consumers.errors import Invalid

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

    id: str
    cache_key: str
    cached: bool
    rejections: int
    asked_at: float
    answered_at: float
    effects_made: int
    """How many effects the step had made when the answer came."""


def blamed(error: BaseException, answers: Sequence[UsedAnswer], effects_made: int) -> list[UsedAnswer]:
    # An answer that an effect may have been built on must stay the same.
    open_answers = [answer for answer in answers if answer.effects_made == effects_made]
    if not open_answers:
        return []
    # Calls that were under way together cannot be told apart.
    last = [answer for answer in open_answers if answer.answered_at >= open_answers[-1].asked_at]
    verdicts = {_is_about_an_answer(part) for part in _parts(error)}
    # If the error does not tell whether an answer caused it, the same answer gets one more try.
    if True not in verdicts and not (None in verdicts and all(answer.cached for answer in last)):
        return []
    # If new last answers have twice not helped, the bad one may be an earlier one.
    return open_answers if any(answer.rejections >= 2 for answer in last) else last


def _parts(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _parts(member)
    else:
        yield error


def _is_about_an_answer(error: BaseException | None) -> bool | None:
    """The outermost error of a known kind in its chain decides. None if there is none."""
    seen = set()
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
    return None
