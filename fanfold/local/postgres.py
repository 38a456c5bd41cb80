"""One Postgres server on loopback, behind generated passwords."""

import json
import os
import pwd
import secrets
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fanfold.local import programs
from fanfold.local.server import Server
from fanfold.local.system import LOOPBACK, Notify, is_root, write_private
from fanfold_schemas.errors import FanfoldError

DATABASE = "fanfold"
OWNER = "fanfold"
ORCHESTRATOR = "fanfold_orchestrator"
WORKER = "fanfold_worker"

SETTINGS = {
    "listen_addresses": LOOPBACK,
    "unix_socket_directories": "",
    "fsync": "on",
    "synchronous_commit": "on",
    "max_connections": "300",
    "shared_buffers": "256MB",
    "work_mem": "16MB",
    "max_wal_size": "2GB",
    "random_page_cost": "1.1",
    "jit": "off",
    "timezone": "UTC",
}


def _give_to_server(path: Path) -> None:
    if is_root():
        nobody = pwd.getpwnam("nobody")
        os.chown(path, nobody.pw_uid, nobody.pw_gid)


@contextmanager
def _as_server(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the path by which a Postgres program reaches `folder`, and the options to run that program with."""
    options = {"cwd": "/", "env": {"PATH": os.defpath, "LC_ALL": "C"}}
    if not is_root():
        yield folder, options
        return
    if sys.platform != "linux":
        raise FanfoldError("Postgres refuses to run as root. Run this command as an ordinary user.")
    # Postgres refuses root, so it runs as `nobody`. An inherited descriptor lets it into this one folder, while the
    # folders above stay closed to that account.
    nobody = pwd.getpwnam("nobody")
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        yield Path(f"/proc/self/fd/{descriptor}"), {**options, **account, "pass_fds": [descriptor]}
    finally:
        os.close(descriptor)


class Postgres(Server):
    name = "Postgres"
    stop_signal = signal.SIGINT  # A fast shutdown, which does not wait for clients to leave.

    def __init__(self, home: Path) -> None:
        super().__init__(home)
        self._passwords_file = self.folder / "passwords.json"

    def url(self, role: str, database: str = DATABASE) -> str:
        return f"postgresql://{role}:{self._password(role)}@{self.address()}/{database}"

    def _password(self, role: str) -> str:
        return str(json.loads(self._passwords_file.read_text())[role])

    def _launch(self, notify: Notify) -> None:
        if self._data.exists():
            binaries = programs.postgres(int((self._data / "PG_VERSION").read_text()), notify)
            self._clear_crash_lock()
        else:
            binaries = programs.postgres(None, notify)
            self._create_data(binaries)
        settings = [f"--{name}={value}" for name, value in {**SETTINGS, "port": self._ports()["client"]}.items()]
        with _as_server(self._data) as (data, options):
            self._spawn([binaries / "postgres", "-D", data, *settings], **options)

    def _create_data(self, binaries: Path) -> None:
        passwords = {role: secrets.token_hex(24) for role in (OWNER, ORCHESTRATOR, WORKER)}
        write_private(self._passwords_file, json.dumps(passwords))
        # Built aside, so that an interrupted initdb is never taken for a database.
        draft = self.folder / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700)
        write_private(draft / "password", passwords[OWNER])
        _give_to_server(draft / "password")
        _give_to_server(draft)
        with _as_server(draft) as (folder, options):
            login = [f"--username={OWNER}", f"--pwfile={folder / 'password'}", "--auth=scram-sha-256"]
            self._set_up(
                [binaries / "initdb", "-D", folder / "data", "--locale=C", "--encoding=UTF8", *login],
                f"Postgres could not create its data in {self.folder}. Fix the cause below and try again."
                + (f" Under root, the user `nobody` must be able to run {binaries}/initdb." if is_root() else ""),
                **options,
            )
        (draft / "data").rename(self._data)
        shutil.rmtree(draft)

    def _clear_crash_lock(self) -> None:
        """Remove the lock file of our own dead server, which Postgres would respect if its pid were in use again."""
        lock = self._data / "postmaster.pid"
        with suppress(FileNotFoundError):
            if lock.read_text().partition("\n")[0] == str(self._recorded_pid()):
                lock.unlink()

    def _serves(self) -> bool:
        import psycopg  # Slow to import, and not needed when the server is up.

        url = f"{self.url(OWNER, 'postgres')}?connect_timeout=5"
        if psycopg.pq.PGconn.ping(url.encode()) != psycopg.pq.Ping.OK:
            return False
        try:
            self._provision()
        except psycopg.Error as error:
            self._fail(f"could not be set up ({error})")
        return True

    def _provision(self) -> None:
        import psycopg
        from psycopg import sql

        with psycopg.connect(self.url(OWNER, "postgres"), autocommit=True) as connection:
            for role in (ORCHESTRATOR, WORKER):
                if not connection.execute("SELECT FROM pg_roles WHERE rolname = %s", [role]).rowcount:
                    create = sql.SQL("CREATE ROLE {} LOGIN PASSWORD {}")
                    connection.execute(create.format(sql.Identifier(role), self._password(role)))
            if not connection.execute("SELECT FROM pg_database WHERE datname = %s", [DATABASE]).rowcount:
                connection.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(DATABASE)))
