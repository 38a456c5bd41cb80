"""Model calls: recorded, cached, limited by quotas and stopped by budgets."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fanfold_consumers.models.policy import CallPolicy
from fanfold_consumers.models.prices import Price
from fanfold_consumers.ports.quotas import Quota
from fanfold_schemas.durations import Duration, seconds
from fanfold_schemas.errors import FanfoldError

if TYPE_CHECKING:
    from fanfold_consumers.models.client import HttpClient

__all__ = ["Price", "Quota", "http_client"]


def http_client(
    quota: Quota | None = None,
    prices: Mapping[str, Price] | None = None,
    *,
    max_wait: Duration | None = None,
    record: bool = True,
    model_endpoints: Sequence[str] = (),
    other_endpoints: Sequence[str] = (),
    **options: Any,
) -> "HttpClient":
    """An HTTP client for a model's SDK, sync or async, as in `OpenAI(http_client=http_client())`.

    Inside a step, each model call that goes through it is recorded with its cost and held to the run's budget. A retry
    or a rerun gets the recorded answer and pays nothing. Outside a step it is a plain client.

    Args:
        quota: Limits the rate of calls across all workers.
        prices: By model name. They come before the bundled ones.
        max_wait: How long to wait for a provider that refuses, before the SDK raises its usual error. Set it if the
            handler falls back to another provider. By default Fanfold waits, and in the end blocks the run.
        record: With False, prompts and answers are not stored, and so not reused. Calls are still counted.
        model_endpoints: The endings of URLs that run a model although Fanfold does not know them, such as
            `"/v1/infer"`. `*` stands for anything. Their answers are then stored and reused.
        other_endpoints: The endings of URLs that run no model, such as `"hooks.example.com/*"`. They are not counted.
        options: Those of `httpx2.Client`.
    """
    from fanfold_consumers.models.client import HttpClient  # httpx2 is slow to import

    if quota is not None and not isinstance(quota, Quota):
        raise FanfoldError(f"quota must be a fanfold.Quota(name, tokens_per_minute=...), not {quota!r}.")
    prices = {} if prices is None else prices
    if not isinstance(prices, Mapping) or not all(isinstance(price, Price) for price in prices.values()):
        raise FanfoldError('Give prices by model name: {"my-model": fanfold.Price(input=0.5, output=1.5)}.')
    if not isinstance(record, bool):
        raise FanfoldError(f"record must be True or False, not {record!r}.")
    policy = CallPolicy(quota, prices, None if max_wait is None else seconds(max_wait), record)
    endings = _endings("model_endpoints", model_endpoints), _endings("other_endpoints", other_endpoints)
    return HttpClient(policy, *endings, options)


def _endings(name: str, given: Sequence[str]) -> Sequence[str]:
    endings = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(ending, str) and ending.strip("/") and "?" not in ending for ending in endings):
        raise FanfoldError(f'{name} must be endings of URLs without a query, such as ["/v1/infer"], not {given!r}.')
    return endings
