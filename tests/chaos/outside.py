"""The world outside Fanfold: it receives effects, answers model calls, and remembers all that it was sent."""

import asyncio
import json
import random
import time
from collections import Counter, defaultdict
from typing import NamedTuple

from model_server import Reply


class Call(NamedTuple):
    at: float
    idempotency_key: str | None
    body: object


class Begin(NamedTuple):
    at: float
    step_id: str
    process: str


class Outside:
    def __init__(self, network, seed):
        self.calls = defaultdict(list)
        """By effect and subject."""
        self.begins = []
        self.under_way = set()
        """Runs whose fan-outs have begun."""
        self.answers = defaultdict(list)
        """The model's, by prompt."""
        self.paid_in_replay = []
        self.present = Counter()
        """Handlers that wait in each room."""
        self.doors_open = False
        self._latest = Counter()
        self._random = random.Random(seed)
        self._loop = network.loop
        self.address = network.listen(lambda: _Line(self))

    def model(self, request):
        if request.headers["x-replay"] == "True":
            self.paid_in_replay.append(request.prompt)
        if self._random.random() < 0.03:
            return Reply(status=self._random.choice([429, 500]), headers={"retry-after-ms": 100})
        self.answers[request.prompt].append(text := f"answer {request.number}")
        return Reply(text, seconds=self._random.uniform(0, 0.3))

    def on_begin(self, _line, run_id, step_id, process):
        self.under_way.add(run_id)
        self.begins.append(Begin(time.time(), step_id, process))
        item, _, attempt = step_id.rpartition(".")
        self._latest[item] = max(self._latest[item], int(attempt))

    def on_overtaken(self, line, step_id):
        item, _, attempt = step_id.rpartition(".")
        line.answer(self._latest[item] > int(attempt))

    def on_enter(self, line, room):
        self.present[room] += 1
        line.answer(True)

    def on_may_leave(self, line):
        line.answer(self.doors_open)

    def on_effect(self, line, effect, subject, idempotency_key, body):
        luck = self._random.random() if effect in ("mail", "charge") else 1
        if luck > 0.005:
            self.calls[effect, subject].append(Call(time.time(), idempotency_key, body))
        if luck < 0.015:
            line.transport.abort()
        else:
            self._loop.call_later(self._random.uniform(0, 0.3), line.answer, receipt(effect, subject))


def receipt(effect, subject):
    return f"{effect} of {subject}"


class _Line(asyncio.Protocol):
    """Each request is a JSON array on a line: a method's name, then its arguments."""

    def __init__(self, outside):
        self._outside = outside
        self._unread = b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        *lines, self._unread = (self._unread + data).split(b"\n")
        for name, *arguments in map(json.loads, lines):
            getattr(self._outside, f"on_{name}")(self, *arguments)

    def answer(self, value):
        if not self.transport.is_closing():
            self.transport.write(json.dumps(value).encode() + b"\n")
