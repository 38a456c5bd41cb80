"""What is asked of a model, whatever carries the request."""

from collections.abc import Mapping
from typing import NamedTuple

from fanfold_consumers.models.prices import Price, Terms, TokenUsage, cost_of
from fanfold_consumers.ports.quotas import RequestSize


class RequestSummary(NamedTuple):
    """It holds no credentials."""

    digest: str
    """The same for requests that may share an answer."""
    body: bytes
    model: str = ""
    url: str = ""
    size: RequestSize | None = None
    """None for a model that is not behind HTTP."""
    terms: Terms = ()
    seller: str | None = None
    """Whose prices apply, if the URL's host does not tell."""
    is_known: bool = True
    """False if the endpoint may not be a model's at all. It may change state or hand out credentials."""
    is_free: bool = False

    @property
    def price_name(self) -> str:
        """A request that names no model is priced by its path."""
        return self.model or f"/{self.url.partition('://')[2].partition('/')[2]}"

    def cost(self, usage: TokenUsage, own: Mapping[str, Price], terms: Terms, answered_by: str = "") -> float | None:
        names = (answered_by, self.price_name) if answered_by else (self.price_name,)
        return cost_of(usage, names, self.url, own, terms, self.seller)

    def estimated_cost(self, usage: TokenUsage, own: Mapping[str, Price], answered_by: str = "") -> float | None:
        """At the ordinary price, if that of its terms is unknown."""
        cost = self.cost(usage, own, self.terms, answered_by)
        return self.cost(usage, own, (), answered_by) if cost is None and self.terms else cost
