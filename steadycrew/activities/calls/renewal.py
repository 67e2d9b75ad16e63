"""Renewing a reservation or a permit while it is in use. If its worker dies, it then runs out by itself."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

_RENEWALS_PER_LEASE = 4


@asynccontextmanager
async def renewing(renew: Callable[[], Awaitable[object]], lease_seconds: float) -> AsyncIterator[None]:
    async def keep() -> None:
        while True:
            await asyncio.sleep(lease_seconds / _RENEWALS_PER_LEASE)
            await renew()

    keeping = asyncio.create_task(keep())
    try:
        yield
    finally:
        keeping.cancel()
        # A renewal that is still on its way would take back what the caller is about to release.
        await asyncio.wait([keeping])
