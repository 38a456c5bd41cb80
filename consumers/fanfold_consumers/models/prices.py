"""What a call used, and what that costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from fanfold_schemas.errors import FanfoldError

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation


@dataclass(frozen=True)
class TokenUsage:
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
    """What a model costs, in dollars per million tokens, for `http_client(prices={"my-model": Price(0.5, 1.5)})`.

    Give one for a model that the bundled prices lack, or for which you pay another rate.
    """

    input: float
    """Of the tokens that are sent."""
    output: float
    """Of the tokens that the model writes."""
    cache_read: float | None = None
    """Of input tokens that the provider reads from its prompt cache. By default it is `input`."""
    cache_write: float | None = None
    """Of input tokens that it writes to that cache. By default it is `input`."""

    def __post_init__(self) -> None:
        for name, amount in vars(self).items():
            if amount is not None or name in ("input", "output"):
                check_amount(f"A price's {name}", amount)

    def of(self, usage: TokenUsage) -> float:
        """The dollars that `usage` costs at this price."""
        total = usage.input_tokens * self.input + usage.output_tokens * self.output
        for part, price in (("cache_read_tokens", self.cache_read), ("cache_write_tokens", self.cache_write)):
            if price is not None:
                total += usage.details.get(part, 0) * (price - self.input)
        return total / 1e6


def cost_of(usage: TokenUsage, models: tuple[str, ...], url: str, own: Mapping[str, Price]) -> float | None:
    """Dollars, by the first name in `models` that has a price. The user's own prices come first. None if unknown."""
    for model in models:
        if model in own:
            return own[model].of(usage)
    for model in models:
        if tariff := _tariff(model, url):
            if tariff.flat and not usage.details:
                return tariff.flat.of(usage)
            try:
                return float(_calculate(usage, model, provider_id=tariff.provider).total_price)
            except ValueError:  # the counts contradict each other
                return None
    return None


class _Tariff(NamedTuple):
    provider: str
    flat: Price | None
    """Set if the price has no tiers, fees or hours. It is much quicker to apply."""


@lru_cache(maxsize=1024)
def _tariff(model: str, url: str) -> _Tariff | None:
    """The bundled prices of the provider at `url`, or else of the model's maker."""
    for address in (url, None) if url else (None,):
        try:
            small, large = (_calculate(TokenUsage(n, n), model, provider_api_url=address) for n in (1, 10**7))
        except LookupError:
            continue
        if not large.total_price:
            return None  # a model priced by the second or the picture is not free
        is_flat = small.total_price * 10**7 == large.total_price and not isinstance(large.model.prices, list)
        flat = Price(float(large.input_price / 10), float(large.output_price / 10))
        return _Tariff(large.provider.id, flat if is_flat else None)
    return None


def _calculate(usage: TokenUsage, model: str, **provider: Any) -> "PriceCalculation":
    import genai_prices

    counts = genai_prices.Usage(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens, **usage.details)
    return genai_prices.calc_price(counts, model, **provider)
