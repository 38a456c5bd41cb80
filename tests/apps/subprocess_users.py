"""Handlers that start processes, in each way that Python has."""

import asyncio
import functools
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from fanfold import Context, Retry, Workflow, WorkflowError, effect

OWNED = {"owner": "tests", "respond_within": "1h"}
EACH = {"over": "input", "retry": Retry(attempts=1), "tolerate": "100%"}


def note(name, text):
    with open(name, "a") as file:
        file.write(f"{text}\n")


@effect(keep="It is sent.")
def mail() -> None:
    note("mailed", "")


def is_refused(action):
    try:
        action()
    except WorkflowError:
        return True
    return False


def mail_is_refused():
    return is_refused(mail)


def exit_code_of_fork(in_child):
    if not (pid := os.fork()):
        return in_child()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def use(how, ctx):
    method, _, what = how.partition(" ")
    if method in ("fork", "spawn", "forkserver"):
        context = multiprocessing.get_context(method)
    if what == "pool":
        for _ in range(5 if method == "fork" else 1):
            with context.Pool(2) as pool:
                assert pool.map(abs, [-1, -2]) == [1, 2]
    elif what == "executor":
        with ProcessPoolExecutor(1, context) as pool:
            assert pool.submit(mail_is_refused).result()
    elif what == "terminate":
        (process := context.Process(target=time.sleep, args=[600])).start()
        process.terminate(), process.join()
        assert process.exitcode == -15
    elif what == "exit":
        assert exit_code_of_fork(lambda: sys.exit(7)) == 7
    elif what == "emit":
        assert exit_code_of_fork(lambda: sys.exit(is_refused(lambda: ctx.emit("topic", 1)) and 3)) == 3
    else:
        assert subprocess.run(["sh", "-c", "kill -TERM $$; sleep 600"]).returncode == -15
    return how


working = Workflow("working", input=list[str], **OWNED)


@working.fanout(effects=[mail], concurrency=2, **EACH)
def threaded(how: str, ctx: Context) -> str:
    return use(how, ctx)


@working.fanout(effects=[mail], concurrency=1, isolate="process", **EACH)
def isolated(how: str, ctx: Context) -> str:
    return use(how, ctx)


@working.task()
async def on_loop(ctx: Context) -> str:
    process = await asyncio.create_subprocess_exec("sleep", "600")
    process.terminate()
    assert await process.wait() == -15
    with ProcessPoolExecutor(1) as pool:
        assert await asyncio.get_running_loop().run_in_executor(pool, abs, -1) == 1
    return use("os exit", ctx)


def hang(name="hung"):
    note(name, os.getpid())
    time.sleep(600)


@functools.cache
def shared_pool():
    return ProcessPoolExecutor(2, multiprocessing.get_context("fork"))


SHELL = "sleep 600 & echo $! >> hung; wait"
hanging = Workflow("hanging", input=list[str], **OWNED)


@hanging.fanout(timeout="2s", **EACH)
def waits(how: str) -> None:
    fork = multiprocessing.get_context("fork")
    if how == "run":
        subprocess.run(SHELL, shell=True)
    elif how == "system":
        os.system(SHELL)
    elif how == "fork":
        exit_code_of_fork(hang)
    elif how == "pool":
        with fork.Pool(1) as pool:
            pool.apply(hang)
    elif how == "executor":
        with ProcessPoolExecutor(1, fork) as pool:
            pool.submit(hang).result()
    elif how == "shared":
        shared_pool().submit(hang, "spared").result()


@hanging.task(timeout="2s", retry=Retry(attempts=1))
async def awaits(input: list[str]) -> None:
    await (await asyncio.create_subprocess_shell(SHELL)).wait()


@hanging.task(timeout="2s", retry=Retry(attempts=1), isolate="process")
def apart(input: list[str]) -> None:
    subprocess.run(SHELL, shell=True, start_new_session=True)


later = Workflow("later", input=str, **OWNED)


@later.task(retry=Retry(attempts=1))
def act(input: str) -> int:
    if input == "convert":
        subprocess.run("echo $$ >> converting; [ -e go ] || exec sleep 600", shell=True, check=True)
    return shared_pool().submit(abs, -1).result() if input == "shared" else 0
