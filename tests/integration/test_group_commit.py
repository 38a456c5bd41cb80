"""Requests that share one statement."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
from harness import until

from fanfold import Settings
from fanfold_consumers.concurrency.group_commit import GroupCommit
from fanfold_foundation.postgres import Database


def test_requests_share_a_statement_through_a_lost_connection_and_a_bad_one_fails_alone(servers):
    sizes, released = [], threading.Event()

    def divide(session, numbers):
        sizes.append(len(numbers))
        if len(sizes) == 1:
            released.wait(60)
            session.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        return [row[0] for row in session.rows("SELECT 100 / n FROM unnest(%s::int[]) n", [numbers])]

    async def many():
        calls = [asyncio.create_task(group.acall(number)) for number in range(20)]
        await asyncio.sleep(0)
        calls.pop().cancel()
        released.set()
        return await asyncio.gather(*calls, return_exceptions=True)

    settings = Settings(database_url=servers.database_url)
    with contextlib.closing(Database(settings, "owner")) as database, ThreadPoolExecutor() as threads:
        group = GroupCommit(database, divide)
        first = threads.submit(group.call, 50)
        until(lambda: sizes)
        bad, *good = asyncio.run(many())
        assert first.result() == 2
    assert isinstance(bad, psycopg.errors.DivisionByZero)
    assert good == [100 // number for number in range(1, 19)]
    assert sizes[:3] == [1, 1, 20]
