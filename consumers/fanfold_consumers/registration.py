"""Makes an app's topics, records its versions, and makes them current. Many processes may do so at once."""

from dataclasses import astuple
from typing import Literal

from pydantic import TypeAdapter

from fanfold_consumers.app import App, ConsumerSpec, Declaration, Subscription
from fanfold_consumers.subscribers import renames
from fanfold_foundation.postgres import Database, Session
from fanfold_foundation.settings import Settings
from fanfold_schemas.errors import FanfoldError
from fanfold_schemas.graph import GraphSpec
from fanfold_topics.admin import Admin, Topic, consumer_topics, event_topic
from fanfold_topics.names import ORCHESTRATOR, Names

Registrant = Literal["deploy", "worker", "local", "guest"]
"""Who registers an app, which decides the versions that become current.

| `deploy` | All of them.                                                                        |
| `worker` | Those that no deploy and no worker has made current before.                         |
| `local`  | All of them, without their schedules. It is `run` or `dev` on the local servers.    |
| `guest`  | Those of new workflows, without their schedules. It is a client, or either of those |
|          | commands on other servers.                                                          |
"""

DEFAULT_RESPOND_WITHIN = 86400.0
_EXTERNAL_SLOTS = 64
_DECLARATION = TypeAdapter(Declaration)

_CURRENT = "SELECT w.name, g.version FROM ns.workflows w JOIN ns.graphs g ON g.hash = w.graph WHERE w.name = ANY (%s)"
_GRAPH = "INSERT INTO ns.graphs (hash, workflow, spec, version) VALUES (%s, %s, %b, %s) ON CONFLICT DO NOTHING"
_VERSION = "INSERT INTO ns.versions (id, workflow, graph, declaration) VALUES (%s, %s, %s, %b) ON CONFLICT DO NOTHING"
_DEPLOYED = "UPDATE ns.versions SET deployed_at = ns.now(), deployed_by = %s WHERE id = %s"
_NEW_SOURCE = "INSERT INTO ns.sources VALUES (%s) ON CONFLICT DO NOTHING"
_DEPLOYED_SOURCE = "INSERT INTO ns.sources VALUES (%s) ON CONFLICT (digest) DO UPDATE SET deployed_at = ns.now()"
_WORKFLOW = """
    INSERT INTO ns.workflows (name, graph, retain) VALUES (%s, %s, %s)
    ON CONFLICT (name) DO UPDATE SET graph = excluded.graph, retain = excluded.retain, registered_at = ns.now()"""
_CONSUMER = """
    INSERT INTO ns.consumers (name, owner, respond_within, partitions, redrive_limit, redrive_after, external_slots)
    VALUES (%s, %s, %s, %s, %s, %s, %s) ON CONFLICT (name) DO UPDATE SET partitions = excluded.partitions"""
_CONSUMER_AND_POLICY = f"""{_CONSUMER}, owner = excluded.owner, respond_within = excluded.respond_within,
    redrive_limit = excluded.redrive_limit, redrive_after = excluded.redrive_after,
    external_slots = excluded.external_slots"""
_SUBSCRIPTION = """
    INSERT INTO ns.subscriptions AS old (name, consumer, topic, workflow, types, node, first_offsets)
    VALUES (%s, %s, %s, %s, %s::text[], %s, %s::bigint[])
    ON CONFLICT (name) DO UPDATE SET consumer = excluded.consumer, topic = excluded.topic,
        workflow = excluded.workflow, types = excluded.types, node = excluded.node,
        first_offsets = CASE old.topic WHEN excluded.topic THEN old.first_offsets ELSE excluded.first_offsets END"""
_DROP_SUBSCRIPTIONS = "DELETE FROM ns.subscriptions WHERE consumer = ANY (%s::text[]) AND name <> ALL (%s::text[])"
# New times count from now, so that changing them fires nothing for the past.
_SCHEDULE = """
    INSERT INTO ns.schedules AS old (workflow, name, cron, timezone, missed, overlap, trigger)
    VALUES (%s, %s, %s, %s, %s, %s, %s)
    ON CONFLICT (workflow, name) DO UPDATE SET cron = excluded.cron, timezone = excluded.timezone,
        missed = excluded.missed, overlap = excluded.overlap, trigger = excluded.trigger, due_at = NULL,
        settled_until = CASE (old.cron, old.timezone) WHEN (excluded.cron, excluded.timezone) THEN old.settled_until
                        ELSE excluded.settled_until END"""
_DROP_SCHEDULES = "DELETE FROM ns.schedules WHERE workflow = %s AND name <> ALL (%s::text[])"


def topics_of(app: App, settings: Settings) -> list[Topic]:
    names = Names(settings.namespace)
    sources = [each.topic_in(names) for each in app.subscriptions.values()]
    topics = [
        *consumer_topics(settings, ORCHESTRATOR),
        *(topic for spec in app.consumers.values() for topic in consumer_topics(settings, spec.name, spec.partitions)),
        *(event_topic(settings, workflow) for workflow in app.graphs if workflow not in app.subscriptions),
        *(Topic(name, settings.partitions, settings.topic_retention) for name in sources),
    ]
    return sorted({topic.name: topic for topic in topics}.values())


