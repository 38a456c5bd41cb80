"""The wording that load-time refusals share."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fanfold_schemas.errors import FanfoldError, WorkflowError
from fanfold_schemas.ids import NAME_PATTERN
from fanfold_schemas.sentences import did_you_mean
from fanfold_topics.names import ORCHESTRATOR


@contextmanager
def errors_about(subject: str) -> Iterator[None]:
    """Begins the message of any error in the block with `subject`, which names the declaration at fault."""
    try:
        yield
    except FanfoldError as error:
        raise WorkflowError(f"{subject}: {error.message}") from None


def suggest(wrong: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    return did_you_mean(str(wrong), choices) or (f"Choose from {listed(choices)}." if choices else "There are none.")


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def check_name(name: object, of: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        raise WorkflowError(
            f"{name!r} cannot name a {of}, because it becomes part of a topic's name. "
            "Use up to 120 ASCII letters, digits, '_', '.' and '-', starting with a letter."
        )
    if name == ORCHESTRATOR:
        raise WorkflowError(f"The name {name!r} is reserved. Give the {of} another.")
