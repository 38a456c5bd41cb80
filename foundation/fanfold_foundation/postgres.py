"""Connections to Postgres. In SQL, `ns.` stands for the namespace's schema."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any, Literal, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from fanfold_foundation.settings import Settings
from fanfold_schemas.errors import FanfoldError, Unavailable

log = logging.getLogger("fanfold.postgres")

Role = Literal["owner", "orchestrator", "worker"]
"""Everything but the orchestrator and migrations connects as `worker`, which cannot write run state."""
Params = Sequence[Any] | Mapping[str, Any] | None
T = TypeVar("T")

_CONNECT_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}


@lru_cache(maxsize=4096)
def qualified(sql: str, namespace: str) -> bytes:
    return re.sub(r"\bns\.", f'"{namespace}".', sql).encode()


def is_outage(error: BaseException) -> bool:
    """Whether waiting can cure `error`: a lost connection, a shutdown, a failover, a deadlock, a full disk."""
    if not isinstance(error, psycopg.Error):
        return False
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError | psycopg.InterfaceError)
    return error.sqlstate[:2] in ("08", "40", "53", "57", "58") or error.sqlstate in ("25006", "25P03", "55P03")


def int_array(numbers: Sequence[int]) -> str:
    """A parameter to cast to an integer array. Much quicker than adapting a list."""
    return f"{{{str(list(numbers))[1:-1]}}}"


class Session:
    """One connection, in autocommit outside `transaction()`."""

    def __init__(self, connection: psycopg.Connection[Any], namespace: str) -> None:
        self.connection = connection
        self.namespace = namespace

    def execute(self, sql: str, params: Params = None) -> psycopg.Cursor[Any]:
        return self.connection.execute(qualified(sql, self.namespace), params)

    def rows(self, sql: str, params: Params = None) -> list[tuple[Any, ...]]:
        return self.connection.execute(qualified(sql, self.namespace), params, binary=True).fetchall()

    def dicts(self, sql: str, params: Params = None) -> list[dict[str, Any]]:
        cursor = self.connection.cursor(row_factory=dict_row, binary=True)
        return cursor.execute(qualified(sql, self.namespace), params).fetchall()

    def value(self, sql: str, params: Params = None) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(sql, params)
        return rows[0][0] if rows else None

    def transaction(self) -> AbstractContextManager[object]:
        return self.connection.transaction()


class Database:
    """A thread-safe pool. Making one checks that Postgres answers."""

    def __init__(self, settings: Settings, role: Role, size: int = 8) -> None:
        self.namespace = settings.namespace
        self._options = _connection_options(settings, role)
        with self._first_connection() as connection:
            if role == "worker" and _can_write_run_state(Session(connection, self.namespace)):
                # As a start-up option, so that RESET ROLE returns to it and a pooler cannot leak it.
                self._options["options"] = f"{self._options.get('options', '')} -c role=fanfold_worker".strip()
                self._first_connection().close()
        self._pool = ConnectionPool(
            kwargs={**self._options, "autocommit": True}, min_size=1, max_size=size, timeout=5, open=True
        )

    def _first_connection(self) -> psycopg.Connection[Any]:
        try:
            return self.connect().connection
        except psycopg.OperationalError as error:
            raise Unavailable(
                f"Cannot connect to Postgres: {' '.join(str(error).split())}. Check FANFOLD_DATABASE_URL. "
                "Workers and clients must log in as fanfold_worker, or as a member of it without a pooler."
            ) from None

    def connect(self) -> Session:
        """A connection outside the pool, for the caller to close."""
        return Session(psycopg.connect(**self._options, autocommit=True), self.namespace)

    async def connect_async(self) -> psycopg.AsyncConnection[Any]:
        return await psycopg.AsyncConnection.connect(**self._options, autocommit=True)

    @contextmanager
    def session(self) -> Iterator[Session]:
        connection = self._pool.getconn()
        try:
            yield Session(connection, self.namespace)
        finally:
            if connection.broken:
                self._pool.drain()  # its siblings went down with it
            self._pool.putconn(connection)

    def patiently(
        self,
        action: Callable[[Session], T],
        give_up: Callable[[], bool] = lambda: False,
        while_waiting: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> T:
        """Do `action`, again and again through an outage. It must be safe to repeat."""
        pause = 0.0
        while True:
            try:
                with while_waiting() if pause else nullcontext():
                    if pause:
                        time.sleep(pause)
                    with self.session() as session:
                        return action(session)
            except psycopg.Error as error:
                if not is_outage(error):
                    raise
                cause = " ".join(str(error).split())
                if give_up():
                    raise Unavailable(f"Postgres did not answer: {cause}") from None
                if pause == 0.05:
                    log.warning("Waiting for Postgres: %s", cause)
                pause = min(max(pause * 2, 0.05), 1.0)
                self._pool.check()

    @property
    def closed(self) -> bool:
        return self._pool.closed

    def close(self) -> None:
        self._pool.close(timeout=1)


def _connection_options(settings: Settings, role: Role) -> dict[str, Any]:
    own = {"orchestrator": settings.orchestrator_database_url, "worker": settings.worker_database_url}.get(role)
    url = own or settings.database_url
    if url is None:
        raise FanfoldError(
            "FANFOLD_DATABASE_URL is not set. Set it and FANFOLD_KAFKA, "
            'or use the local servers: eval "$(fanfold local env)"'
        )
    try:
        given = conninfo_to_dict(url.get_secret_value())
    except psycopg.ProgrammingError:
        # The driver's message would quote the password.
        raise FanfoldError(
            "FANFOLD_DATABASE_URL is not a Postgres URL. Write it as postgresql://USER:PASSWORD@HOST:5432/DATABASE."
        ) from None
    return {**_CONNECT_DEFAULTS, "application_name": f"fanfold {role}", **given}


def _can_write_run_state(session: Session) -> bool:
    return bool(
        session.value(
            """SELECT has_table_privilege(c.oid, 'INSERT, UPDATE, DELETE')
               FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
               WHERE n.nspname = %s AND c.relname = 'runs'""",
            [session.namespace],
        )
    )
