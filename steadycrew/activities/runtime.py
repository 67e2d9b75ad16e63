"""What a worker lends its activities."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections import Counter
from collections.abc import Coroutine, Hashable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import structlog
from langchain_core.callbacks import BaseCallbackHandler
from temporalio.client import Client

from steadycrew.activities.pacing import Pacer
from steadycrew.activities.threads import Threads
from steadycrew.core.errors import CrewError
from steadycrew.core.secrets import describe
from steadycrew.core.wire.plan import Plan
from steadycrew.crew.crew import Crew
from steadycrew.store import Store
from steadycrew.turns.namespaces import NamespaceGuard
from steadycrew.turns.queue import SessionQueue
from steadycrew.turns.workflows import TurnWorkflows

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
        self.workflows = TurnWorkflows(temporal)
        self.namespaces = NamespaceGuard(store, temporal)
        self.session_queue = SessionQueue(store, self.workflows, self.namespaces)
        self._store = store
        self._loop = asyncio.get_running_loop()
        # Done once a stopping worker's steps have had their time to finish.
        self.drained: asyncio.Future[None] = self._loop.create_future()
        # Done while this worker can't reach Redis. It is replaced when Redis answers again.
        self.cut_off: asyncio.Future[None] = self._loop.create_future()
        self.threads = Threads.of(self._loop)
        self.pacer = Pacer()
        # The attempts that are under way here, or have just failed, each with its task.
        self.attempts: dict[Hashable, Any] = {}
        # The steps that are running here, counted by how many workers each has lost.
        self.suspects: Counter[int] = Counter()
        # Each crew's newest version as of a second or two ago, for code that can't wait for Redis.
        self.newest: dict[str, Plan] = {}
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
        return self.start_for_thread(work).result()

    def start_for_thread(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Start `work` for synchronous code, which will wait for it.

        A synchronous call inside an async node has stopped the worker's loop, which therefore can't do
        the work. A second loop, with its own connection, does it then.
        """
        if _running_loop() is not self._loop and not _side_work.get(False) and self._loop_answers():
            return asyncio.run_coroutine_threadsafe(work, self._loop)
        return self.run_aside(work)

    def run_aside(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Start `work` on the second loop, which goes on while the worker's own is blocked."""
        with self._side_lock:
            if self._side is None:
                self._side = (asyncio.new_event_loop(), Store(self._store.connection.clone()))
                Threads.of(self._side[0])
                thread = threading.Thread(target=self._side[0].run_forever, daemon=True)
                contextvars.Context().run(thread.start)  # It belongs to no turn.
        return asyncio.run_coroutine_threadsafe(_as_side_work(work), self._side[0])

    def _loop_answers(self) -> bool:
        """False while the loop is blocked, perhaps by code that waits for this very thread."""
        if self._unanswered and not self._unanswered.is_set():
            return False
        answered = threading.Event()
        self._loop.call_soon_threadsafe(answered.set)
        if not answered.wait(1):
            self._unanswered = answered
        return answered.is_set()

    def set_cut_off(self, cut_off: bool) -> None:
        if cut_off and not self.cut_off.done():
            self.cut_off.set_result(None)
        elif not cut_off and self.cut_off.done():
            self.cut_off = self._loop.create_future()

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
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_wind_up(store), loop))
            loop.call_soon_threadsafe(loop.stop)


_side_work: contextvars.ContextVar[bool] = contextvars.ContextVar("steadycrew_side_work")


async def _as_side_work(work: Coroutine[Any, Any, T]) -> T:
    _side_work.set(True)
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
