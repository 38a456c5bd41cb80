"""One HTTP client that both the sync and the async SDKs accept."""

import asyncio
from collections.abc import Mapping
from typing import Any, Self

import httpx2

from fanfold_consumers.concurrency.bridge import AWAITING, BLOCKING, in_event_loop, run_blocking
from fanfold_consumers.models.calls import MeteredCall
from fanfold_consumers.models.exchange import Exchange
from fanfold_consumers.models.pools import Pools, request_options
from fanfold_consumers.models.prices import Price
from fanfold_consumers.models.requests import ModelRequest, is_model_call
from fanfold_consumers.ports.quotas import Quota
from fanfold_consumers.step.execution import Execution, current_execution
from fanfold_schemas.errors import FanfoldError

_SDK_DEFAULTS = {"timeout": httpx2.Timeout(600, connect=5), "follow_redirects": True}


class HttpClient(httpx2.Client, httpx2.AsyncClient):  # type: ignore[misc]
    """Each SDK says in a header whether it will await. Any other caller must await if it is in an event loop."""

    def __init__(self, quota: Quota | None, prices: Mapping[str, Price], options: Mapping[str, Any]) -> None:
        if quota is not None and not isinstance(quota, Quota):
            raise FanfoldError(f"quota must be a fanfold.Quota(name, tokens_per_minute=...), not {quota!r}.")
        if not isinstance(prices, Mapping) or not all(isinstance(price, Price) for price in prices.values()):
            raise FanfoldError('Give prices by model name: {"my-model": fanfold.Price(input=0.5, output=1.5)}.')
        self._quota = quota
        self._prices = prices
        self._options: dict[str, Any] = {**_SDK_DEFAULTS, **options}
        self._pools: dict[asyncio.AbstractEventLoop | None, Pools] = {}
        self._closed = False
        # Only the base of both clients, which builds requests. The pools send them.
        super(httpx2.AsyncClient, self).__init__(**request_options(self._options))

    def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> Any:
        if self._closed:
            raise RuntimeError("Cannot send a request, as the client has been closed.")
        declared = request.headers.get("x-stainless-async")
        pools = self._pools_of(blocking=declared == "false" if declared else not in_event_loop())
        execution = current_execution.get()
        if execution is None or not is_model_call(request):
            return pools.client().send(request, stream=stream, **options)
        responding = self._respond(execution, pools, request, stream, options)
        return run_blocking(responding) if pools.blocking else responding

    async def _respond(
        self, execution: Execution, pools: Pools, request: httpx2.Request, stream: bool, options: Mapping[str, Any]
    ) -> httpx2.Response:
        request.read() if pools.blocking else await request.aread()
        parsed = ModelRequest(request)
        bridge = BLOCKING if pools.blocking else AWAITING
        call = MeteredCall(execution, bridge, parsed.summary(), self._quota, self._prices)
        return await Exchange(call, request, parsed).respond(pools, stream, options)

    def _pools_of(self, blocking: bool) -> Pools:
        loop = None if blocking else asyncio.get_running_loop()
        if loop not in self._pools:
            for other in list(self._pools):
                if other and other.is_closed():
                    self._pools.pop(other, None)
            self._pools.setdefault(loop, Pools(blocking, self._options))
        return self._pools[loop]

    def stream(self, *arguments: Any, **options: Any) -> Any:
        kind: Any = httpx2.AsyncClient if in_event_loop() else httpx2.Client
        return kind.stream(self, *arguments, **options)

    @property
    def is_closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        self._closed = True
        run_blocking(self._pools_of(blocking=True).close())

    async def aclose(self) -> None:
        self.close()
        await self._pools_of(blocking=False).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
