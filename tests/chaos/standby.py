"""A synchronous standby of the experiment's Postgres, and its promotion."""

import shutil
import subprocess

import psycopg
from harness import until

from fanfold.local import postgres, programs


def _as_owner(server, statement):
    with psycopg.connect(server.url(postgres.OWNER), autocommit=True, connect_timeout=5) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def _wait_for(server, names):
    _as_owner(server, f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
    _as_owner(server, "SELECT pg_reload_conf()")


def follow(primary, standby):
    """Copy `primary` into `standby`, which must be stopped. Returns once every commit waits for it."""
    data, draft = standby.folder / "data", standby.folder / "draft"
    for folder in (data, draft):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copy(primary.folder / "passwords.json", standby.folder)
    draft.mkdir(mode=0o700)
    postgres._give_to_server(draft)
    binaries = programs.postgres(int((primary.folder / "data/PG_VERSION").read_text()), print)
    with postgres._as_server(draft) as (folder, options):
        copy = ["--pgdata", folder / "data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        subprocess.run([binaries / "pg_basebackup", "-d", primary.url(postgres.OWNER), *copy], check=True, **options)
    (draft / "data").rename(data)
    standby.start()
    _wait_for(primary, "*")
    until(lambda: _as_owner(primary, "SELECT sync_state FROM pg_stat_replication") == [("sync",)])


def fall_behind(primary, standby):
    """The standby keeps what it has now, and gets nothing more."""
    _wait_for(primary, "")
    standby.stop()


def promote(standby):
    assert _as_owner(standby, "SELECT pg_promote()") == [(True,)]


def demote(server):
    """Start a former primary as a standby that follows nobody, as one does that has yet to be rewound."""
    (server.folder / "data/standby.signal").touch()
    server.start()
