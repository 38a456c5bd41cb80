"""Keeps the libraries under test from talking to anything but the mocks."""

import contextlib
import sys

import pytest
from model_server import ModelServer, Reply

SWITCHES = {
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads a .env file
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "DO_NOT_TRACK": "1",
}
LOOPBACK = ("127.0.0.1", "localhost", "::1", None)


@contextlib.contextmanager
def offline():
    """Gives the list of hosts that anything has tried to reach. Import the libraries only in here.

    Python's sockets refuse them. Code with sockets of its own meets a proxy that leads nowhere.
    """
    attempts, is_on = [], True

    def refuse(event, arguments):
        if event in ("socket.getaddrinfo", "socket.gethostbyname"):
            host = arguments[0]
        elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        else:
            return
        if is_on and (host.decode() if isinstance(host, bytes) else host) not in LOOPBACK:
            attempts.append(host)
            raise PermissionError(f"The tests may not reach {host}.")

    def dead_end(request):
        attempts.append(request.target)
        return Reply(status=403)

    with ModelServer(dead_end) as proxy, pytest.MonkeyPatch.context() as patch:
        proxies = {f"{scheme}_proxy": proxy.url for scheme in ("http", "https", "all")} | {"no_proxy": "127.0.0.1"}
        for name, value in (SWITCHES | proxies | {name.upper(): url for name, url in proxies.items()}).items():
            patch.setenv(name, value)
        sys.addaudithook(refuse)
        try:
            yield attempts
        finally:
            is_on = False
