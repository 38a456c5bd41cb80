"""Connections that end when Postgres refuses a write because it is read-only.

Such a connection would stay as it is: on a server that is no longer the primary, or with a setting that has since been
reset. Whoever holds one already knows what to do about a lost connection.
"""

from typing import Any

import psycopg
from psycopg.errors import ReadOnlySqlTransaction


class Connection(psycopg.Connection[Any]):
    def wait(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().wait(*arguments, **options)
        except ReadOnlySqlTransaction:
            self.pgconn.finish()
            raise


class AsyncConnection(psycopg.AsyncConnection[Any]):
    async def wait(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().wait(*arguments, **options)
        except ReadOnlySqlTransaction:
            self.pgconn.finish()
            raise
