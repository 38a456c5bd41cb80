"""What can go wrong with an effect, and what an exception says about whether it was made."""

import socket

import psycopg

from fanfold_consumers.interrupts import Reject
from fanfold_schemas import limits
from fanfold_schemas.errors import FanfoldError, WorkflowError


class EffectConflict(Reject, FanfoldError):
    """One effect key was used by two items, by two visits, or twice in one step."""


class EffectRefused(Reject, WorkflowError):
    """A handler called an effect in a way that no retry can put right."""


# Client libraries are known by their exceptions' names, since none of them need be installed.
_NEVER_SENT = frozenset({
    "ConnectError", "ConnectTimeout", "ConnectTimeoutError", "ConnectionTimeout", "ConnectionTimeoutError",
    "PoolTimeout", "NewConnectionError", "ClientConnectorError", "EndpointConnectionError",
})  # fmt: skip
_CUT_OFF = (
    "Timeout", "TimedOut", "DeadlineExceeded", "Connection", "Disconnected", "ReadError", "WriteError",
    "ProtocolError", "IncompleteRead", "ChunkedEncodingError", "PayloadError", "EOFError",
)  # fmt: skip
_GATEWAY_GAVE_UP = (502, 504)


def leaves_doubt(error: BaseException) -> bool:
    """Whether the call may have taken effect although it raised `error`. The deepest cause that tells decides."""
    if not isinstance(error, Exception):
        return True
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    for link in reversed(chain):
        names = [kind.__name__ for kind in type(link).__mro__]
        if isinstance(link, ConnectionRefusedError | socket.gaierror):
            return False
        if _is_cut_off(link, names):
            # A timeout while connecting is a bare timeout inside the library's own exception.
            return not any(kind.__name__ in _NEVER_SENT for each in chain for kind in type(each).__mro__)
    return False


def _is_cut_off(error: BaseException, names: list[str]) -> bool:
    if isinstance(error, psycopg.OperationalError):
        return error.sqlstate is None or error.sqlstate.startswith(("08", "57P"))
    answer = getattr(error, "response", error)
    if any(getattr(answer, field, None) in _GATEWAY_GAVE_UP for field in ("status_code", "status")):
        return True
    return any(part in name for name in names for part in _CUT_OFF)


def summary(error: BaseException) -> str:
    return limits.bounded(f"{type(error).__name__}: {error}".removesuffix(": "), 1000)
