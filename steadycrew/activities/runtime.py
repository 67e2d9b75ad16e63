"""What all the activities of one worker share: its connections, its crews and its state of health."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import structlog
from langchain_core.callbacks import BaseCallbackHandler
from temporalio.client import Client

from steadycrew.activities.capacity import Capacity
from steadycrew.activities.liveness import Liveness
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

log = structlog.get_logger("steadycrew")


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
        max_steps: int = 200,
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
        self.capacity = Capacity(max_steps)
        self.liveness = Liveness(store.connection, temporal)
        # The attempts that are under way here, each with its task. A quick start's is listed under the holder
        # of its lease, and any other under its activity.
        self.attempts: dict[Hashable, Any] = {}
        # The steps that are running here, counted by how many workers each has lost.
        self.steps_by_losses: Counter[int] = Counter()
        # Each crew's newest version as of a second or two ago, for code that can't wait for Redis.
        self.newest: dict[str, Plan] = {}
        # Work that goes on after its activity has ended, so that its result is still recorded.
        self.background = BackgroundTasks(logging.DEBUG)
        # The crews that have a live worker of an earlier release, which can't replay a quick start.
        self.crews_with_old_workers: set[str] = set()
        # By crew: whether its latest model call here outlasted a quick start.
        self.has_slow_model: dict[str, bool] = {}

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

    async def finish_attempts(self) -> None:
        """Give the attempts that have outlived their activities the rest of the drain, and then stop them."""
        while not self.drained.done() and (tasks := [task for _, task in self.attempts.values()]):
            await asyncio.wait([self.drained, *tasks], return_when=asyncio.FIRST_COMPLETED)
        for attempt, task in self.attempts.values():
            log.warning("the drain has cut a step off", request_id=attempt.step.turn, step=attempt.step.id)
            if not task.cancelling():
                task.cancel()

    async def close(self, seconds: float) -> None:
        await self.background.wait(seconds)
        self.background.cancel()
        self.capacity.close()
        await self.liveness.close()
        await self.loops.close()
