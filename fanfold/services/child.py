"""A supervised process: it runs one service, and reports to its supervisor in lines of JSON."""

import faulthandler
import gc
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any, NoReturn, Protocol

from fanfold.presentation.messages import error_text
from fanfold.services.health import Page, health_server
from fanfold_foundation import telemetry
from fanfold_foundation.logs import configure_logging
from fanfold_foundation.settings import Settings, load_settings
from fanfold_schemas.errors import FanfoldError

log = logging.getLogger("fanfold.service")

Report = Callable[[str, str], None]


class Service(Protocol):
    def run(self) -> None: ...

    def stop(self) -> None: ...

    def healthy(self) -> bool: ...


def serve(service: Service, settings: Settings, routes: Mapping[str, Callable[[], Page]] | None = None) -> None:
    """Run `service` until SIGTERM or SIGINT. Call it from the main thread."""
    for number in (signal.SIGTERM, signal.SIGINT):
        if signal.getsignal(number) is signal.SIG_IGN:
            continue
        # From a thread, because the interrupted code may hold a lock that `stop` takes.
        signal.signal(number, lambda *_: threading.Thread(target=service.stop, daemon=True).start())
    # What is loaded by now stays, and a batch makes thousands of objects that need no collector.
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
    with health_server(settings, service.healthy, routes):
        service.run()


def exit_now(status: int) -> NoReturn:
    """Without waiting for the threads that handlers left behind."""
    telemetry.flush()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _orchestrator(_order: dict[str, Any], settings: Settings, _report: Report) -> None:
    from fanfold.services.orchestrator import orchestrate

    # Ctrl-C reaches the whole process group, and the command that started this has a last word for it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    orchestrate(settings)


def _worker(order: dict[str, Any], settings: Settings, report: Report) -> None:
    from fanfold.services.exclusion import sole_version
    from fanfold.workflow.loader import load_app
    from fanfold_consumers.worker.service import Recycle, Worker

    app = load_app(order["locator"])
    worker = Worker(app, settings, order["consumers"], order["default_owner"])
    telemetry.configure_tracing("fanfold-worker")

    def pulse() -> None:
        worker.ready.wait()
        report("ready", worker.id)
        while True:
            time.sleep(1)
            report("alive", "")

    threading.Thread(target=pulse, name="fanfold pulse", daemon=True).start()
    try:
        # Only `run` and `dev` give a default owner.
        with sole_version(app, settings) if order["default_owner"] else nullcontext():
            serve(worker, settings)
    except Recycle as reason:
        raise FanfoldError(f"It recycles itself: {reason}") from None


def main(order: dict[str, Any]) -> int:
    from fanfold_consumers.worker.processes import die_with

    def report(kind: str, text: str) -> None:
        with suppress(BrokenPipeError):
            os.write(order["pipe"], json.dumps([kind, text]).encode() + b"\n")

    die_with(order["parent"])
    os.set_inheritable(order["pipe"], False)
    faulthandler.enable()
    configure_logging(order["log_level"], order["readable"])
    if order["log_level"] > logging.INFO:  # the command that started it shows these itself
        logging.getLogger("fanfold.troubles").setLevel(logging.ERROR)
    try:
        {"worker": _worker, "orchestrator": _orchestrator}[order["service"]](order, load_settings(), report)
    except FanfoldError as error:
        report("error", error_text(error))
        return 1
    except KeyboardInterrupt:  # before the service had begun
        pass
    except Exception:
        log.exception("The %s failed", order["service"])
        return 1
    report("stopped", "")
    return 0


if __name__ == "__main__":
    exit_now(main(json.loads(sys.argv[1])))
