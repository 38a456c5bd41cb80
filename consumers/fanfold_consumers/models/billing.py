"""What an answer over HTTP is charged."""

from collections.abc import Mapping
from typing import Any

from fanfold_consumers.models.calls import NOTHING, UNKNOWN, Charge
from fanfold_consumers.models.prices import BATCH_TERMS, Price, Terms
from fanfold_consumers.models.providers.answers import is_cut_short
from fanfold_consumers.models.providers.usage import Bill, read_bill
from fanfold_consumers.models.summary import RequestSummary

_LABEL_TOKENS = 2


def charge_for(request: RequestSummary, prices: Mapping[str, Price], fields: Mapping[str, Any], model: str) -> Charge:
    """`fields` are those of the answer, and `model` the one that it names."""
    bill = read_bill(fields, model or request.model, request.url)
    if bill is None:
        return NOTHING if request.is_free else UNKNOWN
    # An answer from OpenAI's batches names the ordinary tier.
    terms = request.terms if bill.terms is None or request.terms == BATCH_TERMS else bill.terms
    cost = _cost(request, prices, bill, model, terms)
    if cost is None:
        return (
            Charge(bill.usage, 0.0)
            if request.is_free
            else Charge(bill.usage, None, _cost(request, prices, bill, model, ()))
        )
    # A model's list price need not be what an unknown endpoint charges for it.
    is_certain = request.is_known or model in prices or request.price_name in prices
    return Charge(bill.usage, cost) if is_certain else Charge(bill.usage, None, cost)


def _cost(request: RequestSummary, prices: Mapping[str, Price], bill: Bill, model: str, terms: Terms) -> float | None:
    total = 0.0
    for part_model, usage in bill.parts or ((model, bill.usage),):
        priced_as = request._replace(model=part_model) if part_model not in ("", model) else request
        if (cost := priced_as.cost(usage, prices, terms, part_model or model)) is None:
            return None
        total += cost
    return total


def is_truncated(request: RequestSummary, stop_reasons: list[str]) -> bool:
    """A limit of a token or two asks for a label, and the answer is meant to stop there."""
    limit = request.size.max_output_tokens if request.size else None
    return is_cut_short(stop_reasons) and not (limit and limit <= _LABEL_TOKENS)
