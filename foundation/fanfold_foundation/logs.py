"""Logging: readable on a terminal, JSON elsewhere. Every line written inside a step carries its three ids."""

import logging
import sys
from collections.abc import MutableMapping
from contextvars import ContextVar
from typing import Any

from fanfold_schemas.ids import Ids

current_ids: ContextVar[Ids | None] = ContextVar("fanfold_ids", default=None)


def add_ids(_logger: object, _method: str, line: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    """A processor for structlog."""
    for name, value in zip(Ids._fields, current_ids.get() or ("", "", ""), strict=True):
        if not line.setdefault(name, value):
            del line[name]
    return line


def configure_logging(readable: bool | None = None) -> logging.Handler:
    """Format all standard logging on stderr, from INFO up. Returns the handler."""
    import structlog

    readable = sys.stderr.isatty() if readable is None else readable
    console = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
    )
    rendering: list[Any] = (
        [console] if readable else [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[
                structlog.stdlib.add_log_level,
                structlog.stdlib.add_logger_name,
                structlog.stdlib.ExtraAdder(),
                structlog.processors.TimeStamper(fmt="%H:%M:%S" if readable else "iso", utc=not readable),
                add_ids,
            ],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *rendering],
        )
    )
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    # These log every request's URL, which can hold a credential, or every reconnection.
    for noisy in ("httpx", "httpx2"):
        logging.getLogger(noisy).setLevel(logging.WARNING)
    logging.getLogger("psycopg.pool").setLevel(logging.ERROR)
    return handler
