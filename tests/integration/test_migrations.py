"""Migrations keep existing rows, are all or nothing, and may be run twice at once."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from harness import until

from fanfold import Workflow
from fanfold.presentation.messages import error_text
from fanfold_foundation import migrator
from fanfold_foundation.migrator import migrate, require_current
from fanfold_foundation.postgres import Database
from fanfold_foundation.settings import Settings
from fanfold_schemas.errors import FanfoldError, Unavailable

SCRIPTS = migrator._migrations()
REQUIRED_COLUMNS = """
    SELECT table_name::text, array_agg(column_name::text), array_agg(data_type::text) FROM information_schema.columns
    WHERE table_schema = %s AND is_nullable = 'NO' AND column_default IS NULL AND is_identity = 'NO'
      AND table_name IN (SELECT tablename FROM pg_tables WHERE schemaname = table_schema)
    GROUP BY table_name, table_schema ORDER BY (table_schema || '.' || table_name)::regclass::oid"""
CHOICES = {"class": "poison", "missed": "all", "remedy": "keep", "state": "made"}
RENAMED = {
    "0005_run_state": {
        "press_on": "breaker_overridden",
        "halted": "child_halted",
        "chore": "bulk_action",
        "chore_cursor": "bulk_cursor",
        "lane": "concurrency_key",
        "heard": "child_version",
        "leads": "leads_call",
        "lane_wakeups": "concurrency_wakeups",
    },
}
"""By migration: the tables and columns that it renames."""
SAMPLES = {"jsonb": "{}", "ARRAY": "{}", "uuid": uuid.UUID(int=1).hex}


@pytest.fixture
def empty(servers):
    settings = Settings(database_url=servers.database_url, namespace=f"t{uuid.uuid4().hex[:12]}")
    with contextlib.closing(Database(settings, "owner")) as database, database.session() as session:
        yield settings, database, session
        session.execute(f"DROP SCHEMA IF EXISTS {settings.namespace} CASCADE")


def release(monkeypatch, scripts):
    monkeypatch.setattr(migrator, "_migrations", lambda: dict(scripts))


def test_a_service_that_gets_no_connection_at_its_start_says_so(empty):
    with contextlib.closing(Database(empty[0], "owner", size=1)) as database, database.session():
        database._pool.timeout = 0.1
        with pytest.raises(Unavailable, match="Postgres did not answer"):
            require_current(database)


def test_each_migration_keeps_the_rows_of_those_before_it(empty, monkeypatch):
    settings, database, session = empty
    session.connection.prepare_threshold = None  # a prepared `SELECT *` cannot follow a change of columns
    rows = {}
    for count, name in enumerate(SCRIPTS, 1):
        release(monkeypatch, list(SCRIPTS.items())[:count])
        with pytest.raises(FanfoldError, match=f"lacks the migration {name}.") as raised:
            require_current(database)
        assert error_text(raised.value).endswith(": fanfold migrate")
        assert migrate(settings) == [name]
        require_current(database)
        new = RENAMED.get(name, {})
        rows = {new.get(table, table): {new.get(k, k): v for k, v in row.items()} for table, row in rows.items()}
        for table, row in rows.items():
            assert any(row.items() <= found.items() for found in session.dicts(f"SELECT * FROM ns.{table}")), table
        for table, columns, types in session.rows(REQUIRED_COLUMNS, [settings.namespace]):
            if table not in rows and table != "migrations":
                if filled := session.dicts(f"SELECT * FROM ns.{table}"):  # by the migration that made it
                    rows[table] = filled[0]
                    continue
                given = [
                    CHOICES.get(column) or SAMPLES.get(kind, "1") for column, kind in zip(columns, types, strict=True)
                ]
                names, places = ", ".join(f'"{column}"' for column in columns), ", ".join(["%s"] * len(given))
                (rows[table],) = session.dicts(f"INSERT INTO ns.{table} ({names}) VALUES ({places}) RETURNING *", given)
    assert {"runs", "items", "letters", "effects", "schedules"} <= rows.keys()


@pytest.mark.parametrize("isolation", ["read\\ committed", "serializable"])
def test_several_at_once_apply_each_migration_once(empty, isolation):
    settings, database, session = empty
    options = {"application_name": settings.namespace, "options": f"-c default_transaction_isolation={isolation}"}
    url = psycopg.conninfo.make_conninfo(settings.database_url.get_secret_value(), **options)
    racing = Settings(database_url=url, namespace=settings.namespace)
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s AND wait_event = 'advisory'"
    with ThreadPoolExecutor() as pool:
        with database.session() as gate, gate.transaction():
            gate.execute("SELECT pg_advisory_xact_lock(%s)", [migrator._LOCK])
            racers = [pool.submit(migrate, racing) for _ in range(3)]
            until(lambda: session.value(waiting, [settings.namespace]) == 3)
        assert sorted(racer.result() for racer in racers) == [[], [], list(SCRIPTS)]


def test_a_migration_that_fails_leaves_nothing_and_older_code_refuses_a_newer_database(empty, monkeypatch):
    settings, database, session = empty
    migrate(settings)
    newer = SCRIPTS | {"9998_fine": "CREATE TABLE ns.added ()"}
    release(monkeypatch, newer | {"9999_broken": "SELECT 1 / 0"})
    with pytest.raises(psycopg.errors.DivisionByZero):
        migrate(settings)
    assert session.value("SELECT to_regclass('ns.added')") is None
    release(monkeypatch, newer)
    assert migrate(settings) == ["9998_fine"]
    release(monkeypatch, SCRIPTS)
    for older in (lambda: migrate(settings), lambda: require_current(database)):
        with pytest.raises(FanfoldError, match=r"newer than this code.*9998_fine"):
            older()
    release(monkeypatch, SCRIPTS | {"9998_other": "CREATE TABLE ns.other ()"})
    with pytest.raises(FanfoldError, match="9998_fine, which this code does not know, and lacks 9998_other"):
        migrate(settings)
    assert session.value("SELECT to_regclass('ns.other')") is None


def test_only_the_owner_may_migrate(empty, servers):
    with pytest.raises(FanfoldError, match="Cannot migrate") as raised:
        migrate(Settings(database_url=servers.worker_database_url, namespace=empty[0].namespace))
    assert error_text(raised.value).endswith("as the database's owner: fanfold migrate")


def test_a_run_goes_on_through_a_migration(cluster, monkeypatch):
    flow = Workflow("through", input=list[int], owner="tests", respond_within="1h")

    @flow.fanout(over="input", concurrency=10)
    def double(number: int) -> int:
        return 2 * number

    flow.wait("held", after=double, payload=int)
    client = cluster.serve(flow)
    run = client.trigger(flow, list(range(300)))
    until(lambda: cluster.sql("SELECT index FROM ns.items WHERE state = 'succeeded' LIMIT 1"))
    # In the opposite order to the orchestrator's, which invites a deadlock.
    script = "ALTER TABLE ns.items ADD added int NOT NULL DEFAULT 1; ALTER TABLE ns.runs ADD added int"
    release(monkeypatch, SCRIPTS | {"9999_added": script})
    assert migrate(cluster.settings) == ["9999_added"]
    client.signal(run, "held", 1)
    assert client.wait(run, timeout=60).status == "succeeded"
    assert client.output(run, "double") == [2 * number for number in range(300)]
    assert client.letters() == []
