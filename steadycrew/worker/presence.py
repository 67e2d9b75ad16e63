"""A worker's reports to Redis: the crews that it serves, that it is alive, and how it fares.

The answers matter too. From them the worker learns each crew's newest version, that Redis may have lost
writes, or that it is cut off from Redis and should leave the work to others.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import re
import secrets
import socket
import time
from collections.abc import AsyncIterator
from datetime import timedelta

import structlog
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.service import RPCError

from steadycrew.activities.runtime import Runtime
from steadycrew.core.errors import OldWorkerError, WrongKeyError
from steadycrew.core.secrets import describe
from steadycrew.core.tasks import BackgroundTasks
from steadycrew.core.wire.protocol import task_queue
from steadycrew.core.wire.stored import CrewInfo, Namespace, WorkerReport
from steadycrew.crew.code.models import key_variable
from steadycrew.crew.code.tools import body_of
from steadycrew.crew.crew import Crew
from steadycrew.store import Store
from steadycrew.store.crew.workers import PRESENT_SECONDS, Acknowledged
from steadycrew.turns import codec, features
from steadycrew.turns.crew_info import info_from_plan
from steadycrew.worker.polling import Polling
from steadycrew.worker.sweep import sweep

log = structlog.get_logger("steadycrew")

_REPORT_SECONDS = 1.5
# After this many reports in a row that got no answer in time, the worker counts as cut off.
_MOST_MISSES = 3
# A timeout that fires later than this shows that our own event loop was blocked.
_LOOP_LAG_SECONDS = 0.5
_PROBE_SECONDS = 3.0


def info_of(crew: Crew, own_codec: str | None = None) -> CrewInfo:
    """What this worker tells clients and `doctor` about the crew."""
    plan = crew.plan
    models = [
        model
        for node in plan.nodes.values()
        if node.model and node.kind == "loop"
        for model in node.model.with_fallbacks()
    ]
    variables = {key_variable(model, crew.environment) for model in models}
    is_set = {name: bool(crew.environment.key(name)) for name in sorted(filter(None, variables))}
    return info_from_plan(plan).model_copy(
        update={"key_variables": is_set, "has_store": crew.plugins.store is not None, "codec": own_codec}
    )


def _new_features(crew: Crew) -> list[str]:
    """Those that show in the crew. A tool that returns a `Wait` without saying so is refused when it does."""
    returned = [getattr(body_of(tool), "__annotations__", {}).get("return") for tool in crew.tools.values()]
    has_waits = any(re.search(r"\bWait\b", str(annotation)) for annotation in returned)
    policy = crew.plan.policy
    has_read_only = any(entry.read_only is not None for entry in policy.tool_entries)
    used = {features.RULES: policy.approval_rules, features.WAITS: has_waits, features.FORKS: has_read_only}
    return [feature for feature, is_used in used.items() if is_used]


def _lost_writes(last: Acknowledged, answer: Acknowledged) -> bool:
    """Whether Redis has forgotten our last report, and so may have lost other writes too."""
    return answer.previous < last.at


class Presence:
    def __init__(self, runtime: Runtime, temporal: Client, polling: Polling) -> None:
        self._runtime = runtime
        self._temporal = temporal
        self._polling = polling
        # A connection of its own, so that a report never queues behind the turns' commands.
        self._store = Store(runtime.store.connection.clone())
        self._id = secrets.token_hex(6)
        self._namespace = Namespace(name=temporal.namespace)
        self._reaches_temporal = True
        self._codec: str | None = None
        self._lacks_key = False
        # By crew: when our version was first registered, in case Redis loses that.
        self._registered_at: dict[str, float] = {}
        # By crew: the answer to the last report.
        self._last_answer: dict[str, Acknowledged] = {}
        # By crew: the connection's count of interruptions when a sweep was last started.
        self._interruptions: dict[str, int] = {}
        # When a report last got no answer in time.
        self._last_miss_at = -PRESENT_SECONDS
        # Held during a round of reports, so that none of a replaced version can follow the new one's first.
        self._round = asyncio.Lock()
        self._tasks = BackgroundTasks(logging.ERROR)

    @contextlib.asynccontextmanager
    async def reporting(self) -> AsyncIterator[None]:
        """Register the crews, keep reporting while the block runs, and then sign off.

        Raises `UsageError` if a crew runs in another Temporal namespace, `OldWorkerError` if it uses what
        one of its live workers predates, and `WrongKeyError` if the keys of encryption don't fit.
        """
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._store.close)
            crews = self._runtime.crews.values()
            self._namespace = await self._runtime.namespaces.refresh_own()
            self._codec = await codec.needed_codec(self._temporal)
            await self._check_keys()
            for crew in crews:
                await self._check_may_serve(crew)
            stack.push_async_callback(self._leave)
            for crew in crews:
                self._runtime.store.crews.cache_plan(crew.plan)
                is_first = not await self._store.workers(crew.name).live()
                answer = await self._report(crew)
                if is_first:  # Redis may have lost writes while there was no worker to notice.
                    self._tasks.start(
                        sweep(self._runtime, self._temporal, crew.name, answer.at, after_outage=False)
                    )
            for work in (self._keep_reporting(), self._keep_probing_temporal()):
                self._tasks.start(work)
            yield

    async def _check_keys(self) -> None:
        await self._store.key_use.check()
        # The worker that this one replaces may have been killed, and so still counts as live.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PRESENT_SECONDS):
                while not await self._is_readable_by_all():
                    await asyncio.sleep(0.25)
        await self._store.key_use.check_workers()

    async def _is_readable_by_all(self) -> bool:
        with contextlib.suppress(OldWorkerError, WrongKeyError):
            await self._store.key_use.check_workers()
            return True
        return False

    async def _check_may_serve(self, crew: Crew) -> None:
        await self._runtime.namespaces.check_worker(crew.plan)
        if (served := await self._store.crews.find(crew.name)) and await self._store.crews.workers(crew.name):
            codec.check_has_codec(self._temporal, served)
        for feature in _new_features(crew):
            await features.check_workers_know(self._store, crew.name, feature, "start this one")

    async def switch_to(self, crew: Crew) -> None:
        """Serve `crew` from now on, in place of any of its name. Refuses it as `reporting` would.

        Its version becomes the latest even if it was served before, as it was if an edit has been undone.
        """
        await self._check_may_serve(crew)
        registered_at = await self._store.workers(crew.name).register_as_latest(crew.plan)
        async with self._round:
            self._runtime.store.crews.cache_plan(crew.plan)
            # A new mapping, since other tasks may be going through the old one.
            self._runtime.crews = {**self._runtime.crews, crew.name: crew}
            self._registered_at[crew.name] = registered_at
            self._last_answer.pop(crew.name, None)
            try:
                await asyncio.wait_for(self._report(crew), _REPORT_SECONDS)
            except Exception as error:  # The next round tries again.
                log.warning("can't report to Redis", error=describe(error))

    async def _leave(self) -> None:
        self._tasks.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                await self._tasks.wait()
                for crew in self._runtime.crews:
                    await self._store.workers(crew).leave(self._id)

    def _build_report(self, crew: Crew) -> WorkerReport:
        threads = self._runtime.threads
        return WorkerReport(
            id=self._id,
            process=f"{os.getpid()}@{socket.gethostname()}",
            version=crew.version,
            namespace=self._namespace,
            trial=crew.plan.trial,
            polling=self._polling.is_active and self._reaches_temporal,
            reaches_temporal=self._reaches_temporal,
            starved=threads.starved,
            features=features.KNOWN,
            keys=self._store.connection.keyring.ids,
            hung=dict((+threads.hung).most_common(5)),  # The plus drops the tools whose count is zero.
        )

    async def _report(self, crew: Crew) -> Acknowledged:
        """Send one report. Register and announce the crew too, if Redis may lack that."""
        workers = self._store.workers(crew.name)
        report = self._build_report(crew)
        # Just after an outage every worker looks dead, including those of the newest version. An older
        # version must not become the newest only because its worker was the first to report again.
        may_go_back = time.monotonic() - self._last_miss_at >= PRESENT_SECONDS
        last = self._last_answer.get(crew.name)
        answer = await workers.report(report, may_go_back=may_go_back) if last else None
        # Either this is the first report, or Redis has lost our version.
        had_to_register = answer is None
        while answer is None:
            first_at = self._registered_at.get(crew.name)
            self._registered_at[crew.name] = await workers.register(crew.plan, first_at)
            answer = await workers.report(report, may_go_back=may_go_back)

        announcement_may_be_stale = (
            last is None or had_to_register or last.newest != answer.newest or _lost_writes(last, answer)
        )
        if announcement_may_be_stale and (crew.plan.trial or answer.newest == crew.version):
            await self._store.crews.announce(info_of(crew, self._codec))
        if answer.newest:
            self._runtime.newest[crew.name] = await self._store.crews.plan(crew.name, answer.newest)
        self._last_answer[crew.name] = answer
        return answer

    async def _keep_reporting(self) -> None:
        misses = 0
        while True:
            await asyncio.sleep(0 if misses else _REPORT_SECONDS)  # A miss has taken that long already.
            try:
                async with self._round:
                    misses = await self._report_all(misses)
            except Exception as error:
                log.warning("can't report to Redis", error=describe(error))
                await asyncio.sleep(_REPORT_SECONDS)
            self._pause_or_resume(without_redis=misses >= _MOST_MISSES)

    async def _report_all(self, misses: int) -> int:
        """Report for every crew. Takes and returns how many times in a row Redis has failed to answer."""
        loop = asyncio.get_running_loop()
        for crew in self._runtime.crews.values():
            deadline = loop.time() + _REPORT_SECONDS
            last = self._last_answer.get(crew.name)
            try:
                async with asyncio.timeout_at(deadline):
                    await self._notice_missing_key()
                    answer = await self._report(crew)
            except TimeoutError:
                self._last_miss_at = time.monotonic()
                # If our own event loop was blocked, the timeout says nothing about Redis.
                loop_was_blocked = loop.time() - deadline >= _LOOP_LAG_SECONDS
                return misses if loop_was_blocked else misses + 1
            interruptions = self._store.connection.interruptions
            has_lost_writes = last is not None and _lost_writes(last, answer)
            if interruptions != self._interruptions.get(crew.name, 0) or has_lost_writes:
                self._interruptions[crew.name] = interruptions
                self._tasks.start(
                    sweep(self._runtime, self._temporal, crew.name, answer.at, after_outage=True)
                )
        if misses:
            self._runtime.store.connection.note_outage()
        return 0

    async def _notice_missing_key(self) -> None:
        """A key can come into use while this worker is frozen or cut off."""
        try:
            await self._store.key_use.before_reading()
            self._lacks_key = False
        except WrongKeyError as error:
            if not self._lacks_key:
                log.error("lacks a key: leaving the work to others", error=error.message)
            self._lacks_key = True

    def _pause_or_resume(self, *, without_redis: bool) -> None:
        """Take no work while this worker can't reach Redis, lacks a key, or can't start a thread."""
        was_without_redis = self._runtime.without_redis.done()
        if without_redis != was_without_redis:
            log.warning(
                "cut off from Redis: leaving the work to others" if without_redis else "Redis is back"
            )
        self._runtime.set_without_redis(without_redis)
        self._polling.set_paused(without_redis or self._lacks_key or self._runtime.threads.exhausted)

    async def reaches_temporal(self, seconds: float) -> bool:
        """Whether Temporal answers for one of our task queues within `seconds`.

        This is no general health check, because an API key may allow only requests within its namespace.
        """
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
        """Keep up to date what the reports say about Temporal.

        Neither request can stand in for the other. An account may be allowed to poll its task queues and not
        to describe its namespace. And a development server that is started afresh gives the namespace a new
        id, which can happen between two probes without either of them failing.
        """
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            self._reaches_temporal = await self.reaches_temporal(_PROBE_SECONDS)
            self._namespace = await self._runtime.namespaces.refresh_own()
