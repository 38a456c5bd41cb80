"""Calls that commit together with their record in the ledger."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from pydantic_core import to_json

from fanfold_consumers.effects.functions import Function
from fanfold_consumers.effects.ledger import Request
from fanfold_consumers.step.execution import Execution, Services
from fanfold_foundation.postgres import Database, qualified

_CONNECTIONS = 4
# The time limit frees the effect's row if this process is frozen before it commits.
_COMPLETE = """SELECT granted, set_config('idle_in_transaction_session_timeout', '10s', true)
               FROM ns.change_effects(%s::json)"""


class Uncommitted(Exception):
    """The claim was taken over, or the connection was lost. Only the ledger can say what has been committed."""


class Transactions:
    """Has connections of its own, so that the user's statements cannot starve the worker of any."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._complete = qualified(_COMPLETE, database.namespace)
        self._places = threading.Semaphore(_CONNECTIONS)
        self._loop_places: WeakKeyDictionary[object, asyncio.Semaphore] = WeakKeyDictionary()
        self._idle: list[psycopg.Connection[Any]] = []
        self._idle_async: list[psycopg.AsyncConnection[Any]] = []

    def call(
        self, execution: Execution, function: Function, arguments: dict[str, Any], completion: Callable[[Any], Request]
    ) -> None:
        with execution.clock_stopped():
            self._places.acquire()
        connection = None
        try:
            connection = _take(self._idle) or self._database.connect().connection
            with connection.transaction():
                result = function.call(**arguments, **{str(function.connection): connection})
                cursor = psycopg.Cursor(connection, row_factory=psycopg.rows.scalar_row)
                if not cursor.execute(self._complete, [to_json([completion(result)]).decode()]).fetchone():
                    raise Uncommitted("Another step took it over.")
        except psycopg.Error as error:
            if connection is None or connection.closed:
                raise Uncommitted(str(error)) from error
            raise
        finally:
            if connection is not None and not connection.closed:
                self._idle.append(connection)
            self._places.release()

    async def acall(
        self, execution: Execution, function: Function, arguments: dict[str, Any], completion: Callable[[Any], Request]
    ) -> None:
        places = self._loop_places.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_CONNECTIONS))
        with execution.clock_stopped():
            await places.acquire()
        connection = None
        try:
            connection = _take(self._idle_async) or await self._database.connect_async()
            async with connection.transaction():
                result = await function.call(**arguments, **{str(function.connection): connection})
                cursor = psycopg.AsyncCursor(connection, row_factory=psycopg.rows.scalar_row)
                await cursor.execute(self._complete, [to_json([completion(result)]).decode()])
                if not await cursor.fetchone():
                    raise Uncommitted("Another step took it over.")
        except psycopg.Error as error:
            if connection is None or connection.closed:
                raise Uncommitted(str(error)) from error
            raise
        finally:
            if connection is not None and not connection.closed:
                self._idle_async.append(connection)
            places.release()

    def __del__(self) -> None:
        for connection in (*self._idle, *self._idle_async):
            connection.pgconn.finish()


def _take(idle: list[Any]) -> Any:
    try:
        return idle.pop()
    except IndexError:
        return None


def transactions_of(services: Services) -> Transactions:
    assert services.database is not None
    found: Transactions = services.shared.get("effects.transactions") or services.shared.setdefault(
        "effects.transactions", Transactions(services.database)
    )
    return found
