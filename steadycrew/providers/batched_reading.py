"""Reading a stream in OpenAI's chat format a batch at a time.

Waking up for a token, making objects of it and passing it on cost far more than reading its bytes. So while
a reply is in the middle of a text, its socket is left alone for a moment, and what has gathered there goes on
as one event.
"""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import AsyncIterator

import httpx2

from steadycrew import compat
from steadycrew.providers.openai_deltas import DeltaJoiner

# The seconds that there may be between two batches.
_INTERVALS = (0.05, 0.1, 0.2, 0.4, 0.8)
_USUAL_INTERVAL = 0.2
# The reply may end during a pause. So a pause is usually at most this share of the time since its first text.
_SHARE_OF_AGE = 0.25
# A worker that wakes late is busy, and pauses for longer by this many times its lateness. So its batches grow
# before it lags so much that it takes no more steps.
_BACKING_OFF = 25
# A timer may fire a little early. The beat that it was set for must not then be taken for the next one.
_SHORTEST_PAUSE_SECONDS = 0.005
# A group of streams keeps the same beat, so that one wake-up serves them all. Each group's beat is a little
# after the last one's, since all of a worker's streams together would hold up its other work.
_GROUP_SIZE = 8
_SECONDS_BETWEEN_GROUPS = 0.025
_stream_numbers = itertools.count()


async def read_in_batches(response: httpx2.Response) -> None:
    """An event hook for a client of HTTP/1.1. It leaves every other kind of response as it is."""
    read_timeout = response.request.extensions.get("timeout", {}).get("read") or math.inf
    if (
        response.url.path.endswith("/chat/completions")
        and response.headers.get("content-type", "").startswith("text/event-stream")
        and "content-encoding" not in response.headers
        and read_timeout > 2 * max(_INTERVALS)  # A pause counts as silence.
        and isinstance(response.stream, httpx2.AsyncByteStream)
        and (transport := compat.transport_under(response.extensions.get("network_stream")))
    ):
        response.stream = _BatchedStream(response.stream, transport)


def batch_interval(age: float, lateness: float) -> float | None:
    """`age` is the time since the reply's first text, and `lateness` is how far the last pause ran over."""
    longest = min(age, min(_USUAL_INTERVAL, _SHARE_OF_AGE * age) + _BACKING_OFF * lateness)
    return max((one for one in _INTERVALS if one <= longest), default=None)


class _BatchedStream(httpx2.AsyncByteStream):
    """A task reads the source, a token at a time. When it has to wait for the socket, a batch is complete."""

    def __init__(self, source: httpx2.AsyncByteStream, transport: asyncio.ReadTransport) -> None:
        self._source = source
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._joiner = DeltaJoiner()
        self._gathered: list[bytes] = []
        self._has_news = asyncio.Event()
        self._reading: asyncio.Task[None] | None = None
        self._resuming: asyncio.TimerHandle | None = None
        self._first_text_at: float | None = None
        self._lateness = 0.0
        self._beat = next(_stream_numbers) // _GROUP_SIZE * _SECONDS_BETWEEN_GROUPS

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._reading is None:  # The SDK iterates a second time, for what follows the last event.
            self._reading = asyncio.create_task(self._read())
        while self._gathered or not self._reading.done():
            await self._has_news.wait()
            self._has_news.clear()
            batch = self._joiner.join(b"".join(self._gathered))
            self._gathered.clear()
            if self._joiner.is_in_text and not self._reading.done():
                self._pause()
            yield batch
        self._reading.result()

    async def _read(self) -> None:
        try:
            async for data in self._source:
                self._gathered.append(data)
                self._has_news.set()
        finally:
            self._has_news.set()

    def _pause(self) -> None:
        now = self._loop.time()
        self._first_text_at = self._first_text_at or now
        if not self._resuming and (interval := batch_interval(now - self._first_text_at, self._lateness)):
            earliest = now + _SHORTEST_PAUSE_SECONDS
            until = earliest + (self._beat - earliest) % interval
            self._resuming = self._loop.call_at(until, self._resume, until)
        # Even if it was paused before: a token that slipped in just then has had the task read on.
        if self._resuming:
            self._transport.pause_reading()

    def _resume(self, due: float) -> None:
        self._resuming, self._lateness = None, max(0.0, self._loop.time() - due)
        self._transport.resume_reading()

    async def aclose(self) -> None:
        if self._resuming:
            self._resuming.cancel()
        try:
            if self._reading:
                self._reading.cancel()
                await asyncio.gather(self._reading, return_exceptions=True)
        finally:
            await self._source.aclose()
