"""One task that reads for all who follow a stream, in one pipeline at a time.

A blocking XREAD can't do this, since in a cluster it may name only the keys of one hash slot. So a stream is
read without blocking, when a notice says that it has grown. It is also polled, because a notice can be lost,
a host can refuse Pub/Sub, and workers of earlier releases send none.

Entries are fetched only for a reader that is waiting for them. One that is slow, or was abandoned, holds at
most one page, and the rest stays in Redis.
"""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from redis.asyncio import Redis

from steadycrew.core.errors import UsageError
from steadycrew.store.streams.notices import Notices

Entries = list[tuple[str, dict[str, str]]]
# Sends commands in a pipeline, for as long as an outage lasts. A command that fails gives its exception.
Pipeline = Callable[[Sequence[Sequence[Any]]], Awaitable[list[Any]]]

PAGE = 200
_READERS_PER_PIPELINE = 50
_TICK_SECONDS = 0.05
# A stream is polled after a tenth of the time for which it has been quiet, within these bounds.
_SHORTEST_POLL_SECONDS = 0.04
_LONGEST_POLL_SECONDS = 1.0
# The next two bound the load, however many readers there are: 400 polls and 10 timeouts a second.
_POLLS_PER_TICK = 20
_SECONDS_BETWEEN_TIMEOUTS = 0.1


def page_after(stream: str, position: str) -> tuple[str | int, ...]:
    """The command that reads a page of the entries after the id `position`."""
    return ("XRANGE", stream, f"({position}", "+", "COUNT", PAGE)


@dataclass(eq=False)
class Cursor:
    """A reader's place in a stream."""

    stream: str
    position: str
    # When the reader joined, or last got entries.
    active_at: float
    fetched_at: float = 0.0
    # Whether there is a reason to expect entries after `position`.
    is_behind: bool = True

    def poll_urgency(self, now: float) -> float:
        """The time since the last fetch, in poll intervals. A poll is due from 1."""
        interval = min(max((now - self.active_at) / 10, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)
        return (now - self.fetched_at) / interval


@dataclass(frozen=True)
class _Wait:
    answer: asyncio.Future[Entries]
    # None if the reader wants only what is there now.
    deadline: float | None


class StreamReaders:
    def __init__(self, pipeline: Pipeline, subscriber: Redis) -> None:
        self._pipeline = pipeline
        self._notices = Notices(subscriber, self._on_notice)
        self._cursors: dict[str, set[Cursor]] = {}
        self._waits: dict[Cursor, _Wait] = {}
        # The waiting readers to fetch for, in the order in which they became due.
        self._due: dict[Cursor, None] = {}
        self._has_work = asyncio.Event()
        self._next_timeout_at = 0.0
        self._task: asyncio.Task[None] | None = None
        self._is_closed = False

    @contextlib.contextmanager
    def follow(self, stream: str, after: str) -> Iterator[Cursor]:
        """A cursor to pass to `read`, which starts after the entry with the id `after`."""
        self._check_open()
        cursor = Cursor(stream, after, active_at=time.monotonic())
        if stream not in self._cursors:
            self._notices.watch(stream)
        self._cursors.setdefault(stream, set()).add(cursor)
        try:
            yield cursor
        finally:
            self._cursors[stream].remove(cursor)
            if not self._cursors[stream]:
                del self._cursors[stream]
                self._notices.forget(stream)
            self._has_work.set()

    async def read(self, cursor: Cursor, seconds: float) -> Entries:
        """The next entries, or none after at least `seconds`. With 0, this only looks at what is there.

        Readers time out one by one, at a limited rate, and not at all during an outage. So a reader can
        afford a costly check after each timeout, even if there are thousands like it.
        """
        self._check_open()
        answer: asyncio.Future[Entries] = asyncio.get_running_loop().create_future()
        self._waits[cursor] = _Wait(answer, time.monotonic() + seconds if seconds else None)
        if cursor.is_behind or not seconds:
            self._make_due(cursor)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._serve(), context=Context())
        try:
            entries = await answer
        finally:
            del self._waits[cursor]
            self._due.pop(cursor, None)
        if entries:
            cursor.position, cursor.active_at = entries[-1][0], time.monotonic()
            cursor.is_behind |= len(entries) == PAGE
        return entries

    async def close(self) -> None:
        self._is_closed = True
        for wait in self._waits.values():
            if not wait.answer.done():
                wait.answer.set_exception(_closed())
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self._notices.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise _closed()

    def _on_notice(self, stream: str) -> None:
        for cursor in self._cursors.get(stream, ()):
            cursor.is_behind = True
            if cursor in self._waits:
                self._make_due(cursor)

    def _make_due(self, cursor: Cursor) -> None:
        self._due[cursor] = None
        self._has_work.set()

    async def _serve(self) -> None:
        next_tick_at = 0.0
        while self._cursors:
            self._has_work.clear()
            if (now := time.monotonic()) >= next_tick_at:
                next_tick_at = now + _TICK_SECONDS
                self._time_one_out(now)
                self._make_polls_due(now)
            if self._due:
                await self._fetch()
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(next_tick_at - now):
                    await self._has_work.wait()

    def _time_one_out(self, now: float) -> None:
        if now < self._next_timeout_at:
            return
        overdue = [
            wait
            for wait in self._waits.values()
            if wait.deadline is not None and wait.deadline <= now and not wait.answer.done()
        ]
        if overdue:
            min(overdue, key=lambda wait: wait.deadline or 0).answer.set_result([])
            self._next_timeout_at = now + _SECONDS_BETWEEN_TIMEOUTS

    def _make_polls_due(self, now: float) -> None:
        """When more polls are due than a tick allows, all streams' intervals grow by the same factor."""
        for cursor in heapq.nlargest(_POLLS_PER_TICK, self._waits, key=lambda each: each.poll_urgency(now)):
            if cursor.poll_urgency(now) >= 1:
                self._due[cursor] = None

    async def _fetch(self) -> None:
        # Readers at the same place in a stream share one command.
        places: dict[tuple[str, str], list[_Wait]] = {}
        for cursor in list(itertools.islice(self._due, _READERS_PER_PIPELINE)):
            del self._due[cursor]
            if not (wait := self._waits[cursor]).answer.done():
                # This comes before the fetch, so that a notice that arrives during it leads to another.
                cursor.is_behind, cursor.fetched_at = False, time.monotonic()
                places.setdefault((cursor.stream, cursor.position), []).append(wait)
        try:
            pages = await self._pipeline([page_after(*place) for place in places])
        except Exception as error:
            pages = [error] * len(places)
        for waits, page in zip(places.values(), pages, strict=True):
            for wait in waits:
                if wait.answer.done():
                    continue
                if isinstance(page, Exception):
                    wait.answer.set_exception(page)
                elif page or wait.deadline is None:
                    wait.answer.set_result(page)


def _closed() -> UsageError:
    return UsageError("The client was closed, so it can't follow events. Keep it open until they are read.")
