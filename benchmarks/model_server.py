"""A model on loopback that answers at once, with the number that its prompt starts with."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvloop

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


class _Model(asyncio.Protocol):
    def connection_made(self, transport) -> None:
        self.transport, self.unread = transport, b""

    def data_received(self, data: bytes) -> None:
        self.unread += data
        head, ended, body = self.unread.partition(b"\r\n\r\n")
        if not ended or len(body) < int(_LENGTH.search(head)[1]):
            return
        self.unread, request = b"", json.loads(body)
        message = {"role": "assistant", "content": str(int(request["messages"][0]["content"][:8]))}
        reply = {
            "id": "chatcmpl-1",
            "object": "chat.completion",
            "created": 0,
            "model": request["model"],
            "choices": [{"index": 0, "finish_reason": "stop", "message": message}],
            "usage": {"prompt_tokens": 60, "completion_tokens": 2, "total_tokens": 62},
        }
        body = json.dumps(reply).encode()
        self.transport.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
        )


@contextmanager
def model_and_effects() -> Iterator[dict[str, str]]:
    """Start the server in a process of its own. Gives the environment that the `model_effect` workload needs."""
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener, tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-P", __file__, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
                yield {"MODEL_URL": url, "EFFECTS_FILE": str(Path(folder, "effects"))}
            finally:
                process.terminate()


async def _serve(listener: socket.socket) -> None:
    await (await asyncio.get_running_loop().create_server(_Model, sock=listener, backlog=2048)).serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
