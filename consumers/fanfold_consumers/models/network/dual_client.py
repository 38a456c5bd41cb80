"""One httpx2 client that both sync and async libraries accept."""

import os
import ssl
from functools import lru_cache
from typing import Any, Self

import httpx2

from fanfold_consumers.concurrency.bridge import in_event_loop
from fanfold_consumers.models.network.transport import Transport

_SDK_DEFAULTS: dict[str, Any] = {
    "timeout": httpx2.Timeout(600, connect=5),
    "follow_redirects": True,
    "limits": httpx2.Limits(max_connections=1000, max_keepalive_connections=100),
}


@lru_cache(maxsize=8)
def _usual_tls(verify: bool, trust_env: bool, *_variables: str | None) -> ssl.SSLContext:
    """Loading the authorities is slow, and clients share connections only if they share this."""
    return httpx2.create_ssl_context(verify, trust_env=trust_env)


class _BlockingClient(httpx2.Client):
    """httpx2 works out which proxy serves which URL, and asks here for a transport to each."""

    def _init_transport(self, transport: Any = None, **options: Any) -> Any:  # type: ignore[override]
        return transport or self._init_proxy_transport(None, **options)

    def _init_proxy_transport(  # type: ignore[override]
        self, proxy: httpx2.Proxy | None, verify: Any, cert: Any, trust_env: bool, **tuning: Any
    ) -> Any:
        if isinstance(verify, bool) and not cert:
            tls = _usual_tls(verify, trust_env, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        else:
            tls = httpx2.create_ssl_context(verify, cert, trust_env)
        is_tuned = tuning != {"http1": True, "http2": False, "limits": _SDK_DEFAULTS["limits"]}
        return Transport(tls, proxy, is_tuned, **tuning)


class DualClient(httpx2.Client, httpx2.AsyncClient):  # type: ignore[misc]
    """Each SDK says in a header whether it will await. Any other caller must await if it is in an event loop."""

    __slots__ = ("awaiting", "blocking")

    def __init__(self, **options: Any) -> None:
        # Its two bases have methods of the same names, so each needs an object of its own. All three share one state.
        self.blocking = _BlockingClient(**_SDK_DEFAULTS | options)
        self.awaiting = object.__new__(httpx2.AsyncClient)
        self.__dict__ = self.awaiting.__dict__ = self.blocking.__dict__

    def send(self, request: httpx2.Request, **options: Any) -> Any:
        return (self.blocking if caller_blocks(request) else self.awaiting).send(request, **options)

    def stream(self, *arguments: Any, **options: Any) -> Any:
        return _kind().stream(self, *arguments, **options)

    def sse(self, *arguments: Any, **options: Any) -> Any:
        return _kind().sse(self, *arguments, **options)

    def close(self) -> None:
        if all(isinstance(each, httpx2.BaseTransport | None) for each in (self._transport, *self._mounts.values())):
            self.blocking.close()

    async def aclose(self) -> None:
        transports = self._transport, *self._mounts.values()
        if all(isinstance(each, httpx2.AsyncBaseTransport | None) for each in transports):
            await self.awaiting.aclose()
        else:
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def caller_blocks(request: httpx2.Request) -> bool:
    if not in_event_loop():
        return True
    return any(value == b"false" and name.lower() == b"x-stainless-async" for name, value in request.headers.raw)


def _kind() -> Any:
    return httpx2.AsyncClient if in_event_loop() else httpx2.Client
