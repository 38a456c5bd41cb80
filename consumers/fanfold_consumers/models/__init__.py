"""Model calls: recorded, cached, limited by quotas and stopped by budgets."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fanfold_consumers.models.prices import Price
from fanfold_consumers.ports.quotas import Quota

if TYPE_CHECKING:
    from fanfold_consumers.models.client import HttpClient

__all__ = ["Price", "Quota", "http_client"]


def http_client(quota: Quota | None = None, prices: Mapping[str, Price] | None = None, **options: Any) -> "HttpClient":
    """An HTTP client for OpenAI's or Anthropic's SDK, sync or async, as in `OpenAI(http_client=http_client())`.

    Inside a step, each model call that goes through it is recorded with its cost and held to the run's budget. A retry
    or a rerun gets the recorded answer and pays nothing. Outside a step it is a plain client.

    `quota` limits the rate of calls across all workers. `prices` are by model name, and come before the bundled ones.
    `options` are those of `httpx2.Client`.
    """
    from fanfold_consumers.models.client import HttpClient  # httpx2 is slow to import

    return HttpClient(quota, prices or {}, options)
