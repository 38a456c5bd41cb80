"""The orchestrators and the workers, as processes that are started again whenever they end."""

import contextlib
import itertools
import math
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from chaos.reaper import signal_group

_HERE = Path(__file__).parent


@dataclass
class Life:
    """Of one process, from its launch until it was killed or told to stop."""

    edition: int
    began_at: float
    ended_at: float = math.inf


class Member:
    """One place in the fleet. Whoever holds `lock` decides what happens to its process."""

    def __init__(self, fleet, name, arguments, greeting):
        self.name = name
        self.lock = threading.Lock()
        self.process = None
        self.edition = 0
        """Of the app, with which each of its processes starts."""
        self.awake_since = 0.0
        self._fleet, self._arguments, self._greeting = fleet, arguments, greeting
        self._lives = itertools.count(1)

    def start(self):
        fleet = self._fleet
        self.life = f"{self.name}.{next(self._lives)}"
        fleet.lives[self.life] = Life(self.edition, time.time())
        self.log = fleet.logs / f"{self.life}.log"
        environment = {**fleet.environment, "CHAOS_PROCESS": self.life, "CHAOS_RELEASE": str(fleet.release)}
        environment["CHAOS_EDITION"] = str(self.edition)
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *self._arguments],
                env=environment,
                cwd=fleet.logs,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        fleet.reaper.watch(self.name, self.process.pid)

    def has_greeted(self):
        return self._greeting in self.log.read_text()

    def revive(self):
        """Whether it is serving. A service may refuse to start during an outage, but must not end after that."""
        if self.process and self.process.poll() is not None:
            if self.has_greeted():
                self._fleet.crashes.append(f"{self.life} ended by itself with status {self.process.returncode}")
            self.kill()
        if not self.process:
            self.start()
        return self.has_greeted()

    def signal(self, number):
        signal_group(self.process.pid, number)
        if number in (signal.SIGSTOP, signal.SIGCONT):
            self.awake_since = time.time() if number == signal.SIGCONT else float("inf")

    def _end_life(self):
        life = self._fleet.lives[self.life]
        life.ended_at = min(life.ended_at, time.time())

    def kill(self):
        if self.process:
            self._end_life()
            self.signal(signal.SIGKILL)
            self.process.wait()
            self._fleet.reaper.watch(self.name, None)
            self.process = None

    def end_by(self, number, seconds):
        """Signal its first process alone, and kill what is left after `seconds`. Whether it had ended by then."""
        self._end_life()
        self.process.send_signal(number)
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline and not self._fleet.closing.wait(0.05):
            pass
        ended = self.process.returncode is not None
        self.kill()
        return ended


class Fleet(contextlib.AbstractContextManager):
    def __init__(self, settings, variables, logs, reaper):
        self.logs, self.reaper = logs, reaper
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("FANFOLD_")}
        path = os.pathsep.join([str(_HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
        self.environment = {**inherited, **settings.environment(), **variables, "PYTHONPATH": path}
        self.release = 0
        self.crashes = []
        self.lives = {}
        self.closing = threading.Event()
        self.orchestrators = [Member(self, f"orchestrator-{n}", ["chaos.orchestrator"], "is running") for n in (1, 2)]
        self.workers = [Member(self, f"worker-{n}", ["fanfold", "worker", "chaos.app"], " serves ") for n in (1, 2, 3)]
        self.members = [*self.orchestrators, *self.workers]
        self._keeper = threading.Thread(target=self._keep_alive, daemon=True)
        self._keeper.start()

    def _keep_alive(self):
        while not self.closing.wait(0.3):
            for member in self.members:
                if member.lock.acquire(blocking=False):
                    member.revive()
                    member.lock.release()

    def is_serving(self):
        return all(member.process and member.has_greeted() for member in self.members)

    def __exit__(self, *_):
        self.closing.set()
        self._keeper.join()
        for member in self.members:
            member.kill()
