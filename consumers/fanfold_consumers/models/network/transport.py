"""An httpx2 transport on aiohttp, which takes a small part of the CPU time that httpx2's own does."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator, Coroutine, Iterator
from functools import cached_property, lru_cache
from typing import Any

import aiohttp
import httpx2
import yarl
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import HttpProcessingError

from fanfold_consumers.models.network.sessions import background_loop, session_of_this_loop

_CHUNK_BYTES = 64 * 1024
_PRINTABLE = re.compile(rb"[\t -~]*")
_ADDED_BY_AIOHTTP = frozenset([b"accept", b"accept-encoding", b"user-agent", b"content-type"])
_FAILURES = (aiohttp.ClientError, HttpProcessingError, OSError)
# The first that fits counts. An effect is in doubt after any of these but a failure to connect.
_EQUIVALENTS: tuple[tuple[type[Exception], type[httpx2.TransportError]], ...] = (
    (aiohttp.ConnectionTimeoutError, httpx2.ConnectTimeout),
    (aiohttp.ClientConnectorError, httpx2.ConnectError),
    (aiohttp.ClientHttpProxyError, httpx2.ProxyError),
    (aiohttp.SocketTimeoutError, httpx2.ReadTimeout),
    (TimeoutError, httpx2.WriteTimeout),
    (OSError, httpx2.ReadError),
    (Exception, httpx2.RemoteProtocolError),
)


class Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """For sync and async clients alike. What aiohttp would not do in the same way is left to httpx2's transports."""

    def __init__(self, tls: ssl.SSLContext, proxy: httpx2.Proxy | None, is_tuned: bool, **tuning: Any) -> None:
        """`is_tuned` says that the user has set some of `tuning`, the options that only httpx2's transports have."""
        self._tls = tls
        self._own_options = {"verify": tls, "proxy": proxy, **tuning}
        self._own_by_loop: dict[asyncio.AbstractEventLoop, httpx2.AsyncHTTPTransport] = {}
        self._is_usual = not is_tuned and (proxy is None or (proxy.url.scheme == "http" and not proxy.headers))
        self._proxy = proxy and yarl.URL(str(proxy.url))
        if self._proxy and proxy and proxy.auth:
            self._proxy = self._proxy.with_user(proxy.auth[0]).with_password(proxy.auth[1])

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if (options := self._options_for(request)) is None:
            return self._own.handle_request(request)
        return background_loop().wait_for(_send(request, options))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if (options := self._options_for(request)) is None:
            return await self._own_of_this_loop().handle_async_request(request)
        return await _send(request, options)

    def send_now(self, request: httpx2.Request, blocking: bool) -> Coroutine[Any, Any, httpx2.Response] | None:
        """The response, if aiohttp can get it. For a caller that blocks, the coroutine never suspends."""
        if (options := self._options_for(request)) is None:
            return None
        return _send_blocking(request, options) if blocking else _send(request, options)

    def _options_for(self, request: httpx2.Request) -> dict[str, Any] | None:
        """None for a streamed upload, an upgrade, an extension such as `trace`, or what may have to be refused."""
        if not self._is_usual or type(request.stream) is not httpx2.ByteStream or len(request.extensions) != 1:
            return None
        fields = request.headers.raw
        joined = b"\0".join([part for field in fields for part in field])
        parts = joined.decode("latin-1").split("\0")
        names = set(joined.lower().split(b"\0")[::2])
        url, timeouts = _url(request.url._uri_reference), request.extensions.get("timeout")
        is_plain = len(parts) == 2 * len(fields) and _PRINTABLE.fullmatch(joined.replace(b"\0", b""))
        if not (url and timeouts and is_plain) or b"upgrade" in names or b"transfer-encoding" in names:
            return None
        body: bytes | _LargeBody = request.read()
        if isinstance(body, bytes) and len(body) > _CHUNK_BYTES:
            body = _LargeBody(body, timeouts.get("write"))
        return {
            "url": url,
            "headers": list(zip(parts[::2], parts[1::2], strict=True)),
            "skip_auto_headers": [name.decode() for name in _ADDED_BY_AIOHTTP - names] or None,
            "data": body or None,
            "timeout": _timeout(timeouts.get("connect"), timeouts.get("read")),
            "ssl": self._tls,
            "proxy": self._proxy,
        }

    @cached_property
    def _own(self) -> httpx2.HTTPTransport:
        return httpx2.HTTPTransport(**self._own_options)

    def _own_of_this_loop(self) -> httpx2.AsyncHTTPTransport:
        loop = asyncio.get_running_loop()
        if loop not in self._own_by_loop:
            for ended in [other for other in list(self._own_by_loop) if other.is_closed()]:
                self._own_by_loop.pop(ended, None)
            self._own_by_loop[loop] = httpx2.AsyncHTTPTransport(**self._own_options)
        return self._own_by_loop[loop]

    def close(self) -> None:
        if own := vars(self).pop("_own", None):
            own.close()

    async def aclose(self) -> None:
        self.close()
        if own := self._own_by_loop.pop(asyncio.get_running_loop(), None):
            await own.aclose()


