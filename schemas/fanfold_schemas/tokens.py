"""Signal tokens: a signed, single-use permission to answer one visit of one wait."""

import base64
import hmac
import json
from typing import NamedTuple

from fanfold_schemas.errors import Refused

TOKEN_PATTERN = r"fft_[0-9a-f]{32}[A-Za-z0-9_-]+"


class Grant(NamedTuple):
    run_id: str
    node: str
    generation: int
    visit: int
    holder: str
    """Tells apart the tokens of one wait, so that each of `count=N` callers can have their own."""


def mint_token(secret: bytes, grant: Grant) -> str:
    body = base64.urlsafe_b64encode(json.dumps(grant, separators=(",", ":")).encode()).rstrip(b"=")
    return f"fft_{_sign(secret, body)}{body.decode()}"


def read_token(secret: bytes, token: str) -> Grant:
    signature, body = token[4:36].encode(errors="replace"), token[36:].encode(errors="replace")
    if not token.startswith("fft_") or not hmac.compare_digest(signature, _sign(secret, body).encode()):
        raise Refused("This signal token was not issued here, or was cut short. Send it exactly as it was given.")
    return Grant(*json.loads(base64.urlsafe_b64decode(body + b"==")))


def _sign(secret: bytes, body: bytes) -> str:
    return hmac.digest(secret, body, "sha256")[:16].hex()
