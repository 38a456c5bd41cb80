"""The errors that Fanfold shows to people, and the causes and remedies that they carry as data."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Blank:
    """An argument of a remedy that the person must fill in, such as `AMOUNT`."""

    placeholder: str


@dataclass(init=False)
class Remedy:
    """Something that a person can do about a cause. `fanfold.presentation` words it for each interface.

    `operation` is the name of a client's method, with its arguments. What no client can do has its command's name.
    """

    purpose: str
    operation: str
    arguments: tuple[object, ...]
    options: dict[str, object]

    def __init__(self, purpose: str, operation: str, /, *arguments: object, **options: object) -> None:
        self.purpose, self.operation, self.arguments = purpose, operation, arguments
        self.options = {name: value for name, value in options.items() if value is not None}


class Cause:
    """Why something was refused, failed or stands still. Each kind is a frozen dataclass in `fanfold_schemas.causes`.

    Its `str` says what happened, and names no command. Its code and fields are stored, so they must stay readable.
    """

    code: ClassVar[str]
    by_code: ClassVar[dict[str, type["Cause"]]] = {}

    def __init_subclass__(cls, code: str) -> None:
        if Cause.by_code.setdefault(code, cls) is not cls:
            raise TypeError(f"Two causes have the code {code!r}.")
        cls.code = code

    def remedies(self) -> Iterable[Remedy]:
        return ()

    def encode(self) -> str:
        return json.dumps({"code": self.code, **vars(self)}, separators=(",", ":"))


@dataclass(frozen=True)
class Stated(Cause, code="stated"):
    """A cause that is only a sentence, because no operation deals with it."""

    text: str

    def __str__(self) -> str:
        return self.text


class FanfoldError(Exception):
    """Base of every error that Fanfold raises on purpose. From a client, its `str` ends with the calls to try."""

    def __init__(self, cause: str | Cause = "", *, message: str | None = None) -> None:
        self.cause = cause if isinstance(cause, Cause) else Stated(str(cause))
        """What happened, as data: it has a `code`, and a field for each fact."""
        self.message = str(cause) if message is None else message
        """What happened, in words and without the remedies. It may say more than the cause does."""
        super().__init__(self.message)

    def remedies(self) -> Iterable[Remedy]:
        """What can be done about it."""
        return self.cause.remedies()


class WorkflowError(FanfoldError):
    """A workflow's declaration cannot be run."""


class NotFound(FanfoldError):
    """No such run, workflow, consumer, letter or effect."""


class Refused(FanfoldError):
    """A command or a value was understood, and cannot be accepted."""


class Unavailable(FanfoldError):
    """Kafka, Postgres or the orchestrator did not answer."""
