"""What an exception says about whether a call took effect. It did, perhaps, unless it is known not to have."""

from collections.abc import Iterator
from typing import Any

import psycopg

from fanfold_consumers.effects.errors import NotMade

# Libraries are known by the names of their exceptions, since none of them need be installed.
_NOT_CONNECTED = frozenset([
    "ConnectionRefusedError", "gaierror", "SSLCertVerificationError",  # the standard library
    "ConnectError", "ConnectTimeout", "PoolTimeout",  # httpx, httpx2 and requests
    "NewConnectionError", "ConnectTimeoutError", "EndpointConnectionError",  # urllib3 and botocore
    "ClientConnectorError", "ConnectionTimeoutError",  # aiohttp
    "SMTPConnectError",
])  # fmt: skip
_MAIL_REFUSED = frozenset(
    ["SMTPHeloError", "SMTPAuthenticationError", "SMTPSenderRefused", "SMTPRecipientsRefused", "SMTPDataError"]
)
_MAY_HAVE_BEEN_HANDLED = (408, 409, 499)


def is_refusal(answer: object) -> bool:
    """Whether an HTTP response, or an error that reports one, has a status by which nothing was changed."""
    status = _status_of(getattr(answer, "response", None)) or _status_of(answer)
    return status is not None and 400 <= status < 500 and status not in _MAY_HAVE_BEEN_HANDLED


def _status_of(answer: Any) -> int | None:
    if isinstance(answer, dict):  # botocore's
        return answer.get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[no-any-return]
    statuses = (getattr(answer, field, None) for field in ("status_code", "status", "http_status"))
    return next((status for status in statuses if isinstance(status, int)), None)


def is_declared_not_made(error: BaseException) -> bool:
    """Whether the function itself has said so, which settles it."""
    return any(isinstance(link, NotMade) for link in _causes(error))


def changed_nothing(error: BaseException) -> bool:
    """Whether the one operation that raised `error` is known to have had no effect."""
    for link in _causes(error):
        if isinstance(link, BaseExceptionGroup):
            return all(map(changed_nothing, link.exceptions))
        if not isinstance(link, Exception):
            return False
        names = {kind.__name__ for kind in type(link).__mro__}
        if isinstance(link, NotMade) or names & (_NOT_CONNECTED | _MAIL_REFUSED) or is_refusal(link):
            return True
        if isinstance(link, psycopg.OperationalError):  # it has `pgconn` only if it failed to connect
            return link.pgconn is not None or isinstance(link, psycopg.errors.ConnectionTimeout)
    return False


def _causes(error: BaseException) -> Iterator[BaseException]:
    """`error`, and what it wraps. An error that was merely being handled when it was raised is not its cause."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        yield link
        seen.append(link)
        # urllib, urllib3 and requests wrap an error without `from`.
        wrapped = (link.__cause__, getattr(link, "reason", None), *link.args[:1])
        link = next((each for each in wrapped if isinstance(each, BaseException)), None)
