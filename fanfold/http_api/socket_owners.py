"""Which of this machine's users is at the other end of a loopback connection. Only Linux tells."""

import ipaddress
import os
import re
import struct
import sys
from collections import deque
from pathlib import Path

from starlette.concurrency import run_in_threadpool

Address = tuple[str, int]


class OwnConnections:
    """Remembers those that were found to be this user's, since reading the kernel's table takes milliseconds."""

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
    """Root counts as this process's own user, since it could read everything anyway."""
    if sys.platform != "linux":
        return False
    # A socket that has been closed has no inode, and is listed as root's.
    row = re.compile(rf"{_as_listed(client)} \w*{_as_listed(server)}(?: \S+){{4}} +(\d+) +\d+ [1-9]")
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        if found := row.search(table.read_text()):
            return int(found[1]) not in (0, os.geteuid())
    return True


def _as_listed(address: Address) -> str:
    words = struct.iter_unpack("=I", ipaddress.ip_address(address[0]).packed)
    return f"{''.join(f'{word:08X}' for (word,) in words)}:{address[1]:04X}"
