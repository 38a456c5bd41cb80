"""Connections, in many small pools: httpcore2 looks through a whole pool twice for each request."""

import asyncio
import functools
import socket
import ssl
import threading
import urllib.request
from collections.abc import AsyncIterator, Mapping
from typing import Any

import httpx2

from fanfold_consumers.concurrency.bridge import run_blocking

_POOLS = _POOL_SIZE = 32
_SDK_LIMITS = httpx2.Limits(max_connections=1000, max_keepalive_connections=100)
_CONNECTION_OPTIONS = {"verify", "cert", "trust_env", "http1", "http2", "proxy", "mounts", "limits", "transport"}
# A long answer sends nothing for minutes, and some networks drop a silent connection.
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), 60)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL")
    if hasattr(socket, name)
]


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def request_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _CONNECTION_OPTIONS}


class Pools:
    """Those of one event loop, or, if `blocking`, of all threads."""

    def __init__(self, blocking: bool, options: Mapping[str, Any]) -> None:
        self.blocking = blocking
        self._options = options
        self._whole = bool(options.keys() & {"limits", "transport", "mounts", "http2"})
        self._busy = [0] * (1 if self._whole else _POOLS)
        self._clients: dict[int | None, Any] = {}
        self._lock = threading.Lock()

    def client(self, number: int | None = None) -> Any:
        """Without a number, the plain one."""
        number = None if self._whole else number
        with self._lock:
            if number not in self._clients:
                small = httpx2.Limits(max_connections=_POOL_SIZE, max_keepalive_connections=_POOL_SIZE)
                self._clients[number] = self._make(_SDK_LIMITS if number is None else small)
            return self._clients[number]

    def _make(self, limits: httpx2.Limits) -> Any:
        options: dict[str, Any] = {"limits": limits, **self._options}
        if not self._options.keys() & _CONNECTION_OPTIONS:
            options["verify"] = _tls()
            if not urllib.request.getproxies():  # with a transport of ours, httpx2 would ignore them
                transport = httpx2.HTTPTransport if self.blocking else httpx2.AsyncHTTPTransport
                options["transport"] = transport(verify=_tls(), limits=limits, socket_options=_KEEPALIVE)
        return (httpx2.Client if self.blocking else httpx2.AsyncClient)(**options)

    async def open(self, request: httpx2.Request, options: Mapping[str, Any]) -> "Upstream":
        with self._lock:
            roomy = (number for number, busy in enumerate(self._busy) if busy < _POOL_SIZE)
            number = next(roomy, None)
            number = self._busy.index(min(self._busy)) if number is None else number
            self._busy[number] += 1
        try:
            sent = self.client(number).send(request, stream=True, **options)
            return Upstream(self, number, sent if self.blocking else await sent)
        except BaseException:
            self.release(number)
            raise

    def release(self, number: int) -> None:
        with self._lock:
            self._busy[number] -= 1

    async def close(self) -> None:
        while self._clients:
            client = self._clients.popitem()[1]
            client.close() if self.blocking else await client.aclose()


class Upstream:
    """A response whose body is still to come."""

    def __init__(self, pools: Pools, number: int, response: httpx2.Response) -> None:
        self.response = response
        self._pools = pools
        self._number: int | None = number
        self._chunks: Any = None
        self._loop = None if pools.blocking else asyncio.get_running_loop()

    async def read(self) -> bytes:
        try:
            return self.response.read() if self._pools.blocking else await self.response.aread()
        finally:
            await self.close()

    async def next_chunk(self) -> bytes | None:
        if self._pools.blocking:
            self._chunks = self._chunks or self.response.iter_bytes()
            return next(self._chunks, None)
        chunks: AsyncIterator[bytes] = self._chunks or self.response.aiter_bytes()
        self._chunks = chunks
        return await anext(chunks, None)

    async def close(self) -> None:
        if self._number is not None:
            self._pools.release(self._number)
            self._number = None
            self.response.close() if self._pools.blocking else await self.response.aclose()

    def close_from_a_thread(self) -> None:
        if self._loop is None:
            run_blocking(self.close())
        elif not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self.close(), self._loop)
