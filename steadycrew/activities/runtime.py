"""What all the activities of one worker share: its connections, its crews and its state of health."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from temporalio.client import Client

from steadycrew.activities.pacing import Pacer
from steadycrew.activities.side_loop import Loops
from steadycrew.activities.threads import Threads
from steadycrew.core.errors import CrewError
from steadycrew.core.tasks import BackgroundTasks
from steadycrew.core.wire.plan import Plan
from steadycrew.crew.crew import Crew
from steadycrew.store import Store
from steadycrew.turns.namespaces import NamespaceGuard
from steadycrew.turns.notifications import Notifier
from steadycrew.turns.queue import SessionQueue
from steadycrew.turns.workflows import TurnWorkflows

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
        self.notifier = Notifier(temporal)
        self.session_queue = SessionQueue(store, self.workflows, self.namespaces, self.notifier)
        self.loops = Loops(store)
        self._loop = asyncio.get_running_loop()
        # Done once a stopping worker's steps have had their time to finish.
        self.drained: asyncio.Future[None] = self._loop.create_future()
        # Done while this worker can't reach Redis. It is replaced when Redis answers again.
        self.without_redis: asyncio.Future[None] = self._loop.create_future()
        self.threads = Threads.of(self._loop)
        self.pacer = Pacer()
        # The attempts that are under way here, or have just failed, each with its task.
        self.attempts: dict[Hashable, Any] = {}
        # The steps that are running here, counted by how many workers each has lost.
        self.steps_by_losses: Counter[int] = Counter()
        # Each crew's newest version as of a second or two ago, for code that can't wait for Redis.
        self.newest: dict[str, Plan] = {}
        # Work that goes on after its activity has ended, so that its result is still recorded.
        self.background = BackgroundTasks(logging.DEBUG)
        self._announced_cancels: set[tuple[str, str]] = set()

    def crew(self, name: str) -> Crew:
        if name not in self.crews:
            raise CrewError(
                f'This worker doesn\'t serve the crew "{name}". Start the turn on steadycrew.{name}.'
            )
        return self.crews[name]

    @property
    def store(self) -> Store:
        return self.loops.store

    def set_without_redis(self, without_redis: bool) -> None:
        if without_redis and not self.without_redis.done():
            self.without_redis.set_result(None)
        elif not without_redis and self.without_redis.done():
            self.without_redis = self._loop.create_future()

    def announce_cancel(self, turn: str, step: str) -> None:
        self._announced_cancels.add((turn, step))
        self._loop.call_later(_ANNOUNCED_SECONDS, self._announced_cancels.discard, (turn, step))

    def cancel_was_announced(self, turn: str, step: str) -> bool:
        return (turn, step) in self._announced_cancels

    async def close(self, seconds: float) -> None:
        await self.background.wait(seconds)
        self.background.cancel()
        await self.loops.close()
