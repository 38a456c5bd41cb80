"""What a check of an installation finds, and keeping secrets out of it."""

import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote

from fanfold_foundation.settings import Settings


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "problem"]
    """A problem stops work or can lose it."""
    message: str
    remedy: str | None = None


def good(check: str, message: str) -> Finding:
    return Finding(check, "ok", message)


def warning(check: str, message: str, remedy: str) -> Finding:
    return Finding(check, "warning", message, remedy)


def problem(check: str, message: str, remedy: str) -> Finding:
    return Finding(check, "problem", message, remedy)


_SECRET_PROPERTY = re.compile(r"password|passphrase|secret|key|token|jaas|config")
_PASSWORD = re.compile(r"://[^:/]*:(.*)@|password\s*=\s*('[^']*'|[^&\s]*)", re.DOTALL)


class Secrets:
    """A driver quotes what it took for a host or a port, which in a mistyped URL is a piece of the password."""

    def __init__(self, settings: Settings) -> None:
        urls = (settings.database_url, settings.orchestrator_database_url, settings.worker_database_url)
        addresses = [settings.kafka or "", *(url.get_secret_value() for url in urls if url)]
        passwords = ["".join(found) for address in addresses for found in _PASSWORD.findall(address)]
        pieces = {piece for password in passwords for piece in re.split(r"[@/:?#,'\s]", password)}
        given = {it.get_secret_value() for name, it in settings.librdkafka.items() if _SECRET_PROPERTY.search(name)}
        self._texts = sorted({*pieces, *map(unquote, pieces), *given} - {""}, key=len, reverse=True)

    def removed(self, error: object) -> str:
        text = str(error)
        for secret in self._texts:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
        return " ".join(text.split())
