"""Model calls: recorded, cached, limited by quotas and stopped by budgets."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fanfold_consumers.models.methods import ModelMethods
from fanfold_consumers.models.prices import Price
from fanfold_consumers.models.quotas import Quota

if TYPE_CHECKING:
    from fanfold_consumers.models.client import HttpClient

__all__ = ["ModelMethods", "Price", "Quota", "http_client"]


def http_client(quota: Quota | None = None, prices: Mapping[str, Price] | None = None, **options: Any) -> "HttpClient":
    """The `http_client=` for OpenAI's or Anthropic's SDK, sync or async. Outside a step it is a plain client.

    `prices` are by model name, and come before the bundled ones. `options` are those of `httpx2.Client`.
    """
    from fanfold_consumers.models.client import HttpClient

    return HttpClient(quota, prices or {}, options)
