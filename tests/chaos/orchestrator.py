"""`fanfold orchestrator`, with a trap: after SIGUSR1, it dies between a commit and its publishing."""

import os
import signal
import sys

from chaos.sabotage import weaken_orchestrator
from fanfold.cli import main
from fanfold_orchestrator.store import outbox


def _set_trap(*_):
    publish = outbox.publish

    def die(session, producer, row, records, give_up):
        # Lost work would be found and dispatched again. Of an event, the outbox holds the only copy.
        if any(".events." in record.topic for record in records):
            os.kill(os.getpid(), signal.SIGKILL)
        publish(session, producer, row, records, give_up)

    outbox.publish = die


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, _set_trap)
    weaken_orchestrator()
    sys.argv[1:] = ["orchestrator"]
    main()
