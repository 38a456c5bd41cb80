"""A provider on loopback with OpenAI's and Anthropic's batch endpoints. The SDKs' own types check what it says.

It misbehaves in the ways that the users of those endpoints report, and keeps a count of all that it is given.
"""

import collections
import contextlib
import email.parser
import email.policy
import itertools
import json
import random
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from anthropic.types.messages import MessageBatch, MessageBatchIndividualResponse
from openai.types import Batch, FileObject

INPUT_TOKENS, OUTPUT_TOKENS = 10, 5
DROP = "drop"
"""As a fault: do what is asked, and then close the connection without a reply."""
CUT = "cut"
"""As a fault: close the connection half way through the reply."""
_ANTHROPIC_ERRORS = {400: "invalid_request_error", 429: "rate_limit_error", 500: "api_error", 529: "overloaded_error"}
_CHECKED_LINES = 20


def prompt_of(body):
    return str(body["messages"][-1]["content"] if "messages" in body else body["input"])


@dataclass
class Job:
    id: str
    protocol: str
    key: str
    requests: list
    """Each is a custom id and a body."""
    fields: dict
    created_at: float = field(default_factory=time.time)
    state: str = "running"
    errors: list = field(default_factory=list)
    results: list = field(default_factory=list)
    """Each is a custom id, a status or None, and a body."""

    @property
    def prompts(self):
        return [prompt_of(body) for _, body in self.requests]


