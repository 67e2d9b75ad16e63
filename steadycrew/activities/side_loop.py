"""Running our asynchronous work for synchronous callers, even while they block the worker's event loop.

A user's async node may call `model.invoke()`. That blocks the worker's loop until the call returns, so that
loop can't make the call. A second loop, in a thread and with a Redis connection of its own, makes it then.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from steadycrew.activities.threads import Threads
from steadycrew.store import Store

T = TypeVar("T")

# True in work that the side loop runs, and in the threads that it starts.
_in_side_work = contextvars.ContextVar("steadycrew_side_work", default=False)


class Loops:
    """The worker's own event loop, and the side loop, which is started when it is first needed."""

    def __init__(self, store: Store) -> None:
        self._main = asyncio.get_running_loop()
        self._store = store
        self._side: tuple[asyncio.AbstractEventLoop, Store] | None = None
        self._side_lock = threading.Lock()
        self._unanswered_ping: threading.Event | None = None

    @property
    def on_side_loop(self) -> bool:
        return self._side is not None and _running_loop() is self._side[0]

    @property
    def store(self) -> Store:
        """The store for the loop that is running. A connection belongs to one loop."""
        return self._side[1] if self._side and self.on_side_loop else self._store

    def run_blocking(self, work: Coroutine[Any, Any, T]) -> T:
        return self.start_for_thread(work).result()

    def start_for_thread(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Start `work` for synchronous code that will wait for it: on the worker's loop, if that is free."""
        if _running_loop() is not self._main and not _in_side_work.get() and self._main_loop_answers():
            return asyncio.run_coroutine_threadsafe(work, self._main)
        return self.start_on_side_loop(work)

    def start_on_side_loop(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._side_lock:
            if self._side is None:
                self._side = (asyncio.new_event_loop(), Store(self._store.connection.clone()))
                Threads.of(self._side[0])
                thread = threading.Thread(target=self._side[0].run_forever, daemon=True)
                contextvars.Context().run(thread.start)  # In an empty context, since it belongs to no turn.
        return asyncio.run_coroutine_threadsafe(_as_side_work(work), self._side[0])

    def _main_loop_answers(self) -> bool:
        """False while the loop is blocked, perhaps by code that waits for this very thread."""
        if self._unanswered_ping and not self._unanswered_ping.is_set():
            return False
        answered = threading.Event()
        self._main.call_soon_threadsafe(answered.set)
        if not answered.wait(1):
            self._unanswered_ping = answered
        return answered.is_set()

    async def close(self) -> None:
        if self._side:
            loop, store = self._side
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_wind_up(store), loop))
            loop.call_soon_threadsafe(loop.stop)


async def _as_side_work(work: Coroutine[Any, Any, T]) -> T:
    _in_side_work.set(True)
    return await work


async def _wind_up(store: Store) -> None:
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    await store.close()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
