"""Looks through the results that no orchestrator has read yet, as while their partitions belong to one that is dead."""

import time
from collections.abc import Collection

from fanfold_orchestrator.core.messages import ResultMessage, StepLost, interpret
from fanfold_schemas.ids import parse_step_id, read_ids
from fanfold_topics.admin import Admin
from fanfold_topics.headers import headers_of
from fanfold_topics.names import ORCHESTRATOR, Names
from fanfold_topics.reader import origin

_MOST_RECORDS = 20_000
_MOST_SECONDS = 3.0


def unanswered(admin: Admin, names: Names, suspects: Collection[StepLost]) -> set[StepLost] | None:
    """Those for which no unread record speaks. None if there are too many records to look through."""
    group, ends = names.group(ORCHESTRATOR), admin.end_offsets(admin.places([names.results]))
    starts = admin.positions(group, list(ends))
    if not ends or sum(ends.values()) - sum(starts.values()) > _MOST_RECORDS:
        return None
    run_ids, give_up_at = {suspect.run_id for suspect in suspects}, time.monotonic() + _MOST_SECONDS
    answered = set()
    for records in admin.records(group, starts, ends):
        if time.monotonic() > give_up_at:
            return None
        for record in records:
            if (ids := read_ids(headers_of(record))).run_id in run_ids:
                message = interpret(names, names.results, ids, origin(record), record.value() or b"")
                answered.update(message.steps if isinstance(message, ResultMessage) else [parse_step_id(ids.step_id)])
    return {suspect for suspect in suspects if suspect.step not in answered}
