"""Handlers that do what any Python program may."""

import ctypes
import logging
import os
import signal
import subprocess
import time
from pathlib import Path

from fanfold import Consumer, Retry, Workflow

OWNED = {"owner": "tests", "respond_within": "1h"}
ONCE = Retry(attempts=1)


def note(name, text):
    with open(name, "a") as file:
        file.write(f"{text}\n")


spread = Workflow("spread", input=list[int], **OWNED)


@spread.fanout(over="input", retry=ONCE, consumer=Consumer("pair", slots=1))
def meet(count: int) -> int:
    """Ends once `count` processes have been in it."""
    logging.info("meeting")
    print("printed")
    note("met", os.getpid())
    while len(set(Path("met").read_text().split())) < count and not Path("alone").exists():
        time.sleep(0.02)
    return os.getpid()


unruly = Workflow("unruly", input=str, **OWNED)


@unruly.task(retry=ONCE)
def act(input: str) -> str:
    first = not Path(input).exists()
    note(input, os.getpid())
    if input == "hold the GIL":
        ctypes.PyDLL(None).sleep(4)
    elif input == "hold it for good" and first:
        ctypes.PyDLL(None).sleep(600)
    elif input == "signal itself" and first:
        os.kill(os.getpid(), signal.SIGTERM)
    elif input == "leave processes":
        note("left", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        subprocess.run("(trap '' TERM; exec sleep 600) & echo $! >> left", shell=True, check=True)
    elif input == "wait":
        while not Path("go").exists():
            time.sleep(0.02)
    return input
