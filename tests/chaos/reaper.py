"""Kills the process groups that an experiment started, even if the experiment itself is killed."""

import contextlib
import os
import signal
import subprocess
import sys


def signal_group(leader, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, number)


class Reaper(contextlib.AbstractContextManager):
    def __init__(self):
        self._process = subprocess.Popen(
            [sys.executable, "-I", __file__], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    def watch(self, name, leader):
        """From now on `name` is the group of `leader`, or nothing if that is None."""
        self._process.stdin.write(f"{name} {leader or 0}\n".encode())

    def __exit__(self, *_):
        self._process.communicate()


if __name__ == "__main__":
    for leader in filter(None, map(int, dict(map(str.split, sys.stdin)).values())):
        signal_group(leader, signal.SIGKILL)
