"""Applies the SQL migrations, and checks that a database fits this code."""

import time
from importlib.resources import files

import psycopg

from fanfold_foundation.postgres import ORCHESTRATOR_ROLE, WORKER_ROLE, Database, Session
from fanfold_foundation.settings import Settings
from fanfold_schemas.causes.setup import MigrationForbidden, MigrationMissing
from fanfold_schemas.errors import FanfoldError

_ROLES = (ORCHESTRATOR_ROLE, WORKER_ROLE)
# One lock for every namespace, because they share the roles.
_LOCK = 0x66616E666F6C64
_PATIENCE = 60.0


def _migrations() -> dict[str, str]:
    paths = sorted((files("fanfold_schemas") / "migrations").iterdir(), key=lambda path: path.name)
    return {path.name.removesuffix(".sql"): path.read_text("utf-8") for path in paths}


def pending(session: Session) -> list[str]:
    """The migrations still to apply. Refuses a database that has one which this code lacks."""
    known = _migrations()
    exists = session.value(
        "SELECT 1 FROM pg_tables WHERE schemaname = %s AND tablename = 'migrations'", [session.namespace]
    )
    applied = {name for (name,) in session.rows("SELECT name FROM ns.migrations")} if exists else set()
    missing, unknown = [name for name in known if name not in applied], applied - known.keys()
    if unknown and missing:  # a later release would have applied all of ours first
        raise FanfoldError(
            f"The schema {session.namespace!r} has the migration {min(unknown)}, which this code does not know, and "
            f"lacks {missing[0]}. An unreleased or altered Fanfold migrated it. Use that code, or another namespace."
        )
    if unknown:
        raise FanfoldError(
            f"The database is newer than this code: it has the migration {max(unknown)}. Upgrade Fanfold here."
        )
    return missing


def require_current(database: Database) -> None:
    try:
        missing = database.patiently(pending, give_up=lambda: True)
    except psycopg.errors.InsufficientPrivilege:
        raise FanfoldError(
            f"This database user cannot read the schema {database.namespace!r}. "
            f"Log in as {' or '.join(_ROLES)}, or as a member of one."
        ) from None
    if missing:
        raise FanfoldError(MigrationMissing(database.namespace, missing[0]))


def migrate(settings: Settings) -> list[str]:
    """Bring the namespace's schema up to date, in one transaction. Returns what was applied."""
    database = Database(settings, "owner", size=1)
    deadline = time.monotonic() + _PATIENCE
    try:
        # Running services hold locks too, and a migration may lose a deadlock with one.
        return database.patiently(_migrate, lambda: time.monotonic() > deadline)
    except psycopg.errors.InsufficientPrivilege as error:
        raise FanfoldError(MigrationForbidden(str(error.diag.message_primary), _ROLES)) from None
    finally:
        database.close()


def _migrate(session: Session) -> list[str]:
    with session.transaction():
        # Whatever the server's default, so that after the lock we see what its last holder applied.
        session.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        if not pending(session):
            return []
        session.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
        return _apply(session)


def _apply(session: Session) -> list[str]:
    schema, roles = f'"{session.namespace}"', ", ".join(_ROLES)
    for role in _ROLES:
        if not session.value("SELECT 1 FROM pg_roles WHERE rolname = %s", [role]):
            session.execute(f"CREATE ROLE {role}; GRANT {role} TO CURRENT_USER")
    session.execute(
        f"""CREATE SCHEMA IF NOT EXISTS {schema};
            CREATE TABLE IF NOT EXISTS ns.migrations (name text PRIMARY KEY, at timestamptz NOT NULL DEFAULT now())"""
    )
    scripts, names = _migrations(), pending(session)
    for name in names:
        session.execute(scripts[name])
        session.execute("INSERT INTO ns.migrations (name) VALUES (%s)", [name])
    session.execute(
        f"""GRANT USAGE ON SCHEMA {schema} TO {roles};
            GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {roles};
            GRANT INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO fanfold_orchestrator;
            GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schema} TO fanfold_orchestrator;
            REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA {schema} FROM PUBLIC;
            GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA {schema} TO {roles}"""
    )
    return names
