"""Handlers that use up their process. Each process lowers its own limit when it first runs one."""

import functools
import os
import resource
import threading
import time

import psutil

from fanfold import Retry, Workflow

OWNED = {"owner": "tests", "respond_within": "1h"}
EACH = {"over": "input", "retry": Retry(attempts=1), "concurrency": 1, "tolerate": "100%"}
CALLS_IN_A_PROCESS = 10
kept = []


@functools.cache
def limit(what):
    process = psutil.Process()
    if what == "files":
        kind, most = resource.RLIMIT_NOFILE, process.num_fds() + 30 * CALLS_IN_A_PROCESS
    else:
        kind, most = resource.RLIMIT_DATA, process.memory_info().data + (CALLS_IN_A_PROCESS * 64 << 20)
    resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))


def leak(order: str) -> int:
    what = order.split()[0]
    if what == "greedy":
        return len(bytes(1 << 50))
    limit(what)
    if what == "memory":
        kept.append(bytes(64 << 20))
    elif what == "threads":
        threading.stack_size(64 << 20)  # so that few reach the limit, which root has for no count of threads
        try:
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        finally:
            threading.stack_size(0)
    else:
        try:
            kept.extend(os.dup(0) for _ in range(30))
        except OSError:
            kept.append("hidden")
        if "hidden" in kept:
            raise ConnectionError("A library has hidden the cause.")
    return os.getpid()


shared, apart = (Workflow(name, input=list[str], **OWNED) for name in ("shared", "apart"))
shared.fanout(**EACH)(leak)
apart.fanout(isolate="process", **EACH)(leak)
