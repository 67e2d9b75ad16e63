"""Server-sent events, for routes that decide only after some work whether they answer with a stream."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from fastapi.sse import KEEPALIVE_COMMENT, EventSourceResponse, format_sse_event

_PING_SECONDS = 15.0


def event_stream(data: AsyncGenerator[str | None]) -> EventSourceResponse:
    """Each text is one event. Yield None during a silence, which a proxy would otherwise take for an end."""

    async def encoded() -> AsyncIterator[bytes]:
        sent_at = time.monotonic()
        async with aclosing(data):
            async for one in data:
                if one is not None or time.monotonic() - sent_at > _PING_SECONDS:
                    sent_at = time.monotonic()
                    yield KEEPALIVE_COMMENT if one is None else format_sse_event(data_str=one)

    return EventSourceResponse(encoded(), headers={"X-Accel-Buffering": "no"})
