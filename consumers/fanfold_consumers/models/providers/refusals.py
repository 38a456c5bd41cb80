"""Reads why a provider would not answer."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Literal, NamedTuple

from fanfold_consumers.models.providers.answers import reported_error
from fanfold_consumers.models.providers.requests import json_object

RefusalKind = Literal["throttled", "overloaded", "out_of_credit", "too_large", "unauthorized", "other"]

_OUT_OF_CREDIT = re.compile(
    r"insufficient_quota|billing_hard_limit|billing_error|credit balance is too low|API usage limits|Arrearage",
    re.IGNORECASE,
)
# Alibaba's limit on tokens a minute has the code of OpenAI's empty account.
_ALIBABA = re.compile(r"aliyun|alibabacloud|dashscope|Throttling|(?<!free )allocated quota exceeded|per.minute", re.I)
_EXPIRED = re.compile(r"expired.?token|(token|signature|credential)s? (has |have |is )?expired", re.IGNORECASE)
_RETRY_DELAY = re.compile(r'"retryDelay": ?"(\d{1,9}(?:\.\d+)?)s"')
_STATUS_OF_ERROR = (
    (re.compile(r"insufficient_quota|billing_", re.IGNORECASE), 429),
    (re.compile(r"rate.?limit|too.?many.?requests|resource.?exhausted|throttl", re.IGNORECASE), 429),
    (re.compile(r"overloaded_error|is.overloaded|service.?unavailable|^unavailable$|slow_down", re.IGNORECASE), 503),
)


class ProviderRefusal(NamedTuple):
    kind: RefusalKind
    status: int
    message: str
    retry_after: float | None
    """Seconds."""


def read_refusal(status: int, headers: Mapping[str, str], body: bytes, host: str) -> ProviderRefusal:
    text, message = body.decode(errors="replace"), error_message(body)
    pause = _retry_after(headers) or (float(delay[1]) if (delay := _RETRY_DELAY.search(text)) else None)
    kind: RefusalKind = "other"
    is_passing = status == 429 and (pause or _ALIBABA.search(f"{host} {text}"))
    if status == 402 or (status in (400, 403, 429) and _OUT_OF_CREDIT.search(text) and not is_passing):
        kind = "out_of_credit"
    elif status == 429:
        kind = "too_large" if "request too large" in message.lower() else "throttled"
    elif status in (503, 529) or (pause and (status >= 500 or status in (408, 409))):
        kind = "overloaded"
    elif status in (401, 403) or (status == 400 and _EXPIRED.search(text)):
        kind = "unauthorized"
    return ProviderRefusal(kind, status, message, pause)


def status_behind(body: bytes) -> int | None:
    """For an error that came with status 200 or in a stream: the status of the refusal that it is, if it is one."""
    fields = json_object(body)
    error = reported_error(fields) or fields
    values = [str(error.get(name)) for name in ("code", "status", "type", "message")] if isinstance(error, dict) else []
    if codes := [int(value) for value in values if len(value) == 3 and value.isdecimal()]:
        return codes[0] if codes[0] in (402, 429, 503, 529) else None
    return next((status for words, status in _STATUS_OF_ERROR if any(map(words.search, values or [str(error)]))), None)


def error_message(body: bytes) -> str:
    error = reported_error(json_object(body))
    message = error.get("message") if isinstance(error, dict) else error
    return " ".join((message if isinstance(message, str) else body[:5000].decode(errors="replace")).split())[:500]


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if name in headers:
            try:
                seconds = float(headers[name]) * unit
            except ValueError:
                try:
                    seconds = parsedate_to_datetime(headers[name]).timestamp() - time.time()
                except ValueError:
                    continue
            if math.isfinite(seconds):
                return max(seconds, 0.05)
    return None
