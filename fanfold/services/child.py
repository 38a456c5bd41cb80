"""A supervised process: it runs one service, and reports to its supervisor in lines of JSON."""

import faulthandler
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from fanfold.presentation.messages import error_text
from fanfold.services.lifecycle import exit_now, serve
from fanfold_foundation import telemetry
from fanfold_foundation.logs import configure_logging
from fanfold_foundation.settings import Settings, load_settings
from fanfold_schemas.errors import FanfoldError

log = logging.getLogger("fanfold.service")

Report = Callable[[str, str], None]


def _orchestrator(_spec: dict[str, Any], settings: Settings, _report: Report) -> None:
    from fanfold.services.orchestrator import orchestrate

    # Ctrl-C reaches the whole process group, and the parent still needs the orchestrator to pause its run.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    orchestrate(settings)


def _worker(spec: dict[str, Any], settings: Settings, report: Report) -> None:
    from fanfold.services.version_lock import hold_version
    from fanfold.workflow.loader import load_app
    from fanfold_consumers.worker.service import Recycle, Worker

    app = load_app(spec["locator"])
    is_command = spec["registrant"] != "worker"
    worker = Worker(
        app, settings, spec["consumers"], spec["default_owner"], registrant=spec["registrant"], trier=spec["trier"]
    )
    telemetry.configure_tracing("fanfold-worker")

    def report_liveness() -> None:
        worker.ready.wait()
        versions = {workflow: graph.version for workflow, graph in app.graphs.items()}
        report("serving", json.dumps({"versions": versions, "labels": worker.labels}))
        report("ready", worker.id)
        while True:
            time.sleep(1)
            report("alive", "")

    threading.Thread(target=report_liveness, name="fanfold liveness", daemon=True).start()
    try:
        with hold_version(app, settings) if is_command else nullcontext():
            serve(worker, settings)
    except Recycle as reason:
        raise FanfoldError(f"It recycles itself: {reason}") from None


def main(spec: dict[str, Any]) -> int:
    from fanfold_consumers.worker.processes import die_with

    def report(kind: str, text: str) -> None:
        with suppress(BrokenPipeError):
            os.write(spec["pipe"], json.dumps([kind, text]).encode() + b"\n")

    die_with(spec["parent"])
    os.set_inheritable(spec["pipe"], False)
    faulthandler.enable()
    configure_logging(spec["log_level"], spec["readable"])
    if spec["log_level"] > logging.INFO:  # the command that started it shows these itself
        logging.getLogger("fanfold.incidents").setLevel(logging.ERROR)
    try:
        {"worker": _worker, "orchestrator": _orchestrator}[spec["service"]](spec, load_settings(), report)
    except FanfoldError as error:
        report("error", error_text(error))
        return 1
    except KeyboardInterrupt:  # before the service had begun
        pass
    except Exception:
        log.exception("The %s failed", spec["service"])
        return 1
    report("stopped", "")
    return 0


if __name__ == "__main__":
    exit_now(main(json.loads(sys.argv[1])))
