"""Tasks that nobody may be waiting for."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, TypeVar

import structlog

from steadycrew.core.secrets import describe

log = structlog.get_logger("steadycrew")
T = TypeVar("T")


class BackgroundTasks:
    """Holds on to tasks until they end, since asyncio doesn't.

    Their errors are logged at `log_level`. With none, they are left to whoever awaits a task, if anyone does.
    """

    def __init__(self, log_level: int | None = None) -> None:
        self._log_level = log_level
        self._running: set[asyncio.Future[Any]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def start(
        self, work: Coroutine[Any, Any, T], context: contextvars.Context | None = None
    ) -> asyncio.Task[T]:
        task = asyncio.create_task(work, context=context)
        self.keep(task)
        return task

    def keep(self, task: asyncio.Future[Any]) -> None:
        self._running.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Future[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()) and self._log_level:
            log.log(self._log_level, "background work failed", error=describe(error))

    async def wait(self, seconds: float | None = None) -> None:
        """Wait for the tasks that are running now."""
        if self._running:
            await asyncio.wait(self._running, timeout=seconds)

    def cancel(self) -> None:
        for task in list(self._running):
            task.cancel()
