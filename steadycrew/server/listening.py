"""Running the app on uvicorn, beside whatever else the process does."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI

from steadycrew.core.errors import UsageError
from steadycrew.core.links import public_url

# On stopping, requests get this long to finish. Event streams don't, and resume on another server.
_GRACE_SECONDS = 2.0


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process has its own handlers, which stop its worker too."""
        yield


def bind(host: str, port: int) -> socket.socket:
    try:
        family, *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(
            f"Can't listen on {host}:{port}: {cause}. Choose another --host or --port."
        ) from None
    # Its connections inherit this. Without it, each response would wait 40 ms between its head and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.asynccontextmanager
async def listening(app: FastAPI, listener: socket.socket) -> AsyncIterator[None]:
    # Its access log would hold the token of a sign-in link.
    config = uvicorn.Config(
        app, log_config=None, access_log=False, server_header=False, ws="none", lifespan="off"
    )
    config.root_path = urlsplit(public_url() or "").path
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        while not server.started:
            if (await asyncio.wait([serving], timeout=0.01))[0]:
                serving.result()
        yield
    finally:
        server.should_exit = True
        await asyncio.wait([serving], timeout=_GRACE_SECONDS)
        # A stream that is cut off tells its reader that there was more to come. One that is closed doesn't.
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([serving], timeout=_GRACE_SECONDS)
        for task in (serving, *server.server_state.tasks):
            task.cancel()
