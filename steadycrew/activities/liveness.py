"""How Temporal learns that an activity's worker has died.

Temporal's own way is heartbeats, but Temporal Cloud bills each one. So they are rare, and only the backstop.
Each worker has a pulse in Redis instead, and lists its activities there. When a pulse stops, another worker
fails those activities, and Temporal retries them at once.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import structlog
from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetStickyTaskQueueRequest
from temporalio.client import Client
from temporalio.service import RPCError

from steadycrew.activities.failures import retry_failure
from steadycrew.activities.postponing import RetryLater
from steadycrew.core.secrets import describe
from steadycrew.core.tasks import BackgroundTasks
from steadycrew.core.wire.protocol import HEARTBEAT_SECONDS, crew_of
from steadycrew.store.connection import Connection
from steadycrew.store.crew.pulses import Pulse, RunningActivity
from steadycrew.turns.workflows import SHORT_TIMEOUT

log = structlog.get_logger("steadycrew")

_TICK_SECONDS = 1.0
# A heartbeat is sent this long before it is due.
_MARGIN_SECONDS = 2.0


class Progress(NamedTuple):
    """What an attempt has done so far."""

    receipt: str = ""
    # How many tool calls it has started that Temporal may not know of yet.
    tool_calls: int = 0


class Liveness:
    def __init__(self, connection: Connection, temporal: Client) -> None:
        self._connection = connection
        self._temporal = temporal
        self._worker = secrets.token_hex(6)
        # By crew: the activities that are running here, and an event that is set when one begins.
        self._crews: dict[str, tuple[set[RunningActivity], asyncio.Event]] = {}
        self._tasks = BackgroundTasks(logging.ERROR)

    def keep_pulse(self, crew: str) -> None:
        if crew not in self._crews:
            self._crews[crew] = set(), asyncio.Event()
            self._tasks.start(self._pulse(crew))

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait(1)

    @contextlib.contextmanager
    def watching_activity(self, progress: Callable[[], Progress] = Progress) -> Iterator[None]:
        """List the current activity under this worker's pulse, and send its heartbeats."""
        info = activity.info()
        if info.is_local:
            yield
            return
        running, has_begun = self._crews[crew_of(info.task_queue)]
        running.add(own := RunningActivity(info.task_token, info.workflow_id or ""))
        has_begun.set()
        beating = asyncio.create_task(_send_heartbeats(progress))
        try:
            yield
        except RetryLater:
            if receipt := progress().receipt:
                activity.heartbeat(receipt)
            raise
        finally:
            beating.cancel()
            running.discard(own)

    async def _pulse(self, crew: str) -> None:
        (running, has_begun), pulse = self._crews[crew], Pulse(self._connection, crew, self._worker)
        listed: set[RunningActivity] = set()
        cover = pulse.cover()
        try:
            while True:
                has_begun.clear()
                now_running = running.copy()
                try:
                    for orphan in await pulse.beat(now_running - listed, listed - now_running):
                        self._tasks.start(self._have_retried(orphan))
                    listed = now_running
                except Exception as error:
                    log.warning("can't send the pulse to Redis", crew=crew, error=describe(error))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_SECONDS):
                        await has_begun.wait()
                cover.touch()
        finally:
            cover.end()

    async def _have_retried(self, orphan: RunningActivity) -> None:
        """Temporal refuses the token of an attempt that is over. If it is down, the backstop does this."""
        temporal = self._temporal
        with contextlib.suppress(RPCError):
            handle = temporal.get_async_activity_handle(task_token=orphan.token)
            await handle.fail(retry_failure("its worker was lost", 0), rpc_timeout=SHORT_TIMEOUT)
            # The workflow's next task would first be offered to the dead worker, and wait for it.
            request = ResetStickyTaskQueueRequest(
                namespace=temporal.namespace, execution=WorkflowExecution(workflow_id=orphan.turn_id)
            )
            await temporal.workflow_service.reset_sticky_task_queue(request, timeout=SHORT_TIMEOUT)


async def _send_heartbeats(progress: Callable[[], Progress]) -> None:
    """Each has the attempt's receipt, which Temporal hands to the next attempt.

    That one can then tell whether Redis has lost what this one wrote. It matters most for the mark that a
    tool call was started, so that is worth a heartbeat of its own.
    """
    timeout = activity.info().heartbeat_timeout
    # A turn that an earlier release began has a shorter timeout, and cancels its steps only by heartbeats.
    is_rare = timeout is not None and timeout.total_seconds() >= HEARTBEAT_SECONDS
    interval = HEARTBEAT_SECONDS - _MARGIN_SECONDS if is_rare else _TICK_SECONDS
    due, told = time.monotonic() + interval, 0
    while True:
        await asyncio.sleep(min(_TICK_SECONDS, due - time.monotonic()))
        receipt, tool_calls = progress()
        if tool_calls > told or time.monotonic() >= due:
            activity.heartbeat(*filter(None, [receipt]))
            due, told = time.monotonic() + interval, tool_calls
