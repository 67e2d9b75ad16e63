"""A connection to an MCP server that all turns share, and that is opened again if its server dies."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from steadycrew.core.tasks import BackgroundTasks

_CONNECT_SECONDS = 60
_CLOSE_SECONDS = 5
# Before each call the server is probed, by listing its tools. A dead server fails that at once. A slow one is
# only busy, so a call waits this long for the probe and then goes ahead.
_PROBE_WAIT_SECONDS = 2
# The probe itself runs on for this long, and may still find the server dead.
_PROBE_SECONDS = 60

T = TypeVar("T")


def _start_for_all_turns(tasks: BackgroundTasks, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """The task gets none of the context variables of the call that happens to start it."""
    return tasks.start(work, contextvars.Context())


class _Session:
    """One open client of the MCP library, and the number of calls that are using it."""

    def __init__(self, client: Any, tasks: BackgroundTasks) -> None:
        self._tasks = tasks
        self.client = client
        self.calls = 0
        self.failed = False
        self._listed = False
        self._probe: asyncio.Task[None] | None = None
        self._wait_until = 0.0

    async def probe(self) -> None:
        """Set `failed` if the server is found dead. Calls that come together share one probe."""
        if self._probe is None or self._probe.done():
            self._probe = _start_for_all_turns(self._tasks, self._list_tools())
            self._wait_until = time.monotonic() + _PROBE_WAIT_SECONDS
        await asyncio.wait([self._probe], timeout=max(0.0, self._wait_until - time.monotonic()))

    async def _list_tools(self) -> None:
        # The first probe fetches the whole list, since the library learns from it which arguments must be
        # sent as HTTP headers. Later probes need only its first page.
        listing = self.client.list_tools_mcp if self._listed else self.client.list_tools
        try:
            await asyncio.wait_for(listing(), _PROBE_SECONDS)
            self._listed = True
        except TimeoutError:
            pass
        except Exception:
            self.failed = True

    async def close(self) -> None:
        if self._probe:
            self._probe.cancel()
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self.client.close(), _CLOSE_SECONDS)


class McpConnection:
    """Keeps one live session with a server, and opens another when that one fails a probe.

    A failed session gets no new calls, but stays open until those in flight have ended.
    """

    def __init__(self, new_client: Callable[[], Any]) -> None:
        self._new_client = new_client
        self._current: _Session | None = None
        self._sessions: set[_Session] = set()
        self._opening: asyncio.Task[_Session] | None = None
        self._tasks = BackgroundTasks()
        self._closing = BackgroundTasks()

    @contextlib.asynccontextmanager
    async def client(self) -> AsyncIterator[Any]:
        """Lend a client for one call.

        The server is probed first. Otherwise a call to a server that died while it was idle would look as if
        it had been lost in flight, and its outcome would be unknown.
        """
        session = await self._live_session()
        while session not in self._sessions:  # It failed and was closed before this task could run again.
            session = await self._live_session()
        session.calls += 1
        try:
            yield session.client
        finally:
            session.calls -= 1
            self._close_unused()

    async def _live_session(self) -> _Session:
        if (session := self._current) and not session.failed:
            await session.probe()
        # Another call may have replaced the session meanwhile.
        if (session := self._current) and not session.failed:
            return session
        if self._opening is None or self._opening.done():
            self._opening = _start_for_all_turns(self._tasks, self._open())
        return await asyncio.shield(self._opening)

    async def _open(self) -> _Session:
        self._current = None
        if self._close_unused():
            # Let the old server process end first. It may hold a lock or a port that the new one needs.
            await self._closing.wait()
        session = _Session(self._new_client(), self._tasks)
        await asyncio.wait_for(session.client.__aenter__(), _CONNECT_SECONDS)
        try:
            await session.probe()
        finally:
            self._sessions.add(session)
            self._current = session
        return session

    def _close_unused(self) -> bool:
        """Start to close the replaced sessions that no call is using. Return whether any is closing."""
        for session in [one for one in self._sessions if one is not self._current and not one.calls]:
            self._start_closing(session)
        return bool(self._closing)

    def _start_closing(self, session: _Session) -> None:
        self._sessions.remove(session)
        _start_for_all_turns(self._closing, session.close())

    async def close(self) -> None:
        if self._opening:
            self._opening.cancel()
            await asyncio.wait([self._opening])
        self._current = None
        for session in list(self._sessions):
            self._start_closing(session)
        await self._closing.wait()
