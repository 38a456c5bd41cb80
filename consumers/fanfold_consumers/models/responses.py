"""Reads the responses of models' APIs: usage, streams and refusals."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from fanfold_consumers.models.prices import TokenUsage
from fanfold_consumers.models.requests import json_object

_DETAILS = {
    ("prompt_tokens_details", "cached_tokens"): "cache_read_tokens",
    ("prompt_tokens_details", "cache_write_tokens"): "cache_write_tokens",
    ("prompt_tokens_details", "audio_tokens"): "input_audio_tokens",
    ("completion_tokens_details", "audio_tokens"): "output_audio_tokens",
    ("input_tokens_details", "cached_tokens"): "cache_read_tokens",
    ("input_tokens_details", "cache_write_tokens"): "cache_write_tokens",
    ("input_tokens_details", "image_tokens"): "input_image_tokens",
    ("output_tokens_details", "image_tokens"): "output_image_tokens",
    ("cache_creation", "ephemeral_1h_input_tokens"): "cache_write_1h_tokens",
    ("server_tool_use", "web_search_requests"): "web_searches",
}
# Anthropic leaves these out of its input count.
_BESIDE_INPUT = {"cache_read_input_tokens": "cache_read_tokens", "cache_creation_input_tokens": "cache_write_tokens"}
_LAST_EVENTS = {
    "message_stop", "response.completed", "response.incomplete", "image_generation.completed", "image_edit.completed",
    "transcript.text.done", "speech.audio.done",
}  # fmt: skip
_OUT_OF_CREDIT = re.compile(
    r"insufficient_quota|billing_hard_limit|billing_error|credit balance is too low|API usage limits", re.IGNORECASE
)


def _count(fields: object, name: str) -> int | None:
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if isinstance(value, int) and 0 <= value < 2**40 else None


def read_usage(reported: object) -> TokenUsage | None:
    if not isinstance(reported, dict):
        return None
    input_tokens = _count(reported, "prompt_tokens") or _count(reported, "input_tokens") or 0
    details = {ours: count for (group, name), ours in _DETAILS.items() if (count := _count(reported.get(group), name))}
    for name, ours in _BESIDE_INPUT.items():
        if count := _count(reported, name):
            details[ours] = count
            input_tokens += 0 if "prompt_tokens" in reported else count
    output_tokens = _count(reported, "completion_tokens") or _count(reported, "output_tokens") or 0
    # Every request has some input, so a server that says 0 has not counted.
    return TokenUsage(input_tokens, output_tokens, details) if input_tokens else None


def read_model(fields: Mapping[str, Any]) -> str:
    model = fields.get("model")
    return model if isinstance(model, str) else ""


class EventReader:
    """Follows a stream of server-sent events."""

    def __init__(self) -> None:
        self.events: list[bytes] = []
        self.model = ""
        self.ended = False
        """Its last event has come."""
        self.has_finish_reason = False
        """Some servers send no last event, and just close the stream after this."""
        self.error: str | None = None
        self._usage: dict[str, Any] = {}
        self._partial = b""

    @property
    def usage(self) -> TokenUsage | None:
        return read_usage(self._usage)

    def feed(self, chunk: bytes) -> bytes:
        """Returns the events that `chunk` completes."""
        *whole, self._partial = (self._partial + chunk).replace(b"\r\n", b"\n").split(b"\n\n")
        for event in whole:
            self._read_event(b"\n".join(line[5:].strip() for line in event.split(b"\n") if line.startswith(b"data:")))
        self.events.append(b"".join(event + b"\n\n" for event in whole if event))
        return self.events[-1]

    def _read_event(self, data: bytes) -> None:
        event = json_object(data)
        kind = str(event.get("type"))
        if event.get("error") or kind in ("error", "response.failed"):
            self.error = data.decode(errors="replace")
        for part in (event, event.get("message"), event.get("response")):
            if isinstance(part, dict):
                self.model = read_model(part) or self.model
                if isinstance(usage := part.get("usage"), dict):
                    self._usage.update({name: value for name, value in usage.items() if value is not None})
        if isinstance(choices := event.get("choices"), list):
            self.has_finish_reason |= any(isinstance(each, dict) and each.get("finish_reason") for each in choices)
        self.ended |= data == b"[DONE]" or kind in _LAST_EVENTS


def is_out_of_credit(status: int, text: str) -> bool:
    return status == 402 or (status in (400, 403, 429) and bool(_OUT_OF_CREDIT.search(text)))


def error_message(body: bytes) -> str:
    error = json_object(body).get("error")
    message = error.get("message") if isinstance(error, dict) else error
    return " ".join((message if isinstance(message, str) else body.decode(errors="replace")).split())[:500]


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds."""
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
