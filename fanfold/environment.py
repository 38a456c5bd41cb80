"""Which servers to use, and setting a namespace up on them."""

import getpass
import os

from fanfold_foundation.migrator import migrate
from fanfold_foundation.postgres import Database
from fanfold_foundation.settings import Settings, load_settings
from fanfold_schemas.errors import FanfoldError
from fanfold_topics.admin import Admin, consumer_topics
from fanfold_topics.names import ORCHESTRATOR


def names_servers(settings: Settings) -> bool:
    """False if neither server is named, which means the local ones. Refuses one without the other."""
    database = settings.database_url or settings.worker_database_url or settings.orchestrator_database_url
    if bool(settings.kafka) != bool(database):
        given, lacking = ("KAFKA", "DATABASE_URL") if settings.kafka else ("DATABASE_URL", "KAFKA")
        raise FanfoldError(
            f"FANFOLD_{given} is set and FANFOLD_{lacking} is not. Set both, or neither to use the local servers."
        )
    return bool(database)


def on_local_servers(settings: Settings, start: bool = True) -> Settings | None:
    """`settings`, pointed at the local servers. None if they are down and `start` is false."""
    from fanfold.local import LocalServers

    servers = LocalServers()
    endpoints = servers.start() if start else servers.endpoints()
    if endpoints is None:
        return None
    properties = {**settings.librdkafka, **endpoints.librdkafka}
    return load_settings(**dict(settings) | vars(endpoints) | {"librdkafka": properties})


def with_servers(settings: Settings | None = None) -> Settings:
    """Settings that name servers. If `settings` do not, the local ones are started and migrated."""
    settings = settings or load_settings()
    if names_servers(settings):
        return settings
    local = on_local_servers(settings)
    assert local
    set_up(local)
    return local


def set_up(settings: Settings) -> list[str]:
    """Apply the migrations and make the orchestrator's topics. Returns the migrations that were applied."""
    applied = migrate(settings)
    Admin(settings).provision(consumer_topics(settings, ORCHESTRATOR))
    return applied


def set_up_if_owner(given: Settings) -> None:
    """For servers that `given` names, with the owner's URL. The local ones are set up when they are started."""
    if names_servers(given) and given.database_url:
        set_up(given)


def local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


def owned_locally(settings: Settings, database: Database) -> Settings:
    """Settings for a short-lived orchestrator. Its DLQ keeps the owner that it has, or else gets the local user."""
    from fanfold_consumers.registration import DEFAULT_RESPOND_WITHIN

    with database.session() as session:
        known = session.rows("SELECT owner, respond_within FROM ns.consumers WHERE name = %s", [ORCHESTRATOR])
    owner, respond_within = known[0] if known else (local_user(), DEFAULT_RESPOND_WITHIN)
    return settings.model_copy(
        update={"owner": settings.owner or owner, "respond_within": settings.respond_within or respond_within}
    )


def is_local(settings: Settings) -> bool:
    local = on_local_servers(settings, start=False)
    return local is not None and local.kafka == settings.kafka
