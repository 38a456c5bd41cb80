"""Logging in a process that runs handlers. The app's own set-up stands, and its lines get the three ids.

Python has no hook that reaches every handler and formatter, so three functions of `logging` are wrapped.
"""

import functools
import io
import json
import logging
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import structlog

from fanfold_foundation.logs import add_ids, configure_logging, current_ids
from fanfold_schemas.ids import Ids

_NO_IDS = Ids("", "", "")
_JSON_OBJECT = re.compile(r'\{\s*".*\}', re.DOTALL)


def configure_service_logging(quiet: bool) -> logging.Handler:
    """`quiet` is for a process that serves a command, which itself says how the run is going."""
    handler = configure_logging(readable=quiet or None)
    if quiet:
        logging.getLogger("fanfold").setLevel(logging.WARNING)
        logging.getLogger("fanfold.incidents").setLevel(logging.ERROR)
    return handler


@contextmanager
def app_logging(quiet: bool) -> Iterator[None]:
    """Load the app inside this."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # or a kill loses what was printed
    _give_way(configure_service_logging(quiet))
    _add_ids_to_records()
    yield
    # `dictConfig` and `fileConfig` disable the loggers that exist, which in an ordinary program are few.
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] == "fanfold" and isinstance(logger, logging.Logger):
            logger.disabled = False
    processors = structlog.get_config()["processors"]
    if isinstance(processors, list):
        processors.insert(0, add_ids)  # in place, since a logger that was cached holds this list
    else:
        structlog.configure([add_ids, *processors])
    if loguru := sys.modules.get("loguru"):
        _add_ids_to_loguru(loguru.logger)


def _give_way(default: logging.Handler) -> None:
    """Our handler must not make `basicConfig` do nothing, nor print a line that the app's handler prints."""
    basic_config = logging.basicConfig

    @functools.wraps(basic_config)
    def basic_config_in_its_place(**options: Any) -> None:
        logging.root.removeHandler(default)
        basic_config(**options)

    def is_not_printed(record: logging.LogRecord) -> bool:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger:
            for handler in logger.handlers:
                prints = getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
                if prints and handler is not default and record.levelno >= handler.level:
                    return False
            logger = logger.parent
        return True

    logging.basicConfig = basic_config_in_its_place
    default.addFilter(is_not_printed)


def _add_ids_to_records() -> None:
    make_record, format_record = logging.Logger.makeRecord, logging.Handler.format

    # A record factory would make `extra={"run_id": ...}` raise.
    def make_with_ids(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        for name, value in (current_ids.get() or _NO_IDS)._asdict().items():
            vars(record).setdefault(name, value)
        return record

    def format_with_ids(handler: logging.Handler, record: logging.LogRecord) -> str:
        return _with_ids(format_record(handler, record), vars(record))

    logging.Logger.makeRecord = make_with_ids  # type: ignore[method-assign]
    logging.Handler.format = format_with_ids  # type: ignore[method-assign, assignment]


def _with_ids(text: str, fields: Mapping[str, Any]) -> str:
    """`text` itself if it was written outside a step, or already names the step."""
    ids = {name: str(fields.get(name, "")) for name in Ids._fields}
    if not isinstance(text, str) or ids["step_id"] in text:
        return text
    if _JSON_OBJECT.fullmatch(text):
        return f"{json.dumps(ids)[:-1]}, {text[1:]}"
    first, newline, rest = text.partition("\n")
    return f"{first} {' '.join(f'{name}={value}' for name, value in ids.items())}{newline}{rest}"


def _add_ids_to_loguru(logger: Any) -> None:
    core = logger._core  # it has no public way to read its set-up
    own_patcher = core.patcher

    def patch(record: dict[str, Any]) -> None:
        for name, value in (current_ids.get() or _NO_IDS)._asdict().items():
            record["extra"].setdefault(name, value)
        if own_patcher:
            own_patcher(record)
        if not all(map(_shows_extra, core.handlers.values())):
            record["message"] = _with_ids(record["message"], record["extra"])

    logger.configure(patcher=patch)


def _shows_extra(sink: object) -> bool:
    pattern = getattr(sink, "_decolorized_format", None) or ""
    return getattr(sink, "_serialize", False) or "{extra}" in pattern or "{extra[step_id]" in pattern
