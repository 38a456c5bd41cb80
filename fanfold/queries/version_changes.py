"""In words, how a version differs from what is deployed."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple
from typing import Any

from fanfold_consumers.app import Declaration
from fanfold_foundation.postgres import Session
from fanfold_schemas.contracts import node_differences, tuning_differences
from fanfold_schemas.durations import spoken
from fanfold_schemas.graph import GraphSpec
from fanfold_schemas.schema_changes import schema_changes
from fanfold_schemas.sentences import counted
from fanfold_schemas.statuses import ENDED
from fanfold_topics.names import Names

_PAST_RETENTION = """
    SELECT count(*) FROM ns.runs WHERE workflow = %s AND status = ANY (%s) AND parent IS NULL AND NOT deleting
    AND updated_at < ns.now() - %s"""
_WITH_OTHER_SOURCE = """
    SELECT count(DISTINCT id) FROM ns.live_workers w JOIN ns.workers USING (id), jsonb_each(w.serving) s
    WHERE s.value -> 'versions' ->> %s::text = %s AND s.value ->> 'trial' = '' AND source NOT IN ('', %s)"""

Rows = Mapping[str, tuple[Any, ...]]
"""By name."""


def graph_changes(old: GraphSpec, new: GraphSpec) -> Iterator[str]:
    yield from (f"input: {change}" for change in schema_changes(old.input_schema, new.input_schema))
    for name in dict.fromkeys(node.name for node in (*new.nodes, *old.nodes)):
        found = list(node_differences(old, new, name))
        if name in old.by_name and name in new.by_name:
            found += tuning_differences(old.by_name[name], new.by_name[name])
        yield from (f"node {name}: {text}" for text in dict.fromkeys(each.text for each in found))


def source_changes(session: Session, graph: GraphSpec, source: str) -> Iterator[str]:
    if source and (count := session.value(_WITH_OTHER_SOURCE, [graph.workflow, graph.version, source])):
        yield f"source files: these differ from those of {counted(count, 'live worker')}, and take precedence"


def retention_changes(session: Session, workflow: str, declared: Declaration) -> Iterator[str]:
    old = session.value("SELECT retain FROM ns.workflows WHERE name = %s", [workflow])
    if old != declared.retain:
        was, now = ("ever" if seconds is None else spoken(seconds) for seconds in (old, declared.retain))
        yield f"retain: ended runs were kept for {was}, and are now kept for {now}"
        if declared.retain and (count := session.value(_PAST_RETENTION, [workflow, list(ENDED), declared.retain])):
            yield f"retain: this deletes {counted(count, 'run')} that ended longer ago"


def schedule_changes(session: Session, workflow: str, declared: Declaration) -> Iterator[str]:
    sql = "SELECT name, cron, timezone, missed, overlap, trigger FROM ns.schedules WHERE workflow = %s"
    new = {each.name: astuple(each)[2:] for each in declared.schedules}
    columns = "cron", "timezone", "missed=", "overlap=", "input, priority, labels or budget"
    return _row_changes("schedule", _by_name(session, sql, workflow), new, columns)


def subscription_changes(session: Session, declared: Declaration) -> Iterator[str]:
    sql = "SELECT name, topic, types, node FROM ns.subscriptions WHERE consumer = ANY (%s)"
    old = _by_name(session, sql, [consumer.name for consumer in declared.consumers])
    new = {name: row for name, row in old.items() if name in declared.subscribers}
    if each := declared.subscription:
        new[each.name] = each.topic_in(Names(session.namespace)), list(each.types), each.node
    return _row_changes("subscription", old, new, ("source", "choice of events", "node="))


def consumer_changes(session: Session, policies: Rows) -> Iterator[str]:
    sql = """SELECT name, owner, respond_within, redrive_limit, redrive_after, external_slots FROM ns.consumers
             WHERE name = ANY (%s)"""
    columns = "owner=", "respond_within=", "limit of redrives", "delay before a redrive", "external= or slots="
    return _row_changes("consumer", _by_name(session, sql, list(policies)), policies, columns)


def _by_name(session: Session, sql: str, parameter: object) -> Rows:
    return {row[0]: row[1:] for row in session.rows(sql, [parameter])}


def _row_changes(kind: str, old: Rows, new: Rows, columns: tuple[str, ...]) -> Iterator[str]:
    for name in sorted(old.keys() | new.keys()):
        if name not in old or name not in new:
            yield f"{kind} {name}: it is {'new' if name in new else 'removed'}"
            continue
        for column, was, now in zip(columns, old[name], new[name], strict=True):
            if was != now:
                yield f"{kind} {name}: its {column} has changed"
