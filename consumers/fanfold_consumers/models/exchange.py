"""A model call over HTTP."""

import datetime
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import httpx2

from fanfold_consumers.concurrency.bridge import BLOCKING, run_blocking
from fanfold_consumers.errors import Halted
from fanfold_consumers.models.calls import NO_USAGE, MeteredCall, TooLarge
from fanfold_consumers.models.network.upstream import Upstream
from fanfold_consumers.models.requests import ModelRequest, json_object
from fanfold_consumers.models.responses import (
    EventReader,
    error_message,
    is_out_of_credit,
    read_model,
    read_usage,
    retry_after,
)
from fanfold_schemas.causes.models import OutOfCredit, ProviderKeepsRefusing
from fanfold_schemas.limits import bounded

log = logging.getLogger("fanfold.models")

_PATIENCE_SECONDS = 15 * 60
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.LocalProtocolError)
_ENCODING_HEADERS = ("content-encoding", "content-length", "transfer-encoding")


class Exchange:
    def __init__(self, call: MeteredCall, request: httpx2.Request, parsed: ModelRequest) -> None:
        self.call = call
        self.request = request
        self.parsed = parsed
        self._refusals = 0
        self._first_refused_at = 0.0

    async def respond(self, send: Callable[[], Awaitable[Upstream]], stream: bool) -> httpx2.Response:
        call = self.call
        # Fanfold retries the step. An SDK cannot be told not to retry a lost connection, so it gets the same error.
        failure = call.step.failures.get(call.request.digest)
        if failure and self.request.headers.get("x-stainless-retry-count", "0") != "0":
            raise failure
        try:
            if answer := await call.recall():
                return self._whole(200, [("content-type", answer.content_type)], answer.response)
            while True:
                await call.admit()
                if response := await self._try(send, stream):
                    return response
        except BaseException as error:
            call.give_up()
            if isinstance(error, Exception):
                call.step.failures[call.request.digest] = error
            raise

    async def _try(self, send: Callable[[], Awaitable[Upstream]], stream: bool) -> httpx2.Response | None:
        """None if the provider said to wait."""
        try:
            upstream = await send()
            status, content_type = upstream.response.status_code, upstream.response.headers.get("content-type", "")
            headers = [pair for pair in upstream.response.headers.multi_items() if pair[0] not in _ENCODING_HEADERS]
            is_events = status < 300 and content_type.startswith("text/event-stream")
            body = b"" if is_events else await upstream.read()
        except BaseException as error:
            usage = NO_USAGE if isinstance(error, _NEVER_SENT) else None
            await self.call.record(usage, error=self.describe(error))
            raise self.without_credentials(error) from None
        if is_events:
            relay = _Relay(self, upstream)
            if not stream:
                return self._whole(status, headers, await relay.read())
            return httpx2.Response(status, headers=headers, stream=relay, request=self.request)
        if status >= 300:
            body = self.parsed.scrub(body)
            if await self._refused(status, upstream.response.headers, body):
                return None
            self.call.give_up()
            headers = [pair for pair in headers if pair[0] != "x-should-retry"]
            return self._whole(status, [*headers, ("x-should-retry", "false")], body)
        body = self.parsed.scrub_content(body)
        fields = json_object(body)
        # Some gateways report a failure with status 200.
        failed = fields.get("error") and error_message(body := self.parsed.scrub(body))
        await self.call.record(
            read_usage(fields.get("usage")),
            model=read_model(fields),
            status=status,
            error=failed or None,
            response=body,
            content_type=content_type,
        )
        if failed:
            self.call.give_up()
        return self._whole(status, headers, body)

    async def _refused(self, status: int, headers: httpx2.Headers, body: bytes) -> bool:
        """Record a refusal, and return whether to send the request again."""
        call, host, message = self.call, self.request.url.host, error_message(body)
        await call.record(
            NO_USAGE, status=status, error=message, response=body, content_type=headers.get("content-type", "")
        )
        if is_out_of_credit(status, body.decode(errors="replace")):
            raise Halted(OutOfCredit(call.execution.root_run_id, host, bounded(message)))
        if status == 429 and "request too large" in message.lower():
            raise TooLarge(f"The request can never fit the rate limit at {host}. Split the input. ({message})")
        pause = retry_after(headers)
        if status != 429 and (pause is None or (status < 500 and status not in (408, 409))):
            return False
        pause = pause or min(2.0**self._refusals, 60)
        now = time.monotonic()
        self._refusals = min(self._refusals + 1, 10)
        self._first_refused_at = self._first_refused_at or now
        stalled = now - max(self._first_refused_at, call.log.last_answer_at(call.consumer))
        if stalled + pause > _PATIENCE_SECONDS:
            run_id = call.execution.root_run_id
            raise Halted(ProviderKeepsRefusing(run_id, host, status, stalled, pause, bounded(message)))
        reason = f"{host} answered {status}: {message}"
        was_paused = call.log.paused_for(call.consumer) > 0
        if not await call.slow_down(pause, reason):
            return False
        if not was_paused:
            log.warning("Holding back the model calls of %s for %.1f s. %s", call.consumer, pause, reason)
        return True

    def _whole(self, status: int, headers: list[tuple[str, str]], body: bytes) -> httpx2.Response:
        response = httpx2.Response(status, headers=headers, content=body, request=self.request)
        response.elapsed = datetime.timedelta(seconds=self.call.seconds)
        return response

    def describe(self, error: BaseException) -> str:
        return self.parsed.scrub(f"{type(error).__name__}: {error}".encode(errors="replace")).decode()

    def without_credentials(self, error: BaseException) -> BaseException:
        """An illegal header, such as a key with a newline, is quoted in the error."""
        text = str(error).encode(errors="replace")
        if (clean := self.parsed.scrub(text)) != text:
            error.args = (clean.decode(),)
        return error


