"""Limits on the rate of model calls, and a call's place in the queue for one."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from fanfold_schemas.errors import FanfoldError

_USUAL_OUTPUT_TOKENS = 1000


@dataclass(frozen=True)
class Quota:
    """A provider's rate limit, for `http_client(quota=...)`. Calls wait for their turn, off their step's clock.

    Every call under one `name` shares it, in all workers and workflows. Give at least one of the two limits.
    """

    name: str
    """Usually the provider's account, or the account and the model."""
    requests_per_minute: float | None = field(default=None, kw_only=True)
    """How many calls may be sent in any minute."""
    tokens_per_minute: float | None = field(default=None, kw_only=True)
    """How many tokens they may use in any minute, input and output together."""

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isprintable() and 0 < len(self.name) <= 200):
            raise FanfoldError(f"{self.name!r} cannot name a quota. Use 1 to 200 printable characters.")
        given = [limit for limit in (self.requests_per_minute, self.tokens_per_minute) if limit is not None]
        if not given or not all(isinstance(limit, int | float) and limit > 0 for limit in given):
            raise FanfoldError(f"Give the quota {self.name!r} requests_per_minute or tokens_per_minute, above 0.")


@dataclass(frozen=True)
class RequestSize:
    """What can be told of a request's tokens before it is sent."""

    input_tokens: int
    max_output_tokens: int | None

    @property
    def guessed_output_tokens(self) -> int:
        return _USUAL_OUTPUT_TOKENS if self.max_output_tokens is None else self.max_output_tokens


class Reservation(Protocol):
    """One call's share of a quota."""

    granted: Future[None]
    """Done when the call may be sent."""

    def settle(self, input_tokens: int, output_tokens: int) -> None:
        """Charge what the call used in place of what was reserved."""

    def withdraw(self) -> None:
        """The call will not be sent."""
