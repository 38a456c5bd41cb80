"""What a handler that blocks the event loop does to the timeouts of the others."""

import asyncio
import socket
import time
from contextlib import closing

import anyio
import pytest

from fanfold_consumers.concurrency import timeouts
from fanfold_consumers.concurrency.pools import EventLoop


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(timeouts, "_BLOCKED_SECONDS", 0.3)
    with closing(EventLoop()) as loop:
        yield loop.wait_for


async def with_timeout(waiting):
    async with asyncio.timeout(0.4):
        return await waiting


async def with_wait_for(waiting):
    return await asyncio.wait_for(waiting, 0.4)


async def with_anyio(waiting):
    with anyio.fail_after(0.4):
        return await waiting


def test_an_answer_that_came_during_the_block_is_in_time_and_a_missing_one_is_not(run):
    async def main():
        pairs = [socket.socketpair() for _ in range(6)]
        streams = [await asyncio.open_connection(sock=ours) for ours, _ in pairs]
        limits = [with_timeout, with_wait_for, with_anyio] * 2
        asked = [asyncio.create_task(limit(reader.read(2))) for limit, (reader, _) in zip(limits, streams, strict=True)]
        await asyncio.sleep(0.01)
        for _, theirs in pairs[:3]:
            theirs.send(b"ok")
        time.sleep(0.6)
        return await asyncio.gather(*asked, return_exceptions=True)

    answers = run(main())
    assert answers[:3] == [b"ok"] * 3
    assert list(map(type, answers[3:])) == [TimeoutError] * 3


def test_a_timer_that_was_put_off_can_still_be_cancelled(run):
    async def main():
        fired, loop = [], asyncio.get_running_loop()
        timers = [loop.call_later(0.3, fired.append, name) for name in ("kept", "cancelled")]
        time.sleep(0.4)
        await asyncio.sleep(0.001)
        timers[1].cancel()
        assert [timer.cancelled() for timer in timers] == [False, True]
        while not fired:
            await asyncio.sleep(0.02)
        return fired

    assert run(main()) == ["kept"]
