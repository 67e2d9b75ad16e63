"""Knowing whether Temporal and Redis are up, so that a request needn't wait long to be told otherwise."""

from __future__ import annotations

import asyncio
import math
import time

from steadycrew.client.client import Client
from steadycrew.server.errors import unavailable

_FRESH_SECONDS = 1.0
# During an outage, a request waits only this long for news that it is over.
_PATIENCE_SECONDS = 0.5


class Outages:
    """All requests share one probe at a time, and its answer for a second."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._health = {"temporal": True, "redis": True}
        self._known_at = -math.inf
        self._probing: asyncio.Task[None] | None = None

    async def health(self) -> dict[str, bool]:
        if time.monotonic() - self._known_at > _FRESH_SECONDS:
            if self._probing is None or self._probing.done():
                self._probing = asyncio.create_task(self._probe())
            await asyncio.wait(
                [self._probing], timeout=None if all(self._health.values()) else _PATIENCE_SECONDS
            )
        return self._health

    async def check(self) -> None:
        """Raise a 503 that names whichever is down."""
        health = await self.health()
        if down := [name for name in ("Temporal", "Redis") if not health[name.lower()]]:
            raise unavailable(*down)

    async def _probe(self) -> None:
        self._health = await self._client.health()
        self._known_at = time.monotonic()
