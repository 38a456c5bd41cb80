"""Budgets as people write them."""

import re
from collections.abc import Mapping
from decimal import Decimal

from pydantic import ValidationError

from fanfold_schemas.commands import Budget, explain
from fanfold_schemas.errors import Refused

BudgetLike = Budget | Mapping[str, float | None] | float | str
"""Dollars as a number; `"$5"`, `"2M tokens"` or `"$5 + 2M tokens"`; or `{"dollars": ..., "tokens": ...}`."""

_NUMBER = r"((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
_DOLLARS = re.compile(rf"\$?{_NUMBER}\s*(?:usd|dollars?)?")
_TOKENS = re.compile(rf"{_NUMBER}\s*([km]?)[\s-]*tokens?")


def budget_of(given: BudgetLike | None) -> Budget | None:
    if given is None or isinstance(given, Budget):
        return given
    limits = _parse(given) if isinstance(given, str) else given if isinstance(given, Mapping) else {"dollars": given}
    try:
        return Budget.model_validate(dict(limits))
    except ValidationError as error:
        raise Refused(f"Not a budget: {explain(error)}") from None


def _parse(text: str) -> dict[str, float]:
    limits: dict[str, float] = {}
    for part in map(str.strip, text.lower().split("+")):
        if (match := _DOLLARS.fullmatch(part)) and "dollars" not in limits:
            limits["dollars"] = float(match[1].replace(",", ""))
        elif (match := _TOKENS.fullmatch(part)) and "tokens" not in limits:
            limits["tokens"] = int(Decimal(match[1].replace(",", "")) * {"": 1, "k": 1000, "m": 1_000_000}[match[2]])
        else:
            raise Refused(f"{text!r} is not a budget. Write '5usd', '2M tokens' or '5usd + 2M tokens'.")
    return limits
