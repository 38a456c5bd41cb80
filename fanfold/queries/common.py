"""What the queries share: filters, stored values, graphs and the wording of advice."""

import difflib
import time
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from fanfold.presentation.commands import command as command
from fanfold_foundation.blobs import PostgresValues
from fanfold_foundation.postgres import Session
from fanfold_schemas import values
from fanfold_schemas.durations import Duration, seconds
from fanfold_schemas.errors import FanfoldError, NotFound, Refused
from fanfold_schemas.graph import GraphSpec, parse_graph

Moment = datetime | Duration
"""A time, as a `datetime` or in ISO 8601, or how long ago."""

MAX_PAGE = 10_000

_graphs: dict[str, GraphSpec] = {}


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


def store_of(session: Session) -> PostgresValues:
    return PostgresValues(lambda action: action(session))


def loaded(session: Session, value: bytes | None) -> Any:
    """The content of a value, wherever it is kept."""
    return values.parse(values.resolve(store_of(session), value)) if value else None


def graph_of(session: Session, graph_hash: str) -> GraphSpec:
    if graph_hash not in _graphs:
        spec = session.value("SELECT spec FROM ns.graphs WHERE hash = %s", [graph_hash])
        if spec is None:
            raise NotFound(f"The graph {graph_hash} is not registered. Start a worker that serves it.")
        _graphs[graph_hash] = parse_graph(spec)
    return _graphs[graph_hash]


def not_found(what: str, name: str, known: Iterable[str], remedy: str = "") -> NotFound:
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, 1):
        hint = f" Did you mean {close[0]!r}?"
    else:
        hint = f" There is: {', '.join(names[:20])}." if names else ""
    return NotFound(f"There is no {what} {name!r}.{hint} {remedy}".rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
