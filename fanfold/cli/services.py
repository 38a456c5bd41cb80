"""The production services and their set-up."""

import sys
from contextlib import closing

from fanfold.cli.options import AppName, Json, Processes, load
from fanfold.cli.terminal import write, write_json
from fanfold.environment import local_user, names_servers, on_local_servers, set_up
from fanfold.services.supervisor import serve_orchestrator, serve_worker
from fanfold_foundation.logs import configure_logging
from fanfold_foundation.postgres import Database
from fanfold_foundation.settings import Settings, load_settings
from fanfold_schemas.errors import FanfoldError


def orchestrator() -> None:
    sys.exit(serve_orchestrator(production()))


def worker(app: AppName, /, *consumers: str, processes: Processes = 1) -> None:
    sys.exit(serve_worker(app, production(), consumers or None, processes))


def production() -> Settings:
    settings = load_settings()
    if not names_servers(settings):
        raise FanfoldError(
            "FANFOLD_KAFKA and FANFOLD_DATABASE_URL are not set, and a service never falls back to the local servers. "
            'Set both. For the local servers: eval "$(fanfold local env)"'
        )
    configure_logging()
    return settings


def migrate(app: str | None = None, /, *, json: Json = False) -> None:
    """With an APP, also deploy it."""
    given, loaded = load_settings(), None if app is None else load(app)
    is_local = not names_servers(given)
    settings = (is_local and on_local_servers(given)) or given
    applied = set_up(settings)
    report = None
    if loaded:
        from fanfold.cli.versions import write_deploy
        from fanfold.client.deploys import deploy_app

        with closing(Database(settings, "owner", size=1)) as database:
            report = deploy_app(loaded, settings, database, local_user() if is_local else None, False, None)
    if json:
        registered = list(loaded.graphs) if loaded else []
        done = {"namespace": settings.namespace, "applied": applied, "registered": registered, "deploy": report}
        return write_json(done)
    for name in applied:
        write(f"Applied {name}")
    if report:
        write_deploy(report)
    return write(f"The namespace {settings.namespace} is up to date.")