class BatchServer(contextlib.AbstractContextManager):
    """A batch ends `seconds` after it was made. With None it runs until `finish` or a cancel."""

    def __init__(self, seconds=0):
        self.seconds = seconds
        self.answer = lambda prompt: f"re: {prompt}"
        """Gives a text, or the status of an error."""
        self.tamper = lambda lines: lines
        """Changes the lines of a file of results, each time that it is read."""
        self.defects = lambda job: []
        """Why OpenAI's validation fails a batch."""
        self.faults = collections.defaultdict(collections.deque)
        """By operation: what to do to its next requests. Each is a status, `DROP`, `CUT` or a function to call."""
        self.most_enqueued = None
        self.is_valid_key = lambda key: True
        self.account_of = lambda key: key
        self.jobs, self.files, self.direct, self.targets = [], {}, [], []
        self.billed = collections.Counter()
        """By prompt: how often a batch has answered it."""
        self._numbers, self._lock = itertools.count(1), threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.provider, self._server.request_queue_size = self, 1024
        self._server.handle_error = lambda *_: None
        self._server.server_bind()
        self._server.server_activate()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def sizes(self):
        return [len(job.requests) for job in self.jobs]

    @property
    def submitted(self):
        """By prompt: how many batches have been given it."""
        return collections.Counter(prompt for job in self.jobs if job.state != "failed" for prompt in job.prompts)

    def add_stranger(self, protocol, key, size):
        """A batch that another program has made with the same account."""
        requests = [(f"theirs-{number}", {"model": "m", "input": "theirs"}) for number in range(size)]
        fields = {"input_file_id": "theirs", "endpoint": "/v1/responses", "completion_window": "24h"}
        self.jobs.append(Job(f"batch_{next(self._numbers)}", protocol, key, requests, fields))

    def finish(self, job, state="completed", answered=None):
        """Only the first `answered` requests have run. The results are out of order."""
        with self._lock:
            if job.state != "running":
                return
            for place, (custom_id, body) in enumerate(job.requests):
                ran = answered is None or place < answered
                job.results.append((custom_id, *(self._run(job.protocol, body, True) if ran else (None, None))))
                self.billed[prompt_of(body)] += job.results[-1][1] == 200
            random.Random(1).shuffle(job.results)
            job.state = state

    def _run(self, protocol, body, in_batch):
        text = self.answer(prompt_of(body))
        if isinstance(text, int):
            error = {"type": _ANTHROPIC_ERRORS[text], "message": f"It went wrong with {text}."}
            return text, {"type": "error", "error": error, "request_id": None}
        if protocol == "anthropic":
            tier = "batch" if in_batch else "standard"
            usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "service_tier": tier}
            message = {"id": "m", "type": "message", "role": "assistant", "model": body["model"], "usage": usage}
            return 200, message | {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}
        usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS, "total_tokens": 15}
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        answer = {"id": "c", "object": "chat.completion", "created": 1, "model": body["model"], "choices": [choice]}
        return 200, answer | {"usage": usage, "service_tier": "default"}

    def route(self, method, path):
        """The name of the operation, its protocol, and the id in its path."""
        parts = path.strip("/").split("/")
        protocol = "anthropic" if "messages" in parts else "openai"
        kind = next((name for name in ("files", "batches") if name in parts), None)
        if kind is None:
            return "ask", protocol, None
        identity, *rest = parts[parts.index(kind) + 1 :] or [None]
        operation = {
            ("files", "POST", False): "upload", ("files", "DELETE", True): "delete", ("files", "GET", True): "results",
            ("batches", "POST", False): "create", ("batches", "GET", False): "list",
            ("batches", "POST", True): "cancel", ("batches", "GET", True): "results" if rest else "get",
        }[kind, method, bool(identity)]  # fmt: skip
        return operation, protocol, identity

    def serve(self, operation, protocol, identity, key, query, content_type, data):
        with self._lock:
            for job in self.jobs:
                if self.seconds is not None and time.time() >= job.created_at + self.seconds:
                    self.finish(job)
            account = self.account_of(key)
            own = [job for job in self.jobs if (job.protocol, job.key) == (protocol, account)]
            job = next((job for job in own if identity in (job.id, f"{job.id}-out", f"{job.id}-err")), None)
            match operation:
                case "ask":
                    self.direct.append(prompt_of(body := json.loads(data)))
                    return self._run(protocol, body, False)
                case "upload":
                    return 200, self._upload(content_type, data)
                case "delete":
                    del self.files[identity]
                    return 200, {"id": identity, "object": "file", "deleted": True}
                case "create":
                    return self._create(protocol, account, json.loads(data))
                case "list":
                    ids, after = [job.id for job in own[::-1]], query.get("after") or query.get("after_id")
                    rest = own[::-1][ids.index(after) + 1 if after else 0 :]
                    return 200, {"data": [_view(job) for job in rest[:2]], "has_more": len(rest) > 2}
            if job is None:
                return 404, {"error": {"type": "not_found_error", "message": "No such batch."}}
            if operation == "cancel":
                self.finish(job, "cancelled", answered=len(job.requests) // 2)
            if operation == "results":
                lines = self.tamper(_lines(job, identity.endswith("-err")))
                return 200, "".join(f"{json.dumps(line, ensure_ascii=False)}\n" for line in lines).encode()
            return 200, _view(job)

    def _upload(self, content_type, data):
        form = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(
            f"content-type: {content_type}\r\n\r\n".encode() + data
        )
        parts = {each.get_param("name", header="content-disposition"): each for each in form.iter_parts()}
        name, identity = parts["file"].get_filename(), f"file-{next(self._numbers)}"
        assert (parts["purpose"].get_payload(), name.endswith(".jsonl")) == ("batch", True)
        self.files[identity] = content = parts["file"].get_payload(decode=True)
        fields = {"object": "file", "purpose": "batch", "status": "processed", "created_at": int(time.time())}
        return FileObject.model_validate({"id": identity, "bytes": len(content), "filename": name, **fields}).to_dict()

    def _create(self, protocol, account, fields):
        if protocol == "anthropic":
            requests = [(each["custom_id"], each["params"]) for each in fields.pop("requests")]
        else:
            lines = list(map(json.loads, self.files[fields["input_file_id"]].splitlines()))
            assert {(line["method"], line["url"]) for line in lines} == {("POST", fields["endpoint"])}
            assert len({line["body"]["model"] for line in lines}) == 1
            requests = [(line["custom_id"], line["body"]) for line in lines]
        assert len(dict(requests)) == len(requests) <= (100_000 if protocol == "anthropic" else 50_000)
        assert all(len(name) <= 64 and name.replace("-", "").isalnum() for name, _ in requests)
        job = Job(f"batch_{next(self._numbers)}", protocol, account, requests, fields)
        enqueued = sum(len(each.requests) for each in [*self.jobs, job] if each.state == "running")
        if self.most_enqueued is not None and enqueued > self.most_enqueued:
            if protocol == "anthropic":
                message = "This would exceed the limit on batch requests in the processing queue."
                return 429, {"type": "error", "error": {"type": "rate_limit_error", "message": message}}
            job.errors = [{"code": "token_limit_exceeded", "message": "Enqueued token limit reached.", "line": None}]
        if protocol == "openai" and (errors := job.errors or self.defects(job)):
            job.state, job.errors = "failed", errors
        self.jobs.append(job)
        return 200, _view(job, is_new=True)


def _view(job, is_new=False):
    counts = collections.Counter(status if status in (200, None) else "error" for _, status, _ in job.results)
    if job.protocol == "anthropic":
        created = datetime.fromtimestamp(job.created_at, UTC)
        tallies = {"processing": len(job.requests) - len(job.results), "succeeded": counts[200]}
        tallies |= {"errored": counts["error"], "expired": 0, "canceled": 0}
        tallies["expired" if job.state == "expired" else "canceled"] = counts[None]
        fields = {"id": job.id, "type": "message_batch", "created_at": created, "expires_at": created}
        fields |= {"processing_status": "in_progress" if job.state == "running" else "ended", "request_counts": tallies}
        return MessageBatch.model_validate(fields).to_dict(mode="json")
    status = "validating" if is_new else "in_progress" if job.state == "running" else job.state
    failed = counts["error"] + counts[None]
    fields = {"id": job.id, "object": "batch", "created_at": int(job.created_at), "status": status, **job.fields}
    fields |= {"output_file_id": f"{job.id}-out" if counts[200] else None}
    fields |= {"error_file_id": f"{job.id}-err" if failed else None}
    fields |= {"errors": {"object": "list", "data": job.errors} if status == "failed" else None}
    fields |= {"request_counts": {"total": len(job.requests), "completed": counts[200], "failed": failed}}
    return Batch.model_validate(fields).to_dict()


def _lines(job, of_errors):
    lines = []
    for custom_id, status, body in job.results:
        if job.protocol == "anthropic":
            result = {"type": "expired" if job.state == "expired" else "canceled"}
            if status:
                result = {"type": "succeeded", "message": body} if status == 200 else {"type": "errored", "error": body}
            lines.append({"custom_id": custom_id, "result": result})
            if len(lines) <= _CHECKED_LINES:
                MessageBatchIndividualResponse.model_validate(lines[-1])
        elif of_errors == (status != 200):
            response = status and {"status_code": status, "request_id": "r", "body": body}
            error = None if status else {"code": f"batch_{job.state}", "message": "This request was not executed."}
            lines.append({"id": "batch_req", "custom_id": custom_id, "response": response, "error": error})
    return lines


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        provider, url, length = self.server.provider, urlsplit(self.path), int(self.headers.get("content-length", 0))
        if len(data := self.rfile.read(length)) < length:
            raise ConnectionError
        headers = self.headers
        key = headers.get("x-api-key") or headers.get("api-key") or headers.get("authorization", "").rpartition(" ")[2]
        operation, protocol, identity = provider.route(self.command, url.path)
        provider.targets.append(self.path)
        fault = provider.faults[operation].popleft() if provider.faults[operation] else None
        if isinstance(fault, int) or not provider.is_valid_key(key):
            status, body = fault or 401, {"error": {"message": f"Not now, {key}."}}
        else:
            query = dict(parse_qsl(url.query))
            status, body = provider.serve(operation, protocol, identity, key, query, headers.get("content-type"), data)
        fault = fault() if callable(fault) else fault
        if fault != DROP:
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", len(body))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault == CUT else body)
        self.close_connection = fault in (DROP, CUT)

    do_POST = do_DELETE = do_GET
