"""What a worker lends its activities."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Coroutine, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import structlog
from langchain_core.callbacks import BaseCallbackHandler
from temporalio.client import Client

from steadycrew.activities.admission import Admission
from steadycrew.core.errors import CrewError
from steadycrew.core.secrets import describe
from steadycrew.crew.crew import Crew
from steadycrew.store import Store

log = structlog.get_logger("steadycrew")
T = TypeVar("T")

_ANNOUNCED_SECONDS = 60


class Runtime:
    def __init__(
        self,
        store: Store,
        temporal: Client,
        crews: Mapping[str, Crew],
        *,
        resources: Any = None,
        callbacks: Sequence[BaseCallbackHandler] = (),
        redact_pii: bool = False,
    ) -> None:
        self.crews = crews
        self.resources = resources
        self.callbacks = list(callbacks)
        self.redact_pii = redact_pii
        self.admission = Admission(store, temporal)
        self._store = store
        self._loop = asyncio.get_running_loop()
        # Done once a stopping worker's steps have had their time to finish.
        self.drained: asyncio.Future[None] = self._loop.create_future()
        self._side: tuple[asyncio.AbstractEventLoop, Store] | None = None
        self._side_lock = threading.Lock()
        self._unanswered: threading.Event | None = None
        self._cancels: set[tuple[str, str]] = set()
        self._detached: set[asyncio.Future[Any]] = set()

    def crew(self, name: str) -> Crew:
        if name not in self.crews:
            raise CrewError(
                f'This worker doesn\'t serve the crew "{name}". Start the turn on steadycrew.{name}.'
            )
        return self.crews[name]

    @property
    def on_side_loop(self) -> bool:
        return self._side is not None and _running_loop() is self._side[0]

    @property
    def store(self) -> Store:
        return self._side[1] if self._side and self.on_side_loop else self._store

    def run_blocking(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` for synchronous code.

        A synchronous call inside an async node has stopped the worker's loop, which therefore can't do
        the work. A second loop, with its own connection, does it then.
        """
        if _running_loop() is not self._loop and not _side_work.get(False) and self._loop_answers():
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        with self._side_lock:
            if self._side is None:
                self._side = (asyncio.new_event_loop(), Store(self._store.connection.twin()))
                threading.Thread(target=self._side[0].run_forever, daemon=True).start()
        return asyncio.run_coroutine_threadsafe(_as_side_work(work), self._side[0]).result()

    def _loop_answers(self) -> bool:
        """False while the loop is blocked, perhaps by code that waits for this very thread."""
        if self._unanswered and not self._unanswered.is_set():
            return False
        answered = threading.Event()
        self._loop.call_soon_threadsafe(answered.set)
        if not answered.wait(1):
            self._unanswered = answered
        return answered.is_set()

    def announce_cancel(self, turn: str, step: str) -> None:
        self._cancels.add((turn, step))
        self._loop.call_later(_ANNOUNCED_SECONDS, self._cancels.discard, (turn, step))

    def cancel_was_announced(self, turn: str, step: str) -> bool:
        return (turn, step) in self._cancels

    def detach(self, work: asyncio.Future[Any]) -> None:
        """Let work go on after its activity has ended, so that its result is still recorded."""
        self._detached.add(work)
        work.add_done_callback(self._forget)

    def _forget(self, work: asyncio.Future[Any]) -> None:
        self._detached.discard(work)
        if not work.cancelled() and (error := work.exception()):
            log.debug("detached work ended", error=describe(error))

    async def close(self, seconds: float) -> None:
        if self._detached:
            await asyncio.wait(self._detached, timeout=seconds)
        for work in list(self._detached):
            work.cancel()
        if self._side:
            loop, store = self._side
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(store.close(), loop))
            loop.call_soon_threadsafe(loop.stop)


_side_work: ContextVar[bool] = ContextVar("steadycrew_side_work")


async def _as_side_work(work: Coroutine[Any, Any, T]) -> T:
    _side_work.set(True)
    return await work


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
