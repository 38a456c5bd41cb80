"""What every request passes first: its host, its origin, its permission and its size."""

import re
from collections.abc import Callable
from urllib.parse import urlencode

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fanfold.http_api.access import COOKIE, Access, Visitor
from fanfold.http_api.problems import problem
from fanfold.http_api.socket_owners import OwnConnections
from fanfold_schemas.causes.setup import HostNotAllowed
from fanfold_schemas.errors import FanfoldError
from fanfold_schemas.limits import bounded
from fanfold_schemas.people import API_CALLER
from fanfold_schemas.tokens import TOKEN_PATTERN

BODY_BYTES = 16 * 1024 * 1024
ANONYMOUS_BODY_BYTES = 1024 * 1024

HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cache-control": "no-store",
}
_OWNER_ONLY = "Without a token, this console serves only the user who started it. Set FANFOLD_CONSOLE_TOKEN there."
_SIGNAL_TOKEN = re.compile(TOKEN_PATTERN.encode())


def without_signal_tokens(data: bytes) -> bytes:
    """A signal token is a permission to act, which a reader must not gain from a payload. The length stays."""
    return _SIGNAL_TOKEN.sub(lambda found: b"fft_".ljust(len(found[0]), b"*"), data)


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        has_signed_out: Callable[[str], bool],
        on_error: Callable[[Request, Exception], Response],
    ) -> None:
        self.app = app
        self.access = access
        self._has_signed_out = has_signed_out
        self._on_error = on_error
        self._own = OwnConnections()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        request.state.visitor = None
        try:
            visitor = request.state.visitor = await self._visitor(request)
        except FanfoldError as error:
            return await self._on_error(request, error)(scope, receive, send)
        if refusal := await self._refusal(request, visitor):
            refusal.headers.update(HEADERS)
            return await refusal(scope, receive, send)
        limit = BODY_BYTES if visitor and not scope["path"].startswith("/signals/") else ANONYMOUS_BODY_BYTES
        try:
            body = await _body(request, limit)
        except ClientDisconnect:
            return None
        if body is None:
            refusal = problem(413, f"The request is larger than {limit >> 20} MiB. Send less.")
            refusal.headers.update(HEADERS)
            return await refusal(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def guarded_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(HEADERS)
                if scope["path"].startswith("/static/"):
                    headers["cache-control"] = "no-cache"
            elif visitor and not visitor.operates:
                message["body"] = without_signal_tokens(message.get("body", b""))
            await send(message)

        return await self.app(scope, replay, guarded_send)

    def _bearer(self, request: Request) -> str:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return token.strip() if scheme.lower() == "bearer" and not self.access.is_open else ""

    async def _visitor(self, request: Request) -> Visitor | None:
        if token := self._bearer(request):
            return self.access.by_token(token, API_CALLER)
        visitor, path = self.access.by_cookie(request.cookies.get(COOKIE, "")), request.scope["path"]
        if not (visitor and visitor.session):
            return visitor
        # These need no session, so they need not wait for Postgres.
        if path in ("/login", "/healthz") or path.startswith(("/static/", "/signals/")):
            return None
        return None if await run_in_threadpool(self._has_signed_out, visitor.session) else visitor

    async def _refusal(self, request: Request, visitor: Visitor | None) -> Response | None:
        path, host, reads = request.scope["path"], request.headers.get("host", ""), request.method in ("GET", "HEAD")
        if path == "/healthz" or path.startswith("/signals/"):  # one reveals nothing; the other has a token
            return None
        if self.access.is_open and not await self._own.includes(request.scope["client"], request.scope["server"]):
            return problem(403, _OWNER_ONLY)
        # A browser sends no bearer token by itself, so whoever has one may use any name.
        if not (self._bearer(request) and visitor) and not self.access.knows_host(host):
            return problem(421, FanfoldError(HostNotAllowed(bounded(host, 300))))
        if not reads and _is_cross_origin(request):
            return problem(403, "Another web page sent this request. Use the console's own pages, or an HTTP client.")
        if path in ("/login", "/logout") or path.startswith("/static/"):
            return None
        if visitor is None and reads and not path.startswith(("/api/", "/metrics")):
            wanted = f"{path}?{request.scope['query_string'].decode('latin-1')}".removesuffix("?")
            return RedirectResponse(f"/login?{urlencode({'next': wanted})}", 303)
        if visitor is None:
            return problem(401, "Sign in, or send the console's token as: Authorization: Bearer TOKEN")
        if not reads and not visitor.operates:
            return problem(403, "This token can only read. To act, use the one in FANFOLD_CONSOLE_TOKEN.")
        return None


def _is_cross_origin(request: Request) -> bool:
    """Browsers send one of these headers with every POST, and no page can change them."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers["host"]


async def _body(request: Request, limit: int) -> bytes | None:
    if int(request.headers.get("content-length", 0)) > limit:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            return None
    return bytes(body)
