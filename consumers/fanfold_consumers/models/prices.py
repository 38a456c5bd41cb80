"""What a call used, and what that costs."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from fanfold_schemas.errors import FanfoldError

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, PriceCalculation, Provider

Terms = tuple[tuple[str, str], ...]
"""What changes a model's prices, such as a service tier. It is the `price_context` of genai-prices."""
BATCH_TERMS: Terms = (("processing", "batch"),)
_BATCH_SHARE = 0.5


class TokenUsage(NamedTuple):
    input_tokens: int
    """Includes those read from and written to the provider's cache."""
    output_tokens: int
    """Includes those of reasoning."""
    details: Mapping[str, float] = MappingProxyType({})
    """Parts that may be priced apart, by their names in genai-prices."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


def check_amount(name: str, amount: object) -> None:
    if not isinstance(amount, int | float) or not 0 <= amount < math.inf:
        raise FanfoldError(f"{name} must be a number, 0 or more, not {amount!r}.")


@dataclass(frozen=True)
class Price:
    """What a model costs, in dollars per million tokens, for `http_client(prices={"my-model": Price(0.5, 1.5)})`.

    Give one for a model that the bundled prices lack, or for which you pay another rate. A deferred call
    costs half of it.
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


def cost_of(
    usage: TokenUsage,
    models: tuple[str, ...],
    url: str,
    own: Mapping[str, Price],
    terms: Terms = (),
    seller: str | None = None,
) -> float | None:
    """Dollars, by the first name in `models` that has a price. The user's own prices come first. None if unknown."""
    for model in models:
        if model in own:
            share = _BATCH_SHARE if BATCH_TERMS[0] in terms else 1
            return share * own[model].of(usage) if usage.tokens or not usage.details else None
    for model in models:
        # Some prices change with the date or the hour.
        if tariff := _tariff(model, url, terms, seller, int(time.time()) // 60):
            return tariff.of(usage)
    return None


class _Tariff(NamedTuple):
    provider: "Provider"
    model: "ModelInfo"
    terms: Terms
    flat: Price | None = None
    """Much quicker to apply. None if the model is priced by the second or the page, or has a fee for each request."""
    flat_up_to: float = 0
    """The input tokens beyond which higher rates begin."""

    def of(self, usage: TokenUsage) -> float | None:
        if self.flat and not usage.details and usage.input_tokens <= self.flat_up_to:
            return self.flat.of(usage)
        try:
            return float(self.calculate(usage).total_price) or None  # it was not free, so it was measured otherwise
        except ValueError:  # the counts contradict each other
            return None

    def calculate(self, usage: TokenUsage) -> "PriceCalculation":
        from genai_prices import Usage

        counts = Usage(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens, **usage.details)
        return self.model.calc_price(counts, self.provider, price_context=dict(self.terms))


@lru_cache(maxsize=1024)
def _tariff(model: str, url: str, terms: Terms, seller: str | None, minute: int) -> _Tariff | None:
    from genai_prices.data_snapshot import get_snapshot
    from genai_prices.types import TieredPrices

    for provider in providers_for(model, url, seller):
        if (found := provider.find_model(model, all_providers=get_snapshot().providers)) is None:
            continue
        # Another tier's price would be wrong, and a provider has none for the tiers of a model that it resells.
        variants = (found.price_variants or ()) if any(found is each for each in provider.models) else ()
        if not set(terms) <= {term for variant in variants for term in variant.when.items()}:
            return None
        tariff = _Tariff(provider, found, terms)
        one = tariff.calculate(TokenUsage(1, 1))
        if not one.total_price or one.total_price != one.input_price + one.output_price:
            return tariff
        rates = vars(one.model_price).values()
        starts = [tier.start for rate in rates if isinstance(rate, TieredPrices) for tier in rate.tiers]
        flat = Price(float(one.input_price * 10**6), float(one.output_price * 10**6))
        return tariff._replace(flat=flat, flat_up_to=min(starts, default=math.inf))
    return None


def providers_for(model: str, url: str, seller: str | None = None) -> list["Provider"]:
    """Those whose prices may apply, the best first: the provider at `url`, the `seller`, and the model's maker."""
    from genai_prices.data_snapshot import get_snapshot

    found: list[Provider] = []
    for clues in ((None, None, url or None), (None, seller, None), (model.lower(), None, None)):
        with suppress(LookupError):
            found.append(get_snapshot().find_provider(*clues))
    # OpenAI has a second price list at its own host.
    return sorted(found, key=lambda each: not (each.id == seller and each.api_pattern == found[0].api_pattern))
