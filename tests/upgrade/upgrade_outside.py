"""The world outside an upgrade test's app: a model provider, and whatever its effects change. It logs all it sees."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Entry(NamedTuple):
    kind: str
    """`answer` for a paid model call, `effect`, `repeat` for a known idempotency key, or `gate` for a handler."""
    run: str
    what: str
    key: str | None = None
    note: str | None = None


class Outside(ThreadingHTTPServer):
    """Model calls reach it as their HTTP proxy, so their URL, which is part of the cache's key, holds no port."""

    request_queue_size = 256

    def __init__(self, log=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.log = [Entry(*entry) for entry in log]
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def environment(self):
        return {"UPGRADE_OUTSIDE": f"127.0.0.1:{self.server_port}"}

    def count(self, kind, run, what):
        return sum(entry[:3] == (kind, run, what) for entry in self.log)

    def handle_entry(self, entry):
        """Returns a status and a text. An answer says how often its prompt has been paid for, if more than once."""
        with self._lock:
            if entry.key and any(known.key == entry.key for known in self.log):
                entry = entry._replace(kind="repeat")
            self.log.append(entry)
            times = self.count(*entry[:3])
        if entry.kind == "answer":
            return 200, entry.what.upper() + (f" #{times}" if times > 1 else "")
        return 200, f"<{entry.what}>"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/":
            return self._reply(*self.server.handle_entry(Entry(**request)), "text/plain")
        status, text = self.server.handle_entry(Entry("answer", request["user"], request["messages"][0]["content"]))
        if status != 200:
            return self._reply(status, json.dumps({"error": {"message": text}}))
        common = {"id": "answer", "created": 0, "model": request["model"]}
        usage = {"prompt_tokens": 12, "completion_tokens": 8, "total_tokens": 20}
        if not request.get("stream"):
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            return self._reply(200, json.dumps(common | {"choices": [choice], "usage": usage}))
        chunks = [
            {"choices": [{"index": 0, "delta": {"content": text[:3]}}]},
            {"choices": [{"index": 0, "delta": {"content": text[3:]}, "finish_reason": "stop"}]},
            {"choices": [], "usage": usage},
        ]
        events = [*(json.dumps(common | chunk) for chunk in chunks), "[DONE]"]
        return self._reply(200, "".join(f"data: {event}\n\n" for event in events), "text/event-stream")

    def _reply(self, status, text, content_type="application/json"):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
