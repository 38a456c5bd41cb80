"""An app's own logging in the processes that run its handlers. Each set-up is tried in a process of its own."""

import json
import re
import subprocess
import sys
import textwrap

import pytest

IDS = {"run_id": "run-1", "step_id": "7.0.1", "traceparent": "00-trace-span-01"}
PROGRAM = """
import logging, logging.config, logging.handlers, queue, sys, atexit
from fanfold.services.app_logging import app_logging
from fanfold.services.lifecycle import exit_now
from fanfold_foundation.logs import current_ids
from fanfold_schemas.ids import Ids

say = logging.getLogger("mine").info
with app_logging(quiet=False):
    exec({set_up!r})
say("outside")
current_ids.set(Ids(**{ids}))
say("inside")
logging.getLogger("fanfold.worker").error("ours")
exit_now(0)
"""
TO_FILE = "{'version': 1, 'handlers': {'f': {'class': 'logging.FileHandler', 'filename': 'log'}}, "
SET_UPS = {
    "nothing": ("say = logging.info", "stderr"),
    "basicConfig": ("logging.basicConfig(level='INFO', filename='log')", "file"),
    "basicConfig with ids": ("logging.basicConfig(level='INFO', format='%(run_id)s %(message)s')", "stderr"),
    "a run_id of its own": ("say = lambda text: logging.info(text, extra={'run_id': 'run-1'})", "stderr"),
    "addHandler": ("logging.getLogger('mine').addHandler(logging.StreamHandler(sys.stdout))", "stdout"),
    "dictConfig": (
        f"logging.config.dictConfig({TO_FILE} 'root': {{'level': 'INFO', 'handlers': ['f']}}}}); say = logging.info",
        "file",
    ),
    "a queue": (
        """
        lines = queue.Queue()
        logging.basicConfig(level='INFO', handlers=[logging.handlers.QueueHandler(lines)])
        held_back = logging.handlers.MemoryHandler(100, 99, logging.FileHandler('log'))
        listener = logging.handlers.QueueListener(lines, held_back)
        listener.start()
        atexit.register(listener.stop)
        """,
        "file",
    ),
    "structlog": ("import structlog; say = structlog.get_logger().info", "stdout"),
    "structlog configured": (
        """
        import structlog
        structlog.configure([structlog.processors.JSONRenderer()], cache_logger_on_first_use=True)
        say = structlog.get_logger().bind(app='mine').info
        """,
        "stdout",
    ),
    "loguru": ("from loguru import logger; say = logger.info", "stderr"),
    "loguru configured": (
        """
        from loguru import logger
        sink = {'sink': 'log', 'format': '{extra[own]} {extra[run_id]} {message}'}
        logger.configure(handlers=[sink], patcher=lambda record: record['extra'].update(own=1))
        say = logger.info
        """,
        "file",
    ),
}


def written(folder, set_up):
    program = PROGRAM.format(set_up=textwrap.dedent(set_up), ids=IDS)
    done = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True, check=True)
    log = folder / "log"
    return {"stdout": done.stdout, "stderr": done.stderr, "file": log.read_text() if log.exists() else ""}


@pytest.mark.parametrize("name", SET_UPS)
def test_a_line_goes_once_where_the_app_says_with_the_three_ids(tmp_path, name):
    set_up, place = SET_UPS[name]
    found = written(tmp_path, set_up)
    assert [sum(text.count(word) for text in found.values()) for word in ("outside", "inside", "ours")] == [1, 1, 1]
    [inside], [outside] = (re.findall(f".*{word}.*", found[place]) for word in ("inside", "outside"))
    assert all(value in inside for value in IDS.values())
    assert "step_id" not in outside
    assert "Traceback" not in found["stderr"]


def test_a_line_of_json_stays_json(tmp_path):
    set_up = """logging.basicConfig(level='INFO', filename='log', format='{"said": "%(message)s"}')"""
    lines = list(map(json.loads, written(tmp_path, set_up)["file"].splitlines()))
    assert lines[:2] == [{"said": "outside"}, {"said": "inside", **IDS}]
