"""What a call used, and what that costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from fanfold_schemas.errors import FanfoldError


@dataclass(frozen=True)
class Usage:
    input_tokens: int
    """Includes those read from and written to the provider's cache."""
    output_tokens: int
    details: Mapping[str, int] = field(default_factory=dict)
    """Parts that are priced apart, by their names in genai-prices."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


def check_amount(name: str, amount: object) -> None:
    if not isinstance(amount, int | float) or not 0 <= amount < math.inf:
        raise FanfoldError(f"{name} must be a number, 0 or more, not {amount!r}.")


@dataclass(frozen=True)
class Price:
    """Dollars per million tokens. Those read from or written to the provider's cache cost `input` unless given."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name, amount in vars(self).items():
            if amount is not None or name in ("input", "output"):
                check_amount(f"A price's {name}", amount)

    def of(self, usage: Usage) -> float:
        total = usage.input_tokens * self.input + usage.output_tokens * self.output
        for part, price in (("cache_read_tokens", self.cache_read), ("cache_write_tokens", self.cache_write)):
            if price is not None:
                total += usage.details.get(part, 0) * (price - self.input)
        return total / 1e6


def cost_of(usage: Usage, models: tuple[str, ...], url: str, own: Mapping[str, Price]) -> float | None:
    """Dollars by the first of the names in `models` that has a price, the user's own first. None if unknown."""
    for model in models:
        if model in own:
            return own[model].of(usage)
    for model in models:
        if provider := _provider(model, url):
            try:
                return _bundled_cost(usage, model, provider_id=provider)[0]
            except ValueError:  # the counts contradict each other
                return None
    return None


@lru_cache(maxsize=1024)
def _provider(model: str, url: str) -> str | None:
    """Whose prices apply: those of the provider at `url`, or else of the model's maker."""
    for address in (url, None) if url else (None,):
        try:
            cost, provider = _bundled_cost(Usage(1000, 1000), model, provider_api_url=address)
        except LookupError:
            continue
        return provider if cost else None  # a model priced by the second or the picture is not free
    return None


def _bundled_cost(
    usage: Usage, model: str, provider_id: str | None = None, provider_api_url: str | None = None
) -> tuple[float, str]:
    import genai_prices

    counts = genai_prices.Usage(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens, **usage.details)
    if provider_api_url:
        price = genai_prices.calc_price(counts, model, provider_api_url=provider_api_url)
    else:
        price = genai_prices.calc_price(counts, model, provider_id=provider_id)
    return float(price.total_price), price.provider.id
