"""aiohttp's sessions. Each event loop has one for all clients, and callers that block share a loop of their own."""

import asyncio
import os
import socket
import threading
import weakref
from collections.abc import AsyncIterator

import aiohttp

from fanfold_consumers.concurrency.pools import EventLoop

# Many servers close a connection that has been idle for 5 s, and a request must not cross that.
_IDLE_SECONDS = 4.0
_HEADER_BYTES = 100 * 1024
# A long answer sends nothing for minutes, and some networks drop a silent connection.
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), 60)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL")
    if hasattr(socket, name)
]


class _Connector(aiohttp.TCPConnector):
    def __del__(self, *_: object) -> None:
        """Its connections end with their loop or their process, which is nothing to warn of."""


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    for option in _KEEPALIVE:
        made.setsockopt(*option)
    return made


class _LoopSession:
    def __init__(self) -> None:
        # Redirects, cookies, decompression and proxy settings are httpx2's work. Slots limit the connections.
        self.session = aiohttp.ClientSession(
            connector=_Connector(
                limit=0, keepalive_timeout=_IDLE_SECONDS, resolver=aiohttp.ThreadedResolver(), socket_factory=_socket
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_line_size=_HEADER_BYTES,
            max_field_size=_HEADER_BYTES,
        )
        # It would send a PUT or a DELETE again after a lost connection, and so repeat an effect.
        self.session._retry_connection = False
        weakref.finalize(self, self.session.detach)
        self.lifetime = _closed_with_the_loop(self.session)


async def _closed_with_the_loop(session: aiohttp.ClientSession) -> AsyncIterator[None]:
    """A loop has no hook for its end, except that it finishes the async generators that have been started."""
    try:
        yield
    finally:
        await session.close()


_sessions: dict[asyncio.AbstractEventLoop, _LoopSession] = {}
_background: list[EventLoop] = []
_lock = threading.Lock()


async def session_of_this_loop() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if (known := _sessions.get(loop)) is None:
        for ended in [other for other in list(_sessions) if other.is_closed()]:
            _sessions.pop(ended, None)
        _sessions[loop] = known = _LoopSession()
        await anext(known.lifetime)
    return known.session


def background_loop() -> EventLoop:
    """Where the requests of callers that block are sent from."""
    if not _background:
        with _lock:
            if not _background:
                _background.append(EventLoop())
    return _background[0]


os.register_at_fork(after_in_child=_background.clear)  # its thread stays in the parent
