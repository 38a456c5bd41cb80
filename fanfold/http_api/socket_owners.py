"""Which of this machine's users is at the other end of a loopback connection."""

import ipaddress
import os
import re
import struct
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path

from starlette.concurrency import run_in_threadpool

Address = tuple[str, int]


class OwnConnections:
    """Remembers those that were found to be this user's, since finding that out takes milliseconds."""

    def __init__(self) -> None:
        self._clients: deque[Address] = deque(maxlen=64)

    async def includes(self, client: Address, server: Address) -> bool:
        # By identity: the requests of one connection share the object, and another user may get the same port later.
        if not any(client is known for known in self._clients):
            if await run_in_threadpool(may_be_another_user, client, server):
                return False
            self._clients.append(client)
        return True


def may_be_another_user(client: Address, server: Address) -> bool:
    return not (_is_listed_as_own if sys.platform == "linux" else is_held_by_own_process)(client, server)


def is_held_by_own_process(client: Address, server: Address) -> bool:
    """macOS has no table of sockets with their owners, but shows each user those of their own processes."""
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error):
            for each in process.net_connections("tcp") if process.uids().effective == os.geteuid() else ():
                if (each.laddr, each.raddr) == (client, server):
                    return True
    return False


def _is_listed_as_own(client: Address, server: Address) -> bool:
    """Root counts as this process's own user, since it could read everything anyway."""
    # A socket that has been closed has no inode, and is listed as root's.
    row = re.compile(rf"{_as_listed(client)} \w*{_as_listed(server)}(?: \S+){{4}} +(\d+) +\d+ [1-9]")
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        if found := row.search(table.read_text()):
            return int(found[1]) in (0, os.geteuid())
    return False


def _as_listed(address: Address) -> str:
    words = struct.iter_unpack("=I", ipaddress.ip_address(address[0]).packed)
    return f"{''.join(f'{word:08X}' for (word,) in words)}:{address[1]:04X}"
