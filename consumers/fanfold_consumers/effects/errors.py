"""What can go wrong with an effect, and what an exception says about whether it was made."""

import re

import psycopg

from fanfold_consumers.errors import Reject
from fanfold_schemas.errors import FanfoldError, WorkflowError


class EffectConflict(Reject, FanfoldError):
    """One effect key was used by two items, by two visits to a node, or twice in one step.

    The second call is not made, and its item becomes an `invalid` dead letter. Give each call its own `key=`.
    """


class EffectRefused(Reject, WorkflowError):
    """A handler called an effect in a way that no retry can put right."""


# Client libraries are known by parts of their exceptions' names, since none of them need be installed.
_NEVER_SENT = re.compile(
    "ConnectError|ConnectTimeout|ConnectionTimeout|ConnectionRefused|PoolTimeout|NewConnectionError|ConnectorError"
    "|EndpointConnectionError|gaierror"
)
_CUT_OFF = re.compile(
    "ReadTimeout|WriteTimeout|ReadError|WriteError|Disconnected|ConnectionReset|ConnectionAborted|BrokenPipe"
    "|ProtocolError|IncompleteRead|ChunkedEncodingError|PayloadError|EOFError"
)
_EITHER = re.compile("Timeout|TimedOut|DeadlineExceeded|Connection")
_GATEWAY_GAVE_UP = (502, 504)


def leaves_doubt(error: BaseException) -> bool:
    """Whether the call may have taken effect although it raised `error`."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(leaves_doubt, error.exceptions))
    if not isinstance(error, Exception):
        return True
    never_sent = either = False
    for link in _chain(error):
        names = " ".join(kind.__name__ for kind in type(link).__mro__)
        # psycopg attaches `pgconn` only to a failure to connect.
        if _NEVER_SENT.search(names) or (isinstance(link, psycopg.Error) and link.pgconn):
            never_sent = True
        # A bare timeout is harmless only inside a library's report that it could not connect.
        elif _CUT_OFF.search(names) or _lost_its_answer(link) or (isinstance(link, TimeoutError) and not never_sent):
            return True
        elif _EITHER.search(names):
            either = True
    return either and not never_sent


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (link := chain[-1].__cause__ or chain[-1].__context__) is not None and link not in chain:
        chain.append(link)
    return chain


def _lost_its_answer(error: BaseException) -> bool:
    if isinstance(error, psycopg.OperationalError):
        return error.sqlstate is None or error.sqlstate.startswith(("08", "57P"))
    answer = getattr(error, "response", error)
    return any(getattr(answer, field, None) in _GATEWAY_GAVE_UP for field in ("status_code", "status"))
