"""Passes a streamed answer on to the handler, and records it."""

import datetime
from collections.abc import AsyncIterator, Iterator

import httpx2

from fanfold_consumers.concurrency.bridge import BLOCKING, run_blocking
from fanfold_consumers.errors import Interrupt
from fanfold_consumers.models import hand_backs
from fanfold_consumers.models.billing import charge_for, is_truncated
from fanfold_consumers.models.calls import UNKNOWN, MeteredCall
from fanfold_consumers.models.network.upstream import Upstream
from fanfold_consumers.models.patience import Patience
from fanfold_consumers.models.providers.refusals import read_refusal, status_behind
from fanfold_consumers.models.providers.requests import ModelRequest
from fanfold_consumers.models.providers.streams import EventReader
from fanfold_consumers.models.providers.usage import read_model


class Relay(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Passes whole events on as they come, and the last one only when the whole answer is durable."""

    def __init__(self, call: MeteredCall, parsed: ModelRequest, upstream: Upstream, events: EventReader) -> None:
        self._call, self._parsed, self._upstream, self._events = call, parsed, upstream, events
        self._is_known = call.request.is_known
        self._kept: list[bytes] = []
        self._ahead = b""
        self._is_drained = False
        call.step.record_at_end(self, self._abandon)

    @property
    def elapsed(self) -> datetime.timedelta:
        return datetime.timedelta(seconds=self._call.seconds)

    async def begin(self) -> tuple[int, bytes] | None:
        """Wait for the first event. If that is a refusal, it gives its status and its body, and records nothing."""
        events = self._events
        while self._is_known and not (events.has_begun or self._is_drained):
            self._ahead += await self._read()
        if self._is_known and events.error and (status := status_behind(events.error)):
            self._call.step.take_back(self)
            await self._upstream.close()
            return status, events.error
        if self._call.admission:
            self._call.admission.name_hold("stream")
        return None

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
        await self._record_unread("The stream was closed before its end.")

    async def read(self) -> bytes:
        try:
            return b"".join([chunk async for chunk in self])
        finally:
            await self.aclose()

    async def _read(self) -> bytes:
        events = self._events
        try:
            chunk = await self._upstream.next_chunk()
            self._is_drained = chunk is None
            whole = events.feed(chunk)
            if self._is_drained and self._is_known and not (events.is_whole or events.error):
                request = self._upstream.response.request
                raise httpx2.RemoteProtocolError("The stream ended before the answer did.", request=request)
        except BaseException as error:
            await self._upstream.close()
            await self._record(self._parsed.describe(error))
            raise
        if self._call.keeps_bodies:
            self._kept.append(whole)
        return whole

    async def _next(self) -> bytes | None:
        if self._is_drained and not self._ahead:
            return None
        whole, self._ahead = self._ahead or await self._read(), b""
        events = self._events
        if events.error and self._is_known:
            if await self._record(self._parsed.scrub(events.error).decode(errors="replace")):
                await self._refused_midway(events.error)
        elif self._is_drained or (events.has_ended and self._is_known):
            await self._record(None)
        return self._scrubbed(whole)

    def _scrubbed(self, data: bytes) -> bytes:
        if not (self._is_known and self._events.is_text):  # binary frames have checksums
            return data
        return self._parsed.scrub(data) if self._events.error else self._parsed.scrub_content(data)

    async def _refused_midway(self, error: bytes) -> None:
        """The handler has had part of the answer, so only it can ask again."""
        call, host = self._call, self._parsed.target.url.host
        if (status := status_behind(error)) is None:
            return
        refusal = read_refusal(status, {}, self._parsed.scrub(error), host)
        try:
            if await Patience(call, host, hand_backs.times(call.step, "refused_midway")).waits_out(refusal):
                hand_backs.excuse(call.step, "refused_midway", f"{host} broke off its answer with a {status}.")
        except Interrupt as interrupt:
            call.give_up(interrupt)
            raise

    async def _record_unread(self, error: str) -> None:
        """A whole answer may have come although the handler has not read it all."""
        await self._record(None if self._events.has_ended and not self._events.error else error)

    async def _record(self, error: str | None) -> bool:
        """False if that has been done."""
        call, events = self._call, self._events
        if not call.step.take_back(self):
            return False
        model = read_model(events.fields)
        await call.record(
            UNKNOWN if error else charge_for(call.request, call.policy.prices, events.fields, model),  # not yet final
            model=model,
            status=self._upstream.response.status_code,
            error=error,
            response=self._scrubbed(b"".join(self._kept)),
            content_type=self._upstream.header(b"content-type"),
            truncated=is_truncated(call.request, events.stop_reasons),
        )
        if error:
            call.give_up()
        return True

    def _abandon(self) -> None:
        self._upstream.close_from_a_thread()
        self._call.bridge = BLOCKING
        run_blocking(self._record_unread("The step ended before the stream did."))
