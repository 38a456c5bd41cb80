"""What a subscriber's effects and messages belong to."""

import hashlib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from fanfold_schemas.commands import Delivery, explain
from fanfold_schemas.errors import Refused


def event_facts(subscriber: str, event: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Delivery` that come from its event. Raises `Refused`.

    The subject is the same for the events that a rerun publishes again. Effects are stored under it, and a migration
    has the same formula, so it must never change.
    """
    parts = subscriber, event["run_id"], event["type"], event["node"], event.get("visit", 1), event["key"]
    subject = hashlib.sha256("\n".join(map(str, parts)).encode()).hexdigest()[:32]
    facts = {"subject": subject, "event_id": event["id"], "event_at": event["at"], "generation": event["generation"]}
    try:
        Delivery(origin="", cause=event["run_id"], **facts)
    except ValidationError as error:
        raise Refused(f"Not a valid event: {explain(error)}") from None
    return facts