def register(
    app: App,
    settings: Settings,
    database: Database,
    default_owner: str | None = None,
    registrant: Registrant = "deploy",
    by: str = "",
) -> None:
    policies = {name: policy_of(spec, default_owner) for name, spec in app.consumers.items()}
    admin, names = Admin(settings), Names(settings.namespace)
    counts = admin.provision(topics_of(app, settings))
    starts = {name: _first_offsets(admin, database, each, names, counts) for name, each in app.subscriptions.items()}
    rolls_out = registrant in ("deploy", "worker")

    def write(session: Session) -> None:
        with session.transaction():
            session.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            session.execute("SELECT pg_advisory_xact_lock('ns.versions'::regclass::oid::int8)")
            current = dict(session.rows(_CURRENT, [list(app.graphs)]))
            chosen = _to_make_current(session, app, registrant, current)
            renames.check_subscribers(session, app, chosen, names)
            if app.source and registrant != "guest":  # as with versions, an old worker's restart undoes no deploy
                session.execute(_NEW_SOURCE if registrant == "worker" else _DEPLOYED_SOURCE, [app.source])
            owned = {each.name for name in chosen for each in app.declarations[name].consumers if registrant != "guest"}
            for name, (owner, respond_within, *rest) in policies.items():
                sql = _CONSUMER_AND_POLICY if name in owned else _CONSUMER
                session.execute(sql, [name, owner, respond_within, counts[names.work(name)], *rest])
            for workflow, graph in app.graphs.items():
                declared, is_current = app.declarations[workflow], current.get(workflow) == graph.version
                is_new_text = _record(session, graph, declared)
                if workflow in chosen or (is_current and is_new_text and registrant != "guest"):
                    session.execute(_WORKFLOW, [workflow, graph.hash, declared.retain])
                    session.execute("UPDATE ns.versions SET graph = %s WHERE id = %s", [graph.hash, graph.version])
                if workflow in chosen and not is_current:
                    session.execute(_DEPLOYED, [by, graph.version])
                if workflow in chosen:
                    _subscribe(session, declared, names, starts.get(workflow, []), registrant != "guest")
                    if declared.subscription:
                        renames.remember(session, app, declared.subscription, names)
                if rolls_out and (workflow in chosen or is_current):
                    session.execute("UPDATE ns.versions SET rolled_out = true WHERE id = %s", [graph.version])
                    if settings.schedules:
                        _schedule(session, workflow, declared)

    database.patiently(write)


def stored_declaration(session: Session, version: str) -> Declaration | None:
    """None for a version of 0.1.0, which stored only its graph."""
    data = session.value("SELECT declaration FROM ns.versions WHERE id = %s", [version])
    return _DECLARATION.validate_json(data) if data else None


def has_deployment(session: Session, app: App) -> bool:
    """Whether a deploy or a worker has ever made one of the app's workflows current."""
    sql = "SELECT EXISTS (SELECT FROM ns.versions WHERE workflow = ANY (%s) AND rolled_out)"
    return bool(session.value(sql, [list(app.graphs)]))


def policy_of(spec: ConsumerSpec, default_owner: str | None) -> tuple[str, float, int, float | None, int | None]:
    """Its owner, response time, redrive limit, redrive delay and external slots."""
    owner = spec.owner or default_owner
    respond_within = spec.respond_within or (DEFAULT_RESPOND_WITHIN if default_owner else None)
    if not owner or not respond_within:
        raise FanfoldError(
            f"Nobody answers for the dead letters of the consumer {spec.name!r}: it has no "
            f"{'response time' if owner else 'owner'}. "
            'Give its Workflow or Consumer both, such as owner="ml-oncall", respond_within="4h".'
        )
    slots = (spec.slots or _EXTERNAL_SLOTS) if spec.external else None
    return owner, respond_within, spec.redrive_limit, spec.redrive_after, slots


def _to_make_current(session: Session, app: App, registrant: Registrant, current: dict[str, str]) -> set[str]:
    if registrant == "worker":
        sql = "SELECT workflow FROM ns.versions WHERE id = ANY (%s) AND rolled_out"
        rows = session.rows(sql, [[graph.version for graph in app.graphs.values()]])
        return app.graphs.keys() - {workflow for (workflow,) in rows}
    if registrant == "guest":
        # A new subscriber would act on all the events of a deployment.
        beside = app.subscriptions.keys() if has_deployment(session, app) else set()
        return app.graphs.keys() - current.keys() - beside
    return set(app.graphs)


def _record(session: Session, graph: GraphSpec, declared: Declaration) -> bool:
    """Returns whether the graph is new. Its version may not be, if only a description differs."""
    session.execute(_VERSION, [graph.version, graph.workflow, graph.hash, _DECLARATION.dump_json(declared)])
    return bool(session.execute(_GRAPH, [graph.hash, graph.workflow, graph.json, graph.version]).rowcount)


def _subscribe(session: Session, declared: Declaration, names: Names, offsets: list[int], drops_others: bool) -> None:
    if each := declared.subscription:
        source = (each.topic_in(names), each.workflow, list(each.types), each.node)
        session.execute(_SUBSCRIPTION, [each.name, each.consumer, *source, offsets])
    if drops_others:
        consumers = [consumer.name for consumer in declared.consumers]
        session.execute(_DROP_SUBSCRIPTIONS, [consumers, list(declared.subscribers)])


def _schedule(session: Session, workflow: str, declared: Declaration) -> None:
    for schedule in declared.schedules:
        session.execute(_SCHEDULE, astuple(schedule))
    session.execute(_DROP_SCHEDULES, [workflow, [schedule.name for schedule in declared.schedules]])


def _first_offsets(
    admin: Admin, database: Database, subscription: Subscription, names: Names, counts: dict[str, int]
) -> list[int]:
    topic = subscription.topic_in(names)
    if subscription.formerly:
        found = database.patiently(lambda s: renames.inherited_offsets(s, admin, subscription, names, counts[topic]))
        if found is not None:
            return found
    places = [(topic, partition) for partition in range(counts[topic])] if subscription.latest else []
    ends = admin.end_offsets(places)
    return [ends[place] for place in places]