class _Relay(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Passes whole events on as they come, and the last one only when the whole answer is durable."""

    def __init__(self, exchange: Exchange, upstream: Upstream) -> None:
        self._exchange = exchange
        self._call = exchange.call
        self._upstream = upstream
        self._events = EventReader()
        self._drained = False
        self._call.step.record_at_end(self, self._abandon)

    def __iter__(self) -> Iterator[bytes]:
        while (chunk := run_blocking(self._next())) is not None:
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (chunk := await self._next()) is not None:
            yield chunk

    def close(self) -> None:
        run_blocking(self.aclose())

    async def aclose(self) -> None:
        await self._upstream.close()
        await self._record("The stream was closed before its end.")

    async def read(self) -> bytes:
        try:
            return b"".join([chunk async for chunk in self])
        finally:
            await self.aclose()

    async def _next(self) -> bytes | None:
        events, parsed = self._events, self._exchange.parsed
        if self._drained:
            return None
        try:
            chunk = await self._upstream.next_chunk()
            self._drained = chunk is None
            whole = events.feed(b"\n\n" if chunk is None else chunk)
            if self._drained and not (events.ended or events.has_finish_reason or events.error):
                request = self._exchange.request
                raise httpx2.RemoteProtocolError("The stream ended before the answer did.", request=request)
        except Exception as error:
            await self._upstream.close()
            await self._record(self._exchange.describe(error))
            raise
        if events.error:
            await self._record(parsed.scrub(events.error.encode()).decode())
            return parsed.scrub(whole)
        if events.ended or self._drained:
            await self._record(None)
        return parsed.scrub_content(whole)

    async def _record(self, error: str | None) -> None:
        if not self._call.step.take_back(self):
            return
        parsed, response = self._exchange.parsed, self._upstream.response
        body = b"".join(self._events.events)
        if error:
            self._call.give_up()
        await self._call.record(
            None if error else self._events.usage,  # until the end, the counts are not final
            model=self._events.model,
            status=response.status_code,
            error=error,
            response=parsed.scrub(body) if error else parsed.scrub_content(body),
            content_type=response.headers["content-type"],
        )

    def _abandon(self) -> None:
        self._upstream.close_from_a_thread()
        self._call.bridge = BLOCKING
        run_blocking(self._record("The step ended before the stream did."))
