"""An event loop for the experiment's own servers, and relays on it whose connections can be cut."""

import asyncio
import contextlib
import threading

import uvloop

from fanfold.local.system import LOOPBACK, free_port


class Network(contextlib.AbstractContextManager):
    def __init__(self):
        self.loop = uvloop.new_event_loop()
        self._servers = []
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def listen(self, protocol):
        """Returns the address."""
        port = free_port()
        self._servers.append(self.run(self.loop.create_server(protocol, LOOPBACK, port, backlog=1024)))
        return f"{LOOPBACK}:{port}"

    def __exit__(self, *_):
        for server in self._servers:
            self.loop.call_soon_threadsafe(server.close)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()


class _End(asyncio.Protocol):
    """One end of a relayed connection. What it receives, the other end sends."""

    def __init__(self, other=None):
        self.other = other
        self.transport = None
        self.muted = False

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if not self.muted and not self.other.transport.is_closing():
            self.other.transport.write(data)

    def connection_lost(self, _error):
        if self.other:
            self.other.transport.close()


class _ClientEnd(_End):
    def __init__(self, relay):
        super().__init__()
        self._relay = relay
        self._early = []

    def connection_made(self, transport):
        self.transport = transport
        self._joining = asyncio.ensure_future(self._join())

    async def _join(self):
        loop = asyncio.get_running_loop()
        try:
            _, self.other = await loop.create_connection(lambda: _End(self), LOOPBACK, self._relay.port())
        except OSError:
            self.transport.abort()
            return
        self.data_received(b"".join(self._early))
        if self.transport.is_closing():
            self.other.transport.close()
        else:
            self._relay.clients[self] = None

    def data_received(self, data):
        if self.other:
            super().data_received(data)
        else:
            self._early.append(data)

    def connection_lost(self, error):
        self._relay.clients.pop(self, None)
        super().connection_lost(error)


class Relay:
    """Stands between a server and all its clients."""

    def __init__(self, network, port):
        self.port = port
        self.clients = {}
        self._network = network
        self.address = network.listen(lambda: _ClientEnd(self))

    def cut(self, random):
        """Reset some connections. First their answers are dropped, so that requests take effect unbeknown."""

        async def cut():
            share, deaf_seconds = random.uniform(0.3, 1), random.uniform(0, 0.6)
            victims = [client for client in self.clients if random.random() < share]
            for client in victims:
                client.other.muted = True
            await asyncio.sleep(deaf_seconds)
            for client in victims:
                client.transport.abort()

        self._network.run(cut())
