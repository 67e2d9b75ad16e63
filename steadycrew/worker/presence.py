"""A worker's reports to Redis: the crews that it serves, that it is alive, and how it fares."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Coroutine
from datetime import timedelta
from typing import Any

import structlog
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.service import RPCError

from steadycrew.activities.runtime import Runtime
from steadycrew.activities.sessions.own_store import OwnStore, StoreFailed
from steadycrew.core.secrets import describe
from steadycrew.core.wire.protocol import task_queue
from steadycrew.core.wire.records import CrewInfo, Namespace, WorkerReport
from steadycrew.crew.code.models import key_variable
from steadycrew.crew.crew import Crew
from steadycrew.store import Store
from steadycrew.store.crew.workers import PRESENT_SECONDS, Acknowledged
from steadycrew.worker.polling import Polling
from steadycrew.worker.sweep import sweep

log = structlog.get_logger("steadycrew")

_REPORT_SECONDS = 1.5
# After this many reports in a row that got no answer in time, the worker counts as cut off.
_MOST_MISSES = 3
_LAG_SECONDS = 0.5
_TEMPORAL_SECONDS = 3.0
_UPKEEP_SECONDS = 2.0


def info_of(crew: Crew) -> CrewInfo:
    plan = crew.plan
    models = [
        model
        for node in plan.nodes.values()
        if node.model and node.kind == "loop"
        for model in node.model.with_fallbacks()
    ]
    variables = {key_variable(model, crew.environment) for model in models}
    return CrewInfo(
        name=crew.name,
        version=plan.version,
        on_busy=plan.session.on_busy,
        guards_input=plan.guards_input,
        takes_input=plan.is_verified_task,
        budget=plan.policy.budget,
        key_variables={name: bool(crew.environment.key(name)) for name in sorted(filter(None, variables))},
        has_store=crew.plugins.store is not None,
        trial=plan.trial,
    )


class Presence:
    def __init__(self, runtime: Runtime, temporal: Client, polling: Polling) -> None:
        self._runtime = runtime
        self._temporal = temporal
        self._polling = polling
        # A connection of its own, so that a report never queues behind the turns' commands.
        self._store = Store(runtime.store.connection.twin())
        self._id = secrets.token_hex(6)
        self._namespace = Namespace(name=temporal.namespace)
        self._reaches_temporal = True
        self._registered_at: dict[str, float] = {}
        self._last: dict[str, Acknowledged] = {}
        self._interruptions: dict[str, int] = {}
        self._outage_ended_at = -PRESENT_SECONDS
        self._tasks: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def kept(self) -> AsyncIterator[None]:
        """Raises `UsageError` if a crew runs in another Temporal namespace."""
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._store.close)
            crews, guard = self._runtime.crews.values(), self._runtime.namespaces
            self._namespace = await guard.own()
            for crew in crews:
                await guard.check_worker(crew.plan)
            stack.push_async_callback(self._leave)
            for crew in crews:
                self._runtime.store.crews.keep_at_hand(crew.plan)
                is_first = not await self._store.workers(crew.name).live()
                answer = await self._report(crew)
                if is_first:  # Nobody was there to see what became of Redis meanwhile.
                    self._spawn(
                        sweep(self._runtime, self._temporal, crew.name, answer.at, after_outage=False)
                    )
            for work in (self._keep_reporting(), self._keep_probing_temporal(), self._keep_forgetting()):
                self._spawn(work)
            yield

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _leave(self) -> None:
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                await asyncio.gather(*self._tasks, return_exceptions=True)
                for crew in self._runtime.crews:
                    await self._store.workers(crew).leave(self._id)

    async def _report(self, crew: Crew) -> Acknowledged:
        workers, threads = self._store.workers(crew.name), self._runtime.threads
        report = WorkerReport(
            id=self._id,
            process=f"{os.getpid()}@{socket.gethostname()}",
            version=crew.version,
            namespace=self._namespace,
            trial=crew.plan.trial,
            polling=self._polling.is_wanted and self._reaches_temporal,
            reaches_temporal=self._reaches_temporal,
            starved=threads.starved,
            hung=dict((+threads.hung).most_common(5)),
        )
        # After an outage every worker looks dead until it has reported, those of the newest version too.
        settled = time.monotonic() - self._outage_ended_at >= PRESENT_SECONDS
        last = self._last.get(crew.name)
        answer = last and await workers.report(report, may_go_back=settled)
        is_unknown = answer is None
        while answer is None:
            first_at = self._registered_at.get(crew.name)
            self._registered_at[crew.name] = await workers.register(crew.plan, first_at)
            answer = await workers.report(report, may_go_back=settled)
        changed = is_unknown or last is None or last.newest != answer.newest or answer.previous < last.at
        if changed and (crew.plan.trial or answer.newest == crew.version):
            await self._store.crews.announce(info_of(crew))
        if answer.newest:
            self._runtime.newest[crew.name] = await self._store.crews.plan(crew.name, answer.newest)
        self._last[crew.name] = answer
        return answer

    async def _keep_reporting(self) -> None:
        misses = 0
        while True:
            await asyncio.sleep(0 if misses else _REPORT_SECONDS)
            try:
                misses = await self._report_all(misses)
            except Exception as error:
                log.warning("can't report to Redis", error=describe(error))
                await asyncio.sleep(_REPORT_SECONDS)
            self._give_up_work_if(misses >= _MOST_MISSES)

    async def _report_all(self, misses: int) -> int:
        """Returns how many times in a row Redis has now failed to answer."""
        connection, loop = self._store.connection, asyncio.get_running_loop()
        for crew in self._runtime.crews.values():
            deadline, before = loop.time() + _REPORT_SECONDS, self._last[crew.name]
            try:
                async with asyncio.timeout_at(deadline):
                    answer = await self._report(crew)
            except TimeoutError:
                self._outage_ended_at = time.monotonic()
                # A timeout that itself comes late was this process's doing, and says nothing of Redis.
                return misses + (loop.time() - deadline < _LAG_SECONDS)
            if (
                self._interruptions.get(crew.name, 0) != connection.interruptions
                or answer.previous < before.at
            ):
                self._interruptions[crew.name] = connection.interruptions
                self._spawn(sweep(self._runtime, self._temporal, crew.name, answer.at, after_outage=True))
        if misses:
            self._runtime.store.connection.note_outage()
        return 0

    def _give_up_work_if(self, cut_off: bool) -> None:
        if cut_off != self._runtime.cut_off.done():
            log.warning("cut off from Redis: leaving the work to others" if cut_off else "Redis is back")
        self._runtime.set_cut_off(cut_off)
        self._polling.set_paused(cut_off or self._runtime.threads.exhausted)

    async def reaches_temporal(self, seconds: float) -> bool:
        """By a request within the namespace, which is all that an API key may be allowed."""
        queue = TaskQueue(name=task_queue(next(iter(self._runtime.crews))))
        request = DescribeTaskQueueRequest(namespace=self._temporal.namespace, task_queue=queue)
        try:
            await self._temporal.workflow_service.describe_task_queue(
                request, timeout=timedelta(seconds=seconds)
            )
        except RPCError:
            return False
        return True

    async def _keep_probing_temporal(self) -> None:
        while True:
            await asyncio.sleep(_TEMPORAL_SECONDS)
            self._reaches_temporal = await self.reaches_temporal(_TEMPORAL_SECONDS)
            # A development server that was started afresh has given the namespace a new id.
            self._namespace = await self._runtime.namespaces.own()

    async def _keep_forgetting(self) -> None:
        """Pass clients' deletes on to each crew's own store."""
        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            for crew in self._runtime.crews.values():
                try:
                    await OwnStore(self._runtime.store, crew).forget_deleted()
                except Exception as error:
                    cause = str(error) if isinstance(error, StoreFailed) else describe(error)
                    log.warning("upkeep failed", crew=crew.name, error=cause)
