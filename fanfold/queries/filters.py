"""Turns the filters and page sizes that people give into SQL conditions."""

import time
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from fanfold_schemas.durations import Duration, seconds
from fanfold_schemas.errors import FanfoldError, Refused

Moment = datetime | Duration
"""A time, as a `datetime` or in ISO 8601, or how long ago."""

MAX_PAGE = 10_000


class Where:
    """SQL conditions, joined by AND, with their parameters."""

    def __init__(self, *always: str) -> None:
        self._conditions = ["true", *always]
        self.params: list[Any] = []

    def given(self, condition: str, value: object) -> "Where":
        """Add `condition` unless `value` is None. Every placeholder in it stands for `value`."""
        if value is not None:
            self._conditions.append(f"({condition})")
            self.params += [value] * condition.count("%s")
        return self

    def __str__(self) -> str:
        return " AND ".join(self._conditions)


def page_size(limit: int) -> int:
    if not 1 <= limit <= MAX_PAGE:
        raise Refused(f"A page holds 1 to {MAX_PAGE:,} rows. For more, pass the last row's id as `after`.")
    return limit


def one_of(given: str | Iterable[str] | None, allowed: Iterable[str], what: str) -> list[str] | None:
    """`given` as a list. A misspelt filter is refused, where it would otherwise match nothing."""
    if given is None:
        return None
    chosen, known = [given] if isinstance(given, str) else list(given), list(allowed)
    for name in chosen:
        if name not in known:
            raise Refused(f"{name!r} is not a {what}. Choose from: {', '.join(known)}.")
    return chosen


def epoch(moment: Moment | None) -> float | None:
    if moment is None:
        return None
    if isinstance(moment, datetime):
        return moment.timestamp()
    try:
        if isinstance(moment, str) and "-" in moment:
            return datetime.fromisoformat(moment).timestamp()
        return time.time() - seconds(moment)
    except (ValueError, FanfoldError):
        raise Refused(
            f"{moment!r} is not a time. Write how long ago, such as '2h', or a time such as '2030-01-31T09:00Z'."
        ) from None
