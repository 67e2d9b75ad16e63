"""A TCP proxy on loopback, to put between a client and a server and break the network between them."""

import asyncio

HOST = "127.0.0.1"


class Proxy:
    """Passes connections to its own `port` on to `server_port`. Use it with `async with`.

    It runs on the event loop that entered it, so that loop must not be blocked. `on_data` is shown what
    either side sends, before it is passed on.
    """

    def __init__(self, server_port, on_data=lambda data: None):
        self.server_port = server_port
        self.on_data = on_data
        self.state = "whole"
        self.links = set()

    async def __aenter__(self):
        self._listener = await asyncio.get_running_loop().create_server(lambda: _Link(self).client, HOST, 0)
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.cut()

    def cut(self):
        """Drop every connection, and hang up on new ones at once. Both sides get an error."""
        self.state = "cut"
        for link in list(self.links):
            link.drop()

    def black_hole(self):
        """Accept connections, but hold back all that either side sends. Neither gets an error."""
        self.state = "holding"

    def heal(self):
        """Work again. What was held back is delivered now, even if its sender has hung up since."""
        self.state = "whole"
        for link in list(self.links):
            link.deliver()


class _Link:
    """A client's connection to the proxy, and the proxy's connection to the server on its behalf."""

    def __init__(self, proxy):
        self.client, self.server = _End(self), _End(self)
        self.on_data = proxy.on_data
        self._proxy = proxy
        self._connecting = None
        self._dropped = False

    def connected(self):
        if self._dropped or self._proxy.state == "cut":
            self.drop()
        else:
            self._proxy.links.add(self)
            self.deliver()

    def deliver(self):
        if self._dropped or self._proxy.state != "whole":
            return
        if self._connecting is None:
            self._connecting = asyncio.create_task(self._connect())
        if self.server.transport:
            self.client.pass_on(self.server)
            self.server.pass_on(self.client)
        if self.client.hung_up and self.server.hung_up:
            self._proxy.links.discard(self)

    def drop(self):
        self._dropped = True
        self._proxy.links.discard(self)
        for end in (self.client, self.server):
            if end.transport and not end.hung_up:
                end.transport.abort()

    async def _connect(self):
        loop = asyncio.get_running_loop()
        try:
            await loop.create_connection(lambda: self.server, HOST, self._proxy.server_port)
        except OSError:
            self.drop()


class _End(asyncio.Protocol):
    """One side of a link. A protocol, unlike a stream, passes bytes on without waking a task."""

    def __init__(self, link):
        self.transport = None
        self.held = []
        self.hung_up = False
        self._link = link

    def connection_made(self, transport):
        self.transport = transport
        self._link.connected()

    def data_received(self, data):
        self._link.on_data(data)
        self.held.append(data)
        self._link.deliver()

    def connection_lost(self, _):
        self.hung_up = True
        self._link.deliver()

    def pass_on(self, other):
        if self.held and not other.transport.is_closing():
            other.transport.write(b"".join(self.held))
        self.held.clear()
        if self.hung_up:
            other.transport.close()
