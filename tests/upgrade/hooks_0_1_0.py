"""Loaded as `sitecustomize` by every process that makes the fixture. None of this changes what 0.1.0 decides."""

import os
import signal
import socket
import time
import traceback

_time_ns, _format_frame = time.time_ns, traceback.StackSummary.format_frame_summary
_seconds_back = int(os.environ["UPGRADE_SECONDS_BACK"])


def _without_folder(stack, frame, **options):
    return _format_frame(stack, frame, **options).replace(os.path.dirname(frame.filename) + os.sep, "", 1)


# The fixture says nothing of the machine that made it, and lies in the past of every machine that loads it.
socket.gethostname = lambda: "old-host"
traceback.StackSummary.format_frame_summary = _without_folder
time.time_ns = lambda: _time_ns() - _seconds_back * 10**9
time.time = lambda: time.time_ns() / 10**9

if _doomed_run := os.environ.get("UPGRADE_DIE_PUBLISHING"):
    from fanfold_orchestrator.store import outbox

    _publish = outbox.publish

    def _publish_or_die(session, producer, row, records, give_up):
        if any(record.key == _doomed_run for record in records):
            os.kill(os.getpid(), signal.SIGKILL)
        _publish(session, producer, row, records, give_up)

    outbox.publish = _publish_or_die
