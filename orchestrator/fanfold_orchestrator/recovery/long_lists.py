"""Checks the long lists in results outside the loop, which would otherwise hold its locks while it read them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from fanfold_foundation.blobs import PostgresValues
from fanfold_foundation.postgres import Session
from fanfold_orchestrator.core.messages import Message, ResultMessage, interpret
from fanfold_orchestrator.store import unchecked
from fanfold_schemas import values
from fanfold_schemas.errors import Refused, Unavailable
from fanfold_schemas.validation import check_of
from fanfold_topics.names import Names

_MOST_PARTS_IN_THE_LOOP = 8


def _lists(result: ResultMessage) -> Iterator[tuple[bytes, int]]:
    """Each output that is a list in chunks, with how many it has."""
    for outcome in result.result["outcomes"]:
        if values.is_reference(output := outcome["output"]):
            with suppress(ValueError):
                if "chunks" in (target := values.check_reference(output)) and target["run"] == result.ids.run_id:
                    yield output, target["parts"]


def has_long_lists(message: ResultMessage) -> bool:
    return b'"chunks"' in message.record and sum(parts for _, parts in _lists(message)) > _MOST_PARTS_IN_THE_LOOP


class ListChecker:
    def __init__(
        self, names: Names, hand_over: Callable[[Sequence[Message]], bool], stopping: Callable[[], bool]
    ) -> None:
        """`hand_over` returns whether the loop has applied the messages."""
        self._names, self._hand_over, self._stopping = names, hand_over, stopping

    def __call__(self, session: Session) -> None:
        while not self._stopping() and (waiting := unchecked.take(session)):
            message = interpret(self._names, self._names.results, waiting.ids, waiting.origin, waiting.record)
            if isinstance(message, ResultMessage) and (place := unchecked.node_of(session, waiting)):
                (graph, node), store = place, self._values(session, waiting.id)
                message.checked_lists = verdicts = dict[tuple[str, str, bytes], Exception | None]()
                for output, _ in _lists(message) if graph.by_name[node].many else ():
                    try:
                        check_of(graph, node).chunks(store, output)
                        verdicts[graph.hash, node, output] = None
                    except Refused as refusal:
                        verdicts[graph.hash, node, output] = refusal
            if self._hand_over([message]):
                unchecked.remove(session, waiting.id)

    def _values(self, session: Session, row: int) -> PostgresValues:
        renewed_at = time.monotonic()

        def read(action: Callable[[Session], Any]) -> Any:
            nonlocal renewed_at
            if self._stopping():
                raise Unavailable("The orchestrator is stopping.")
            if time.monotonic() > renewed_at + unchecked.LEASE_SECONDS / 3:
                renewed_at = time.monotonic()
                unchecked.renew(session, row)
            return action(session)

        return PostgresValues(read)
