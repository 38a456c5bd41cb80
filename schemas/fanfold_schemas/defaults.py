"""Defaults that each process may work out for itself, such as `datetime.now()` or `uuid4()` in a class's body.

Nothing tells one from a constant but its look. So every date, time and UUID counts: it is no part of a version, and is
fixed once for each run, as what a `default_factory` makes is.
"""

import re
from typing import Any

from pydantic_core import to_jsonable_python

_VARYING_TEXT = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d:\d\d:\d\d.*|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_EPOCH_SECONDS = range(1_700_000_000, 4_000_000_000)


def steady(default: Any) -> Any:
    """A default's JSON, with one placeholder for each part that may vary."""
    if isinstance(default, dict):
        return {name: steady(each) for name, each in default.items()}
    if isinstance(default, list):
        return list(map(steady, default))
    if isinstance(default, str):
        return "*" if _VARYING_TEXT.fullmatch(default) else default
    # A round number is a limit or a size, and not the time.
    is_time = isinstance(default, int | float) and _EPOCH_SECONDS.start <= default < _EPOCH_SECONDS.stop
    return "*" if is_time and default % 1_000_000 and int(default) not in (2**31, 2**31 - 1) else default


def may_vary(default: Any) -> bool:
    try:
        shown = to_jsonable_python(default, inf_nan_mode="null")
    except (ValueError, TypeError):  # nor does a schema show it
        return False
    return bool(steady(shown) != shown)
