"""The outside world of the effect tests: a server on loopback that counts writes, and misbehaves when told to."""

import json
import threading
from collections import defaultdict, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Gate:
    """Holds a request, before or after its write, until it is opened."""

    def __init__(self, after_write=True):
        self.after_write = after_write
        self.reached = threading.Event()
        self.opened = threading.Event()
        self.forgotten = False

    def hold(self):
        self.reached.set()
        self.opened.wait(120)

    def wait(self):
        assert self.reached.wait(60)


class Receiver(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.gates = []
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self):
        for gate in self.gates:
            gate.forgotten = True
            gate.opened.set()
        self.calls = []
        """Every request, with its idempotency key."""
        self.writes = []
        """The requests that took effect."""
        self.answers = {}
        self.plans = defaultdict(deque)

    def plan(self, request, *turns):
        """The next times `request` comes: a status to refuse it with, "drop" to write and hang up, or a `Gate`."""
        self.plans[request].extend(turns)

    def gate(self, request, after_write=True):
        self.gates.append(gate := Gate(after_write))
        self.plan(request, gate)
        return gate

    def write(self, request, key):
        with self.lock:
            if key is None or key not in self.answers:
                self.writes.append(request)
                self.answers[key] = len(self.writes)
            return self.answers[key]

    def close(self):
        self.reset()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """The tests kill their clients."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request, key, writes = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server, body = self.server, b"0"
        with server.lock:
            turn = server.plans[request].popleft() if server.plans[request] else None
            if writes:
                server.calls.append((request, key))
        if isinstance(turn, Gate) and not turn.after_write:
            turn.hold()
            if turn.forgotten:
                return
        if writes and not isinstance(turn, int):
            body = b"%d" % server.write(request, key)
        if isinstance(turn, Gate) and turn.after_write:
            turn.hold()
        if turn != "drop":
            self.send_response(turn if isinstance(turn, int) else 200)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
