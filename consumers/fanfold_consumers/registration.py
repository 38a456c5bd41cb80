"""Makes an app's topics, and records its graphs and consumers. Many workers may do so at once."""

from fanfold_consumers.handlers import App, ConsumerSpec
from fanfold_foundation.postgres import Database, Session
from fanfold_foundation.settings import Settings
from fanfold_schemas.errors import FanfoldError
from fanfold_topics.admin import Admin, consumer_topics, event_topic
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


def register(app: App, settings: Settings, database: Database, default_owner: str | None = None) -> None:
    consumers = [spec for _, spec in sorted(app.consumers.items())]
    ownership = {spec.name: _ownership(spec, default_owner) for spec in consumers}
    counts = Admin(settings).provision(
        [
            *consumer_topics(settings, ORCHESTRATOR),
            *(topic for spec in consumers for topic in consumer_topics(settings, spec.name, spec.partitions)),
            *(event_topic(settings, workflow) for workflow in app.graphs),
        ]
    )
    names = Names(settings.namespace)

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

    database.patiently(write)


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
