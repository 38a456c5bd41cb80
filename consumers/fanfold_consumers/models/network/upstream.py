"""A server's response, read in the same way for callers that block and callers that await."""

import asyncio
from collections.abc import Mapping
from typing import Any, Self

import httpx2

from fanfold_consumers.models.network.dual_client import DualClient


class Upstream:
    """A response whose body is still to come. For a caller that blocks, its coroutines never suspend."""

    __slots__ = ("_chunks", "_loop", "response")

    def __init__(self, response: httpx2.Response, blocking: bool) -> None:
        self.response = response
        self._chunks: Any = None
        self._loop = None if blocking else asyncio.get_running_loop()

    @classmethod
    async def open(
        cls, client: DualClient, blocking: bool, request: httpx2.Request, options: Mapping[str, Any]
    ) -> Self:
        if blocking:
            return cls(client.blocking.send(request, stream=True, **options), blocking)
        return cls(await client.awaiting.send(request, stream=True, **options), blocking)

    async def read(self) -> bytes:
        try:
            return await self.response.aread() if self._loop else self.response.read()
        except BaseException:
            await self.close()
            raise

    async def next_chunk(self) -> bytes | None:
        if self._chunks is None:
            self._chunks = self.response.aiter_bytes() if self._loop else self.response.iter_bytes()
        chunk: bytes | None = await anext(self._chunks, None) if self._loop else next(self._chunks, None)
        return chunk

    async def close(self) -> None:
        await self.response.aclose() if self._loop else self.response.close()

    def close_from_a_thread(self) -> None:
        if self._loop is None:
            self.response.close()
        elif not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self.close(), self._loop)
