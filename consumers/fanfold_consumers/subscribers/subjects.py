"""Gives each event the subject that it had before any node was renamed, and records the subjects."""

import json
from collections.abc import Sequence

from fanfold_consumers.app import Subscription
from fanfold_consumers.effects.postgres_subjects import lineages
from fanfold_consumers.ports.subjects import EventPlace
from fanfold_consumers.subscribers.deliveries import Arrival
from fanfold_foundation.postgres import Session
from fanfold_schemas.deliveries import event_facts
from fanfold_schemas.ids import digest
from fanfold_schemas.limits import bounded
from fanfold_schemas.subjects import first_run_id

# In order, so that two workers who read the same events lock the rows alike.
_RECORD = """
    INSERT INTO ns.subjects AS s (id, subscriber, tree, era, workflow, type, stops, nodes, first_at)
    SELECT * FROM json_to_recordset(%s::json) AS new (
        id text, subscriber text, tree text, era text, workflow text, type text, stops jsonb, nodes jsonb, at float8)
    ORDER BY id
    ON CONFLICT (id) DO UPDATE SET replaced_at = NULL WHERE s.replaced_at IS NOT NULL"""


def with_subjects(session: Session, subscription: Subscription, arrivals: Sequence[Arrival]) -> list[Arrival]:
    events = {number: arrival.event for number, arrival in enumerate(arrivals) if arrival.event and not arrival.error}
    places = [
        EventPlace(each["run_id"], each["generation"], bounded(each["node"]), each["visit"], bounded(each["key"]))
        for each in events.values()
    ]
    settled, rows = list(arrivals), dict[str, object]()
    selection = digest(subscription.workflow, sorted(subscription.types), subscription.node)[:12]
    for (number, event), lineage in zip(events.items(), lineages(session, places), strict=True):
        if lineage is None:
            continue
        path = lineage.path
        facts = event_facts(subscription.identity, {**event, "run_id": first_run_id(path), "node": path[-1].first_name})
        settled[number] = arrivals[number]._replace(facts={**arrivals[number].facts, **facts})
        row = {
            "id": facts["subject"],
            "subscriber": subscription.identity,
            "tree": path[0].run_id,
            "era": f"{selection}/{lineage.rerun_at}",
            "workflow": subscription.workflow,
            "type": event["type"],
            "stops": [(each.first_name, each.lap, each.key) for each in path],
            "nodes": [(each.node, each.graph.hash) for each in path],
            "at": event["at"],
        }
        rows.setdefault(facts["subject"], row)
    if rows:
        session.execute(_RECORD, [json.dumps(list(rows.values()))])
    return settled
