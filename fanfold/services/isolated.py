"""A process in which a worker runs isolated calls."""

import sys

from fanfold.services.lifecycle import exit_now
from fanfold.workflow.loader import load_app
from fanfold_consumers.app import App
from fanfold_consumers.worker.isolation import serve
from fanfold_foundation.logs import configure_logging
from fanfold_foundation.telemetry import configure_tracing


def _load(locator: str) -> App:
    app = load_app(locator)
    configure_tracing("fanfold-worker")
    return app


if __name__ == "__main__":
    configure_logging(int(sys.argv[1]))
    serve(_load, sys.argv[2:])
    exit_now(0)
