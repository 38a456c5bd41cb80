"""Reads a request to a model's API, and keeps its credentials out of everything that is stored or raised."""

import base64
import hashlib
import re
from functools import cached_property, lru_cache
from typing import Any

import httpx2
from pydantic_core import from_json

from fanfold_consumers.models.calls import RequestSummary
from fanfold_consumers.ports.quotas import RequestSize

# Other endpoints are left alone: they change state, or are polled, or hand out credentials.
_INFERENCE = re.compile(
    r"[/:](completions|responses|responses/compact|messages|complete|embeddings|moderations|rerank"
    r"|images/(generations|edits|variations)|audio/(speech|transcriptions|translations)"
    r"|invoke|invoke-with-response-stream|rawPredict|streamRawPredict)/?$"
)
_MODEL_IN_PATH = re.compile(r"/(?:models?|deployments)/(.+?)(?:/|:[A-Za-z]+$)")
_MODEL_IN_FORM = re.compile(rb'name="model"\r\n\r\n([^\r]*)')
_SECRET_NAME = re.compile(
    r"authorization|auth$|^key$|(api|access|subscription|virtual|functions).?key|token$|secret|cookie|^sig$|signature"
    r"|passw|credential|^code$",
    re.IGNORECASE,
)
_SUSPECT_NAME = re.compile(rf"key|auth|{_SECRET_NAME.pattern}", re.IGNORECASE)
_SECRET_FIELD = re.compile(
    rb'("(?:(?:x-)?api[_-]?key|authorization(?:_token)?|access_token)": ?")((?:[^"\\]|\\.)+)', re.IGNORECASE
)
_SHAPES_ANSWER = re.compile(r"^(?!x-stainless-).*(model|version|beta|provider|deployment)")
_ENCODED_FILE = re.compile(rb'(?:base64,|"data": ?")[A-Za-z0-9+/=]{1000,}')
_FILE_TOKENS = 1000
_REDACTED = b"[redacted]"


def is_model_call(request: httpx2.Request) -> bool:
    path = request.url.path
    return request.method == "POST" and bool(_INFERENCE.search(path)) and "/threads/" not in path


def json_object(data: bytes) -> dict[str, Any]:
    try:
        value = from_json(data)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


class ModelRequest:
    def __init__(self, request: httpx2.Request) -> None:
        self._request = request
        self._headers = request.headers.multi_items()
        self._query = request.url.params.multi_items() if request.url.query else []

    def scrub(self, data: bytes) -> bytes:
        """An error's text, without anything in the request that may be a credential."""
        return _redact(data, self._credentials(_SUSPECT_NAME, shortest=6))

    def scrub_content(self, data: bytes) -> bytes:
        """For prompts and answers, in which a local server's dummy key may well be an ordinary word."""
        return _redact(data, self._certain_credentials)

    @cached_property
    def _certain_credentials(self) -> list[bytes]:
        return self._credentials(_SECRET_NAME, shortest=20)

    def _credentials(self, names: re.Pattern[str], shortest: int) -> list[bytes]:
        url = self._request.url
        found = [value for name, value in self._headers + self._query if _matches(names, name)]
        found += [value.split()[-1] for value in found if value.strip()]  # without "Bearer", or a stray newline
        if url.userinfo:
            found += [url.password or url.username, url.userinfo.decode()]
            found.append(base64.b64encode(f"{url.username}:{url.password}".encode()).decode())
        found += [pair for pair in url.query.decode().split("&") if _matches(names, pair.partition("=")[0])]
        secrets = {value.encode() for value in found} | {value for _, value in self._secret_fields}
        secrets.update([secret.replace(b"/", b"\\/") for secret in secrets])
        return sorted((secret for secret in secrets if len(secret) >= shortest), key=len, reverse=True)

    @cached_property
    def _secret_fields(self) -> list[tuple[bytes, bytes]]:
        """Credentials in the body, such as those of a tool's server."""
        return _SECRET_FIELD.findall(self._request.content)

    def summary(self) -> RequestSummary:
        request, url = self._request, self._request.url
        body = request.content
        if self._secret_fields:
            body = _SECRET_FIELD.sub(rb"\1" + _REDACTED, body)
        body = self.scrub_content(body)
        boundary = request.headers.get("content-type", "").partition("boundary=")[2].encode()
        if boundary:
            body = body.replace(boundary, b"boundary")  # it is random
            named = _MODEL_IN_FORM.search(body)
            fields: dict[str, Any] = {"model": named and named[1].decode(errors="replace")}
        else:
            fields = json_object(body)
        path = self.scrub_content(url.raw_path.partition(b"?")[0]).decode()
        address = f"{url.scheme}://{url.netloc.decode()}{path}"
        query = sorted(pair for pair in self._query if not _SECRET_NAME.search(pair[0]))
        headers = sorted(
            pair for pair in self._headers if _matches(_SHAPES_ANSWER, pair[0]) and not _SECRET_NAME.search(pair[0])
        )
        whole = hashlib.blake2b(repr((request.method, address, query, headers)).encode() + body, digest_size=16)
        model = fields.get("model")
        if not isinstance(model, str):
            model = in_path[1] if (in_path := _MODEL_IN_PATH.search(url.path)) else ""
        size = RequestSize(_FILE_TOKENS if boundary else _input_tokens(body), _max_output_tokens(fields, path))
        return RequestSummary(whole.hexdigest(), body, model, address, size)


@lru_cache(maxsize=1024)
def _matches(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.search(name))


def _redact(data: bytes, secrets: list[bytes]) -> bytes:
    for secret in secrets:
        data = data.replace(secret, _REDACTED)
    return data


def _input_tokens(body: bytes) -> int:
    text, files = _ENCODED_FILE.subn(b"", body) if len(body) > 1000 else (body, 0)
    return len(text) // 4 + files * _FILE_TOKENS


def _max_output_tokens(fields: dict[str, Any], path: str) -> int | None:
    if path.endswith(("/embeddings", "/moderations", "/rerank")):
        return 0
    limits = (fields.get(name) for name in ("max_completion_tokens", "max_output_tokens", "max_tokens"))
    return next((limit for limit in limits if isinstance(limit, int) and limit >= 0), None)
