"""Finds the credentials in a request, to keep them out of everything that is stored, compared or raised."""

import base64
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import httpx2

from fanfold_schemas.redaction import REDACTED, SECRET_NAME

CERTAIN_LENGTH = 20
"""A shorter value may be a local server's dummy key, which can be an ordinary word in a prompt or an answer."""
_SUSPECT_LENGTH = 6
_REDACTED = REDACTED.encode()
_SUSPECT_NAME = re.compile(rf"key|auth|{SECRET_NAME.pattern}", re.IGNORECASE)
_FIELD_NAME = r"(?:x-)?api[_-]?key|authorization(?:_token)?|access_token"
_SUSPECT_FIELD = re.compile(rf'("(?:{_FIELD_NAME})": ?")((?:[^"\\]|\\.)+)'.encode(), re.IGNORECASE)
_TOOL_FIELD = re.compile(rf"{_FIELD_NAME}|key|connection_string", re.IGNORECASE)
_TELLING_NAME = re.compile(f'"(?i:{_TOOL_FIELD.pattern})"'.encode())
_TOOL_LISTS = ("tools", "mcp_servers", "data_sources")
_PLACES_IN_A_TOOL = ((), ("headers",), ("parameters", "authentication"))

Pairs = Sequence[tuple[str, str]]


def may_be_secret(name: str) -> bool:
    return bool(_SUSPECT_NAME.search(name))


def certain_credentials(url: httpx2.URL, headers: Pairs) -> list[bytes]:
    return spellings(_outside_the_body(url, headers, SECRET_NAME), CERTAIN_LENGTH)


def suspected_credentials(url: httpx2.URL, headers: Pairs, body: bytes) -> list[bytes]:
    """For the text of an error, where blanking too much does no harm."""
    in_body = (value for _, value in _SUSPECT_FIELD.findall(body))
    return spellings([*_outside_the_body(url, headers, _SUSPECT_NAME), *in_body], _SUSPECT_LENGTH)


def _outside_the_body(url: httpx2.URL, headers: Pairs, names: re.Pattern[str]) -> list[bytes]:
    found = [value for name, value in (*headers, *url.params.multi_items()) if names.search(name)]
    if url.userinfo:
        found += [url.password or url.username, url.userinfo.decode()]
        found.append(base64.b64encode(f"{url.username}:{url.password}".encode()).decode())
    found += [pair for pair in url.query.decode().split("&") if names.search(pair.partition("=")[0])]
    return [value.encode() for value in found]


def spellings(values: Iterable[bytes], shortest: int) -> list[bytes]:
    """Each also without "Bearer" or a stray newline, and as JSON may escape it. The longest come first."""
    secrets = {form for value in values for form in (value, *value.split()[-1:])}
    secrets.update([secret.replace(b"/", b"\\/") for secret in secrets])
    return sorted((secret for secret in secrets if len(secret) >= shortest), key=len, reverse=True)


def take_from_fields(fields: dict[str, Any]) -> list[bytes]:
    """Blank the fields where APIs take credentials, and return them. A field of that name elsewhere is content."""
    taken = []
    for holder, name in _credential_fields(fields):
        if isinstance(holder[name], str):
            taken.append(holder[name].encode())
            holder[name] = None
    return taken


def _credential_fields(fields: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    if "api_key" in fields:
        yield fields, "api_key"
    for tools in map(fields.get, _TOOL_LISTS):
        for tool in tools if isinstance(tools, list) else ():
            for place in _PLACES_IN_A_TOOL:
                holder = tool
                for step in place:
                    holder = holder.get(step) if isinstance(holder, dict) else None
                if isinstance(holder, dict):
                    yield from ((holder, name) for name in holder if _TOOL_FIELD.fullmatch(name))


def may_hold_credentials(body: bytes) -> bool:
    """Much quicker than looking for them."""
    return bool(_TELLING_NAME.search(body))


def without_suspect_fields(body: bytes) -> bytes:
    """For the stored copy of a request, which is only ever shown."""
    return _SUSPECT_FIELD.sub(rb"\1" + _REDACTED, body)


def redact(data: bytes, secrets: Sequence[bytes]) -> bytes:
    for secret in secrets:
        data = data.replace(secret, _REDACTED)
    return data
