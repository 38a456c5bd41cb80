"""Makes an app's topics, and records what it declares. Many workers may do so at once."""

from dataclasses import astuple

from fanfold_consumers.app import App, ConsumerSpec, Subscription
from fanfold_foundation.postgres import Database, Session
from fanfold_foundation.settings import Settings
from fanfold_schemas.errors import FanfoldError
from fanfold_topics.admin import Admin, Topic, consumer_topics, event_topic
from fanfold_topics.names import ORCHESTRATOR, Names

DEFAULT_RESPOND_WITHIN = 86400.0
_EXTERNAL_SLOTS = 64

_GRAPH = "INSERT INTO ns.graphs (hash, workflow, spec) VALUES (%s, %s, %b) ON CONFLICT DO NOTHING"
_WORKFLOW = """
    INSERT INTO ns.workflows (name, graph, retain) VALUES (%s, %s, %s)
    ON CONFLICT (name) DO UPDATE SET graph = excluded.graph, retain = excluded.retain, registered_at = ns.now()"""
_CONSUMER = """
    INSERT INTO ns.consumers (name, owner, respond_within, partitions, redrive_limit, redrive_after, external_slots)
    VALUES (%s, %s, %s, %s, %s, %s, %s)
    ON CONFLICT (name) DO UPDATE SET owner = excluded.owner, respond_within = excluded.respond_within,
        partitions = excluded.partitions, redrive_limit = excluded.redrive_limit,
        redrive_after = excluded.redrive_after, external_slots = excluded.external_slots"""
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


def register(app: App, settings: Settings, database: Database, default_owner: str | None = None) -> None:
    consumers = [spec for _, spec in sorted(app.consumers.items())]
    ownership = {spec.name: _ownership(spec, default_owner) for spec in consumers}
    admin, names = Admin(settings), Names(settings.namespace)
    subscriptions = {each: each.topic_in(names) for _, each in sorted(app.subscriptions.items())}
    counts = admin.provision(topics_of(app, settings))
    starts = {each: _first_offsets(admin, each, topic, counts[topic]) for each, topic in subscriptions.items()}

    def write(session: Session) -> None:
        with session.transaction():  # in the order of their names, so that two workers cannot deadlock
            for workflow, graph in sorted(app.graphs.items()):
                session.execute(_GRAPH, [graph.hash, workflow, graph.json])
                session.execute(_WORKFLOW, [workflow, graph.hash, app.retention.get(workflow)])
            for spec in consumers:
                policy = (spec.redrive_limit, spec.redrive_after)
                slots = (spec.slots or _EXTERNAL_SLOTS) if spec.external else None
                partitions = counts[names.work(spec.name)]
                session.execute(_CONSUMER, [spec.name, *ownership[spec.name], partitions, *policy, slots])
            for each, topic in subscriptions.items():
                source = (topic, each.workflow, list(each.types), each.node)
                session.execute(_SUBSCRIPTION, [each.name, each.consumer, *source, starts[each]])
            session.execute(_DROP_SUBSCRIPTIONS, [list(app.consumers), list(app.subscriptions)])

    database.patiently(write)


def register_schedules(app: App, database: Database) -> None:
    """Make the schedules of the app's workflows those that its code declares."""

    def write(session: Session) -> None:
        for workflow in app.graphs:
            own = [schedule for schedule in app.schedules if schedule.workflow == workflow]
            for schedule in own:
                session.execute(_SCHEDULE, astuple(schedule))
            session.execute(_DROP_SCHEDULES, [workflow, [schedule.name for schedule in own]])

    database.patiently(write)


def _first_offsets(admin: Admin, subscription: Subscription, topic: str, partitions: int) -> list[int]:
    places = [(topic, partition) for partition in range(partitions)] if subscription.latest else []
    ends = admin.end_offsets(places)
    return [ends[place] for place in places]


def _ownership(spec: ConsumerSpec, default_owner: str | None) -> tuple[str, float]:
    owner = spec.owner or default_owner
    respond_within = spec.respond_within or (DEFAULT_RESPOND_WITHIN if default_owner else None)
    if not owner or not respond_within:
        raise FanfoldError(
            f"Nobody answers for the dead letters of the consumer {spec.name!r}: it has no "
            f"{'response time' if owner else 'owner'}. "
            'Give its Workflow or Consumer both, such as owner="ml-oncall", respond_within="4h".'
        )
    return owner, respond_within
