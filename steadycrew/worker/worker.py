"""The worker: serves crews on their task queues until it is stopped."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self

import httpx2
import structlog
import temporalio.worker
from langchain_core.callbacks import BaseCallbackHandler
from temporalio import runtime as sdk
from temporalio.client import Client

from steadycrew.activities.exits import contain_exits
from steadycrew.activities.langgraph.self_check import check_interception, install_interception
from steadycrew.activities.notifications import Poster, receivers_of
from steadycrew.activities.registry import activities
from steadycrew.activities.runtime import Runtime
from steadycrew.activities.sessions.own_store import OwnStore
from steadycrew.core.errors import CrewError, ServerError, UsageError
from steadycrew.core.secrets import describe
from steadycrew.core.wire import notifications
from steadycrew.core.wire.protocol import task_queue
from steadycrew.crew.crew import Crew
from steadycrew.crew.loader import load_with_hook
from steadycrew.worker.admission import tuner_for
from steadycrew.worker.connecting import Backends, connect
from steadycrew.worker.garbage import close_dropped_connections_once, collect_less_often
from steadycrew.worker.health import health_endpoint, split_address
from steadycrew.worker.open_crews import OpenCrews
from steadycrew.worker.polling import Polling
from steadycrew.worker.presence import Presence
from steadycrew.worker.upkeep import Upkeep
from steadycrew.workflows import TurnWorkflow
from steadycrew.workflows.notify import NotifyWorkflow

log = structlog.get_logger("steadycrew")

_PROBE_SECONDS = 2
# After the drain, how long work in the background gets to record its result.
_LEFTOVER_SECONDS = 5.0
# Without one, the SDK would read and hash every module that has been imported.
_BUILD_ID = "steadycrew"
# No code of a crew runs in a workflow, so Temporal's sandbox would only cost time.
_RUNNER = temporalio.worker.UnsandboxedWorkflowRunner()
_FEW_POLLS = temporalio.worker.PollerBehaviorSimpleMaximum(2)


@dataclass(frozen=True)
class _Started:
    """The parts of a worker that exist only while it runs."""

    runtime: Runtime
    crews: OpenCrews
    polling: Polling
    presence: Presence


class Worker:
    """Use it as `async with Worker(crew):`, or call `await worker.run()`.

    `lifespan` returns an async context manager. What it yields is `tool_context().resources`, and it is
    closed after the last activity has ended. `health` and `metrics` are addresses to listen on.
    """

    def __init__(
        self,
        *crews: Crew | str | Path,
        temporal: str | Client | None = None,
        redis: str | None = None,
        lifespan: Callable[[], AbstractAsyncContextManager[Any]] | None = None,
        callbacks: Sequence[BaseCallbackHandler] = (),
        redact_pii: bool = False,
        health: str | None = None,
        metrics: str | None = None,
        max_concurrent_steps: int = 200,
        max_cached_turns: int = 1000,
        drain_seconds: float = 20.0,
    ) -> None:
        self._crews = servable([crew if isinstance(crew, Crew) else load_for_worker(crew) for crew in crews])
        for crew in self._crews.values():
            crew.before_importing_code(install_interception)
        # Only users' code can call LangChain behind our back. With none, its classes are left as they are.
        self._intercepts = bool(callbacks) or any(crew.has_users_code for crew in self._crews.values())
        if self._intercepts:
            install_interception()
        _check_number("max_concurrent_steps", max_concurrent_steps, least=1)
        _check_number("max_cached_turns", max_cached_turns, least=0)
        _check_number("drain_seconds", drain_seconds, least=0)
        if metrics and isinstance(temporal, Client):
            raise UsageError(
                "A Temporal client brings its own runtime. Set its Prometheus address there, and leave"
                " `metrics` out."
            )
        self._receivers = {name: receivers_of(crew) for name, crew in self._crews.items() if crew.plan.notify}
        self._temporal, self._redis = temporal, redis
        self._lifespan = lifespan
        self._callbacks = callbacks
        self._redact_pii = redact_pii
        self._health, self._metrics = health, metrics
        self._steps, self._drain = max_concurrent_steps, drain_seconds
        # The SDK polls for two tasks at once. With less room it evicts a turn in mid-task, and that stalls.
        self._cached = max(2, max_cached_turns)
        self._stack = AsyncExitStack()
        self._started: _Started | None = None
        # The client that posts notifications. It is made when a crew first needs it.
        self._http: httpx2.AsyncClient | None = None

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await self._start(stack)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def run(self) -> None:
        """Serve until cancelled, then drain."""
        async with self:
            await self.wait()

    async def wait(self) -> None:
        """Return when the worker has stopped. Raises if Temporal refused it."""
        if self._started and (error := await self._started.polling.wait()):
            raise ServerError(f"The worker stopped: {describe(error.__cause__ or error)}")

    async def _start(self, stack: AsyncExitStack) -> None:
        """Things close in the reverse of this order: polling, MCP, plug-ins, the lifespan, the servers."""
        collect_less_often()
        close_dropped_connections_once()
        contain_exits(asyncio.get_running_loop())
        if self._intercepts:
            await check_interception()
        crews = list(self._crews.values())
        backends = await connect(
            stack, self._temporal, self._redis, outage_timeout=None, runtime=self._sdk_runtime()
        )
        resources = await stack.enter_async_context(self._lifespan()) if self._lifespan else None
        open_crews = OpenCrews()
        stack.push_async_callback(open_crews.close_all)
        for crew in crews:
            await open_crews.open(crew)
        settings: dict[str, Any] = {
            "resources": resources,
            "callbacks": self._callbacks,
            "redact_pii": self._redact_pii,
            "max_steps": self._steps,
        }
        runtime = Runtime(backends.store, backends.temporal, self._crews, **settings)
        stack.push_async_callback(runtime.close, min(self._drain, _LEFTOVER_SECONDS))
        stack.push_async_callback(self._close_http)
        polling = Polling(partial(self._temporal_workers, backends, runtime))
        presence = Presence(runtime, backends.temporal, polling)
        await stack.enter_async_context(presence.reporting())
        await stack.enter_async_context(Upkeep(runtime, backends.temporal).running())
        if self._health:
            checks = partial(self._check, runtime, presence, polling)
            await stack.enter_async_context(health_endpoint(self._health, checks))
        for crew in crews:
            runtime.liveness.keep_pulse(crew.name)
        polling.start()
        self._started = _Started(runtime, open_crews, polling, presence)
        stack.push_async_callback(self._stop, polling, runtime)
        log.info("serving", crews={crew.name: crew.version for crew in crews})

    def _sdk_runtime(self) -> sdk.Runtime | None:
        if not self._metrics:
            return None
        host, port = split_address(self._metrics)
        try:
            prometheus = sdk.PrometheusConfig(bind_address=f"{host}:{port}")
            return sdk.Runtime(telemetry=sdk.TelemetryConfig(metrics=prometheus))
        except (RuntimeError, ValueError) as error:
            raise UsageError(
                f"Metrics can't be served on {self._metrics}: {error}. Choose another port."
            ) from None

    def _temporal_workers(
        self, backends: Backends, runtime: Runtime, polled: Collection[str]
    ) -> list[temporalio.worker.Worker]:
        """One for each of the crews' task queues that is not `polled` already."""
        workers = []
        for name, crew in runtime.crews.items():
            if task_queue(name) not in polled:
                workers.append(self._temporal_worker(backends.temporal, runtime, crew))
            queue = notifications.task_queue(crew.plan)
            if name in self._receivers and queue not in polled:
                self._http = self._http or httpx2.AsyncClient(timeout=None)
                poster = Poster(runtime, self._receivers[name], self._http, backends.ui_url)
                workers.append(self._notifying_worker(backends.temporal, queue, poster))
        return workers

    async def _close_http(self) -> None:
        http, self._http = self._http, None
        if http:
            await http.aclose()

    def _temporal_worker(self, client: Client, runtime: Runtime, crew: Crew) -> temporalio.worker.Worker:
        return temporalio.worker.Worker(
            client,
            task_queue=task_queue(crew.name),
            workflows=[TurnWorkflow],
            activities=activities(runtime),
            workflow_runner=_RUNNER,
            build_id=_BUILD_ID,
            max_cached_workflows=self._cached,
            tuner=tuner_for(runtime.capacity, crew.plan, self._cached),
            # Each open poll of a frozen worker can swallow a task until that times out, so few are kept open.
            workflow_task_poller_behavior=_FEW_POLLS,
            activity_task_poller_behavior=_FEW_POLLS,
            # A dead worker's turns go on after this.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
            # `Liveness` decides when a heartbeat is worth sending.
            max_heartbeat_throttle_interval=timedelta(seconds=1),
            default_heartbeat_throttle_interval=timedelta(seconds=1),
            graceful_shutdown_timeout=timedelta(seconds=self._drain),
        )

    def _notifying_worker(self, client: Client, queue: str, poster: Poster) -> temporalio.worker.Worker:
        return temporalio.worker.Worker(
            client,
            task_queue=queue,
            workflows=[NotifyWorkflow],
            activities=[poster.post],
            workflow_runner=_RUNNER,
            build_id=_BUILD_ID,
            max_cached_workflows=0,
            workflow_task_poller_behavior=_FEW_POLLS,
            activity_task_poller_behavior=_FEW_POLLS,
            graceful_shutdown_timeout=timedelta(seconds=self._drain),
        )

    async def _stop(self, polling: Polling, runtime: Runtime) -> None:
        log.info("draining", seconds=self._drain)
        asyncio.get_running_loop().call_later(self._drain, runtime.drained.set_result, None)
        runtime.capacity.is_draining = True
        await polling.stop(self._drain + 10)
        await runtime.finish_attempts()

    async def _check(self, runtime: Runtime, presence: Presence, polling: Polling) -> dict[str, bool]:
        async def answers(probe: Awaitable[Any]) -> bool:
            with contextlib.suppress(Exception):
                return bool(await asyncio.wait_for(probe, _PROBE_SECONDS))
            return False

        temporal, redis = await asyncio.gather(
            answers(presence.reaches_temporal(_PROBE_SECONDS)), answers(runtime.store.connection.do("PING"))
        )
        checks = {"temporal": temporal, "redis": redis, "polling": polling.is_active}
        if runtime.threads.starved:
            checks["threads"] = False
        if crews := [crew for crew in runtime.crews.values() if crew.plugins.store is not None]:
            probes = (answers(OwnStore(runtime.store, crew).healthy()) for crew in crews)
            checks["session_store"] = all(await asyncio.gather(*probes))
        return checks


def _check_number(name: str, value: float, *, least: int) -> None:
    if not least <= value < math.inf:
        flag = name.replace("_", "-")
        raise UsageError(f"{name} (--{flag}) is {value}. Give a finite number of at least {least}.")


def load_for_worker(path: str | Path, **options: Any) -> Crew:
    """Wrap LangChain's classes before importing the crew's code, which may save an unwrapped method."""
    return load_with_hook(path, install_interception, **options)


def servable(crews: list[Crew]) -> dict[str, Crew]:
    """The crews by name. Raises unless one worker can serve them all."""
    named = {crew.name: crew for crew in crews}
    if not crews:
        raise UsageError("A worker needs at least one crew.")
    if len(named) < len(crews):
        twice = next(crew.name for crew in crews if named[crew.name] is not crew or crews.count(crew) > 1)
        raise CrewError(f'Two crews are called "{twice}". Give one another `name`.')
    if conflicts := [crew.code.conflict for crew in crews if crew.code.conflict]:
        raise CrewError(conflicts[0])
    if unbound := [f"{crew.problems.file}: {problem}" for crew in crews for problem in crew.unbound]:
        raise CrewError("\n".join(unbound))
    return named
