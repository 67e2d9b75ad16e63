"""A worker's health endpoint, for a container's or a load balancer's probe."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus

from steadycrew.core.errors import UsageError

_REQUEST_SECONDS = 5


def split_address(address: str) -> tuple[str, int]:
    """Parse `host:port`. A port alone means that port on loopback."""
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise UsageError(f'"{address}" is no address. Give a port, or host:port.')
    return host.strip("[]") or "127.0.0.1", int(port)


@contextlib.asynccontextmanager
async def health_endpoint(
    address: str, check: Callable[[], Awaitable[dict[str, bool]]]
) -> AsyncIterator[None]:
    """Answers `GET /healthz` with 200 if every check passes, and otherwise with 503."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
            request = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _REQUEST_SECONDS)
            method, _, rest = request.partition(b" ")
            if re.match(rb"/healthz[ ?]", rest):
                checks = await check()
                status = HTTPStatus.OK if all(checks.values()) else HTTPStatus.SERVICE_UNAVAILABLE
                body = json.dumps(checks)
            else:
                status, body = HTTPStatus.NOT_FOUND, json.dumps({"error": "Ask for /healthz."})
            lines = [
                f"HTTP/1.1 {status.value} {status.phrase}",
                "Content-Type: application/json",
                f"Content-Length: {len(body)}",
                "Connection: close",
                "",
                "" if method == b"HEAD" else body,
            ]
            writer.write("\r\n".join(lines).encode())
            await writer.drain()

    try:
        server = await asyncio.start_server(answer, *split_address(address))
    except OSError as error:
        raise UsageError(
            f"The health endpoint can't listen on {address}: {error}. Choose another port."
        ) from None
    async with server:
        yield