@lru_cache(maxsize=256)
def _url(parts: Any) -> yarl.URL | None:
    """By the parts of an `httpx2.URL`, which is itself slow to hash. Its user is in a header by now."""
    if parts.scheme not in ("http", "https") or not parts.host:
        return None
    query = "" if parts.query is None else f"?{parts.query}"
    return yarl.URL(f"{parts.scheme}://{parts.netloc}{parts.path or '/'}{query}", encoded=True)


@lru_cache(maxsize=64)
def _timeout(connect: float | None, read: float | None) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(connect=connect, sock_read=read, ceil_threshold=float("inf"))


async def _send_blocking(request: httpx2.Request, options: dict[str, Any]) -> httpx2.Response:
    return background_loop().wait_for(_send(request, options))


async def _send(request: httpx2.Request, options: dict[str, Any]) -> httpx2.Response:
    session = await session_of_this_loop()
    try:
        reply = await session.request(request.method, allow_redirects=False, **options)
        # A short body has usually come with its headers.
        is_whole = reply.closed and reply.content.exception() is None
        body = httpx2.ByteStream(reply.content.read_nowait()) if is_whole else _ArrivingBody(request, reply)
    except _FAILURES as error:
        failure = _equivalent(error, request)
    else:
        version = b"HTTP/1.1" if reply.version == aiohttp.HttpVersion11 else b"HTTP/1.0"
        extensions = {"http_version": version, "reason_phrase": (reply.reason or "").encode(errors="replace")}
        return httpx2.Response(
            reply.status, headers=reply.raw_headers, stream=body, request=request, extensions=extensions
        )
    raise failure  # out here, so that it is not chained to aiohttp's error, which may quote the URL


def _equivalent(error: Exception, request: httpx2.Request) -> httpx2.TransportError:
    kind = next(ours for theirs, ours in _EQUIVALENTS if isinstance(error, theirs))
    return kind(_description(error), request=request)


def _description(error: Exception) -> str:
    """Without the URL."""
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"{error.status} {error.message}"
    if isinstance(error, aiohttp.ClientResponseError):
        return error.message
    if isinstance(error, aiohttp.ClientPayloadError):
        return "The connection was closed before the end of the response."
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "The server closed the connection without sending a response."
    return str(error if isinstance(error, aiohttp.ClientConnectorError) else error.__cause__ or error)


class _LargeBody(aiohttp.BytesPayload):
    """aiohttp has no timeout for writing, and starts the one for reading only when it has written everything."""

    def __init__(self, body: bytes, timeout: float | None) -> None:
        super().__init__(b"")
        self._value, self._size, self._timeout = body, len(body), timeout

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        for start in range(0, len(self._value), _CHUNK_BYTES):
            async with asyncio.timeout(self._timeout):
                await writer.write(self._value[start : start + _CHUNK_BYTES])
                await writer.drain()


class _ArrivingBody(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """The body of a response, as it arrives."""

    def __init__(self, request: httpx2.Request, reply: aiohttp.ClientResponse) -> None:
        self._request = request
        self._timeouts = request.extensions["timeout"]
        self._reply = reply
        self._loop = asyncio.get_running_loop()

    def __iter__(self) -> Iterator[bytes]:
        is_over = False
        while not is_over:
            chunk, is_over = background_loop().wait_for(self._read())
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        is_over = False
        while not is_over:
            chunk, is_over = await self._read()
            yield chunk

    async def _read(self) -> tuple[bytes, bool]:
        connection, content = self._reply.connection, self._reply.content
        # Anthropic's SDK shortens the timeout once a stream has begun.
        protocol = connection.protocol if connection else None
        if protocol is not None and protocol.read_timeout != self._timeouts.get("read"):
            protocol.read_timeout = self._timeouts.get("read")
            protocol.start_timeout()
        try:
            return await content.readany(), content.at_eof()
        except _FAILURES as error:
            failure = _equivalent(error, self._request)
        raise failure

    def close(self) -> None:
        if not self._reply.closed and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._reply.close)

    async def aclose(self) -> None:
        self._reply.close()
