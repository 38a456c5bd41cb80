"""The `by` of a command: how it is written, and which person it stands for."""

import re
import unicodedata
from typing import Literal

API_CALLER = "api"
"""The sender of a request that has the console's token and gives no name."""
TOKEN_BEARER = "signal token"
"""The sender of a request whose only credential is a signal token."""

_CHANNEL = re.compile(r" \((?:api|console)\)$")


def through(channel: Literal["api", "console"], name: str) -> str:
    """The `by` of a person who acts through the console or the HTTP API."""
    return f"{name} ({channel})"


def person_named(by: str) -> str:
    """The same text for one person, however they spell their name and whichever way they act. Empty for nobody."""
    if by in (API_CALLER, TOKEN_BEARER):
        return ""
    return " ".join(unicodedata.normalize("NFKC", _CHANNEL.sub("", by)).casefold().split())
