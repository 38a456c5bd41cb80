"""What the local servers need from the operating system: files, locks, ports and helper programs."""

import os
import random
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fanfold_schemas.errors import FanfoldError

Notify = Callable[[str], None]

LOOPBACK = "127.0.0.1"
# Below the range of outgoing connections, so that no client takes the port of a stopped server.
PORTS = range(20000, 32768)


def to_stderr(message: str) -> None:
    sys.stderr.write(f"{message}\n")


def is_root() -> bool:
    return os.geteuid() == 0


def write_private(path: Path, text: str) -> None:
    """Replace a file, atomically and durably, with one that only its owner can read."""
    draft = path.with_suffix(".draft")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


@contextmanager
def exclusively(lock: Path) -> Iterator[None]:
    """Wait until no other thread or process is in a block that names the same file."""
    from filelock import FileLock  # Slow to import, and not needed when the servers are up.

    with FileLock(lock):
        yield


def port_is_free(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True


def free_port() -> int:
    # SystemRandom, because two programs that seed `random` alike must not choose alike.
    for port in random.SystemRandom().sample(PORTS, 100):
        if port_is_free(port):
            return port
    raise FanfoldError(f"Found no free port on {LOOPBACK} from {PORTS[0]} to {PORTS[-1]}. Check that loopback is up.")


def last_lines(text: str) -> str:
    return "\n".join(f"  {line}" for line in text.strip().splitlines()[-15:])


def run(command: Sequence[str | Path], failure: str, **options: Any) -> str:
    """Run a program to its end and return what it printed. If it fails, raise `failure` with its last lines."""
    options.setdefault("stdin", subprocess.DEVNULL)
    try:
        done = subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            **options,
        )
    except OSError as error:
        raise FanfoldError(f"{failure}\n  {error}") from error
    if done.returncode:
        raise FanfoldError(f"{failure}\n{last_lines(done.stdout)}")
    return str(done.stdout)
