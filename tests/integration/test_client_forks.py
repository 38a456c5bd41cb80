"""A client that was used before a fork, as under a web server that preloads its app."""

import subprocess
import sys

import pytest

from fanfold import Workflow

PROGRAM = """
import asyncio, gc, os, sys, threading
from fanfold import AsyncClient, Client

is_async = sys.argv[1] == "AsyncClient"
client = (AsyncClient if is_async else Client)(patience=20)
done = asyncio.run if is_async else lambda result: result

def use(number):
    assert done(client.run("echo", number, timeout=30)) == {"same": number}
    assert done(client.replay("echo", "earliest", dry_run=True)).records

def keep_busy():
    while True:
        done(client.run_counts())

use(0)
threading.Thread(target=keep_busy, daemon=True).start()
children = []
for number in (1, 2, 3):
    if not (pid := os.fork()):
        if number != 3:
            use(number)
        if number == 2:
            done(client.close())
        del client
        gc.collect()
        sys.exit()
    children.append(pid)
use(4)
assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
use(5)
os._exit(0)
"""


@pytest.mark.parametrize("kind", ["Client", "AsyncClient"])
def test_it_works_in_the_parent_and_in_each_child(cluster, kind):
    flow = Workflow("echo", input=int, owner="tests", respond_within="1h")

    @flow.task()
    def same(input: int) -> int:
        return input

    client = cluster.serve(flow)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PROGRAM, kind]
    done = subprocess.run(command, env=cluster.env, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")
    assert client.run_counts()["succeeded"] == 5
