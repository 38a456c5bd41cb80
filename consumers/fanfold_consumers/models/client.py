"""The HTTP client whose model calls are metered."""

from collections.abc import Mapping
from typing import Any

import httpx2

from fanfold_consumers.concurrency.bridge import AWAITING, BLOCKING, run_blocking
from fanfold_consumers.models.calls import MeteredCall
from fanfold_consumers.models.exchange import Exchange
from fanfold_consumers.models.network.dual_client import DualClient, caller_blocks
from fanfold_consumers.models.network.upstream import Upstream
from fanfold_consumers.models.prices import Price
from fanfold_consumers.models.requests import ModelRequest, is_model_call
from fanfold_consumers.ports.quotas import Quota
from fanfold_consumers.step.execution import Execution, current_execution
from fanfold_schemas.errors import FanfoldError


class HttpClient(DualClient):
    def __init__(self, quota: Quota | None, prices: Mapping[str, Price], options: Mapping[str, Any]) -> None:
        if quota is not None and not isinstance(quota, Quota):
            raise FanfoldError(f"quota must be a fanfold.Quota(name, tokens_per_minute=...), not {quota!r}.")
        if not isinstance(prices, Mapping) or not all(isinstance(price, Price) for price in prices.values()):
            raise FanfoldError('Give prices by model name: {"my-model": fanfold.Price(input=0.5, output=1.5)}.')
        super().__init__(**options)
        self._quota = quota
        self._prices = prices

    def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> Any:
        execution = current_execution.get()
        if execution is None or self.is_closed or not is_model_call(request):
            return super().send(request, stream=stream, **options)
        blocking = caller_blocks(request)
        responding = self._respond(execution, blocking, request, stream, options)
        return run_blocking(responding) if blocking else responding

    async def _respond(
        self, execution: Execution, blocking: bool, request: httpx2.Request, stream: bool, options: Mapping[str, Any]
    ) -> httpx2.Response:
        request.read() if blocking else await request.aread()
        parsed = ModelRequest(request)
        call = MeteredCall(execution, BLOCKING if blocking else AWAITING, parsed.summary(), self._quota, self._prices)
        return await Exchange(call, request, parsed).respond(
            lambda: Upstream.open(self, blocking, request, options), stream
        )
