"""Durations as people write them: "90s", "1h30m", a number of seconds or a timedelta."""

import math
import re
from datetime import timedelta

from fanfold_schemas.errors import FanfoldError

Duration = str | int | float | timedelta

_UNITS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d|w)\s*")


def seconds(duration: Duration) -> float:
    if isinstance(duration, timedelta):
        total = duration.total_seconds()
    elif not isinstance(duration, str):
        total = float(duration)
    elif re.fullmatch(f"(?:{_PART.pattern})+", text := duration.strip().lower()):
        total = sum(float(amount) * _UNITS[unit] for amount, unit in _PART.findall(text))
    else:
        total = float(text) if re.fullmatch(r"\d+(\.\d+)?", text) else -1
    if not 0 <= total < math.inf:
        raise FanfoldError(f"{duration!r} is not a duration. Write one such as '250ms', '90s', '1h30m' or '2d'.")
    return total


def spoken(total: float) -> str:
    """The two largest units: "2d3h", "1m30s", "250ms"."""
    left = round(total * 1000) if total < 10 else round(total) * 1000
    parts: list[str] = []
    for unit in ("d", "h", "m", "s", "ms"):
        count, left = divmod(left, round(_UNITS[unit] * 1000))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
