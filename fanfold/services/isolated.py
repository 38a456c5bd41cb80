"""A process in which a worker runs isolated calls."""

import sys

from fanfold.services.child import exit_now
from fanfold.workflow.loading import load_app
from fanfold_consumers.isolation import serve
from fanfold_foundation.logs import configure_logging

if __name__ == "__main__":
    configure_logging(int(sys.argv[1]))
    serve(load_app, sys.argv[2:])
    exit_now(0)
