"""Serves the console from a thread."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from fanfold.client.backend import OwnCode
from fanfold.client.clients import Client
from fanfold.console.app import build_app
from fanfold.http_api.access import Access
from fanfold_foundation.settings import Settings
from fanfold_schemas.errors import FanfoldError

_PATIENCE_SECONDS = 20


@contextmanager
def serving(settings: Settings, access: Access, host: str, port: int, own_code: OwnCode | None = None) -> Iterator[str]:
    """Gives the console's URL. Port 0 is any free one."""
    is_six = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_six else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise FanfoldError(f"Cannot listen on {host}, port {port}: {error}. Choose another host or port.") from None
    with listener, Client(settings, patience=_PATIENCE_SECONDS) as client:
        client.backend.own_code = own_code or OwnCode()
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.backend.database  # noqa: B018 (a wrong URL or an unmigrated namespace stops it here)
        config = uvicorn.Config(
            build_app(client, access),
            log_config=None,
            log_level="warning",
            access_log=False,  # a URL can hold a signal token
            server_header=False,
            proxy_headers=not access.is_open,  # or a header could name another user's connection
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=3,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[listener.dup()]], name="fanfold console", daemon=True)
        thread.start()
        try:
            yield f"http://{f'[{host}]' if is_six else host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
