"""Commands and services, each with only the environment that it is given."""

import contextlib
import os
import signal
import subprocess
import sys

FANFOLD = sys.executable, "-m", "fanfold"


def environment(given):
    return {name: value for name, value in os.environ.items() if not name.startswith("FANFOLD_")} | given


def finished(command, env, **options):
    return subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=600, **options)


def output(command, env, **options):
    done = finished(command, env, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def refusal(command, env, secrets=()):
    """What a command says as it stops: no traceback, and none of `secrets`."""
    done = finished(command, env)
    said = done.stdout + done.stderr
    assert done.returncode == 1 and "Traceback" not in said, said
    assert [secret for secret in secrets if secret in said] == []
    return " ".join(said.split())


@contextlib.contextmanager
def serving(command, env, log, **options):
    """It must still be running at the end, and then stop cleanly."""
    with log.open("w") as file:
        process = subprocess.Popen(
            command, env=environment(env), stdout=file, stderr=file, start_new_session=True, **options
        )
    try:
        yield process
        assert process.poll() is None
        process.terminate()
        assert process.wait(60) in (0, -signal.SIGTERM)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(f"{log.name}:\n{log.read_text()}")
