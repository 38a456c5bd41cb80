"""Handlers that end or wedge the process that runs them."""

import ctypes
import os
import re
import signal
import time
from pathlib import Path

from fanfold import Outputs, Retry, Workflow

OWNED = {"owner": "tests", "respond_within": "1h"}
ONCE = Retry(attempts=1)

apart = Workflow("apart", input=list[str], **OWNED)


@apart.fanout(over="input", isolate="process", timeout="1s", retry=ONCE, tolerate="100%", concurrency=2)
def act(order: str) -> int:
    if order == "exit":
        os._exit(3)
    if order == "fork and exit":
        if os.fork() == 0:
            signal.pause()  # keeps the pipe to the worker open
        os._exit(4)
    if order == "segfault":
        ctypes.string_at(0)
    if order.startswith("/"):
        Path(order).write_text(str(os.getpid()))
        re.fullmatch("(a+)+b", "a" * 100)  # holds the GIL, so no thread in this process can stop it
    return os.getpid()


fatal = Workflow("fatal", input=list[int], **OWNED)


@fatal.fanout(over="input", retry=ONCE, tolerate=1)
def survive(number: int) -> int:
    if number < 0:
        os._exit(1)
    return number


@fatal.task()
def total(survive: Outputs[int]) -> int:
    return sum(survive)


held = Workflow("held", input=list[str], **OWNED)


@held.fanout(over="input")
def note(path: str) -> list[str]:
    """Leaves a line for each call. A file named `slow` holds its first call for good."""
    with open(path, "a") as file:
        file.write(f"{os.getpid()}\n")
    if path.endswith("slow") and len(Path(path).read_text().split()) == 1:
        time.sleep(600)
    print("noted")
    return sorted(f"{name}={value}" for name, value in os.environ.items() if name.endswith("DATABASE_URL"))


meeting = Workflow("meeting", input=list[str], **OWNED)


@meeting.fanout(over="input")
def meet(guest_list: str) -> int:
    """With a guest list, it waits for another call to sign it."""
    if guest_list:
        with open(guest_list, "a") as file:
            file.write("x")
        while os.path.getsize(guest_list) < 2:
            time.sleep(0.02)
    return os.getpid()
