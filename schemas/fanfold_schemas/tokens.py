"""Signal tokens: a signed, single-use permission to answer one visit of one wait."""

import base64
import hmac
import json
import re
from typing import NamedTuple

from fanfold_schemas.errors import Refused

TOKEN_PATTERN = r"fft_[0-9a-f]{32}[A-Za-z0-9_-]+"
_TOKEN = re.compile(TOKEN_PATTERN.encode())


class Grant(NamedTuple):
    run_id: str
    node: str
    generation: int
    visit: int
    holder: str
    """`NODE/KEY` of the step that made it, so that each of `count=N` callers can have their own."""
    person: str = ""
    """Whom the handler said that it is for."""
    lap: int = 1
    """Which visit to its node made it."""
    corrections: int = 0
    """How many inputs and outputs people had corrected in the run by then."""

    @property
    def made_for(self) -> str:
        """Whom it counts as: the person who was named, or else the item or the node that made it."""
        node, _, key = self.holder.partition("/")
        return self.person or key or f"the token of {node}"


def without_tokens(data: bytes) -> bytes:
    """For comparing values, because each generation makes other tokens."""
    return _TOKEN.sub(b"fft_", data)


def mint_token(secret: bytes, grant: Grant) -> str:
    # The later fields are left out while they have their defaults, which keeps a link short.
    fields = grant[:5] if grant == Grant(*grant[:5]) else grant
    body = base64.urlsafe_b64encode(json.dumps(fields, separators=(",", ":")).encode()).rstrip(b"=")
    return f"fft_{_sign(secret, body)}{body.decode()}"


def read_token(secret: bytes, token: str) -> Grant:
    signature, body = token[4:36].encode(errors="replace"), token[36:].encode(errors="replace")
    if not token.startswith("fft_") or not hmac.compare_digest(signature, _sign(secret, body).encode()):
        raise Refused("This signal token was not issued here, or was cut short. Send it exactly as it was given.")
    return Grant(*json.loads(base64.urlsafe_b64decode(body + b"==")))


def _sign(secret: bytes, body: bytes) -> str:
    return hmac.digest(secret, body, "sha256")[:16].hex()
