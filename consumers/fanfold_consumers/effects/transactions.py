"""The transactions in which transactional effects write, and commit together with their record in the ledger."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import psycopg
from psycopg.rows import tuple_row

from fanfold_consumers.effects.statements import COMPLETE, completions_json, stale_completions
from fanfold_consumers.ports.ledger import Completion, StaleCompletion, Uncommitted
from fanfold_foundation.postgres import Database, qualified

_CONNECTIONS = 4
# The time limit frees the effect's row if this process is frozen before it commits. The join makes Postgres set it
# in the same round trip, even when the completion returns no row.
_COMPLETE = f"""
    SELECT stale.* FROM set_config('idle_in_transaction_session_timeout', '10s', true)
    LEFT JOIN ({COMPLETE}) stale ON true"""


class _Transaction(NamedTuple):
    connection: psycopg.Connection[Any] | psycopg.AsyncConnection[Any]
    statement: bytes

    async def complete(self, completion: Completion) -> StaleCompletion | None:
        # A cursor of our own, since the user's function may have changed the connection's factories.
        params = [completions_json([completion])]
        if isinstance(self.connection, psycopg.Connection):
            rows = psycopg.Cursor(self.connection, row_factory=tuple_row).execute(self.statement, params).fetchall()
        else:
            cursor = psycopg.AsyncCursor(self.connection, row_factory=tuple_row)
            rows = await (await cursor.execute(self.statement, params)).fetchall()
        return stale_completions([completion], rows)[0]


class TransactionPool:
    """It has connections of its own, so that the user's statements cannot starve the worker of any."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._statement = qualified(_COMPLETE, database.namespace)
        self._slots = threading.Semaphore(_CONNECTIONS)
        self._loop_slots: WeakKeyDictionary[object, asyncio.Semaphore] = WeakKeyDictionary()
        self._idle: list[psycopg.Connection[Any]] = []
        self._idle_async: list[psycopg.AsyncConnection[Any]] = []

    @asynccontextmanager
    async def begin(self) -> AsyncIterator[_Transaction]:
        """With a sync connection. This blocks, and never suspends."""
        with self._slots, _borrowed(self._idle) as loan:
            connection = loan.connection = loan.connection or self._database.connect().connection
            with connection.transaction():
                yield _Transaction(connection, self._statement)

    @asynccontextmanager
    async def begin_async(self) -> AsyncIterator[_Transaction]:
        async with self._loop_slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_CONNECTIONS)):
            with _borrowed(self._idle_async) as loan:
                connection = loan.connection = loan.connection or await self._database.connect_async()
                async with connection.transaction():
                    yield _Transaction(connection, self._statement)

    def __del__(self) -> None:
        for connection in (*self._idle, *self._idle_async):
            connection.pgconn.finish()


class _Loan:
    connection: Any = None


@contextmanager
def _borrowed(idle: list[Any]) -> Iterator[_Loan]:
    """Lends an idle connection, if there is one, and takes back whichever the borrower has used."""
    loan = _Loan()
    with suppress(IndexError):
        loan.connection = idle.pop()
    try:
        yield loan
    except psycopg.Error as error:
        if loan.connection is None or loan.connection.closed:
            raise Uncommitted(str(error)) from error
        raise
    finally:
        if loan.connection is not None and not loan.connection.closed:
            idle.append(loan.connection)
