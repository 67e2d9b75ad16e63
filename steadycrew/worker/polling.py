"""Polling Temporal for work, with pauses while this worker is unfit to do any."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection

import structlog
from temporalio.worker import Worker

from steadycrew.core.secrets import describe

log = structlog.get_logger("steadycrew")

_RESTART_SECONDS = 1.0


class Polling:
    """Runs the Temporal SDK's workers, one for each task queue.

    They can't be paused. So a pause shuts them down, and `build` makes new ones when it is over. It is given
    the task queues that have a worker already, and returns workers for the others.
    """

    def __init__(self, build: Callable[[Collection[str]], list[Worker]]) -> None:
        self._build = build
        self._workers = build(())
        self._may_lack_queues = False
        self._paused = False
        self._stopping = False
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def is_active(self) -> bool:
        """Whether the worker takes work, or is about to. It is true before `start` too."""
        has_ended = self._task is not None and self._task.done()
        return not (self._paused or self._stopping or has_ended)

    def start(self) -> None:
        self._task = asyncio.create_task(self._poll())

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._changed.set()

    def add_new_queues(self) -> None:
        """Start a worker for each task queue that has none, and leave the others running."""
        self._may_lack_queues = True
        self._changed.set()

    async def wait(self) -> BaseException | None:
        """Return when polling has ended for good, with the error that ended it, if any."""
        assert self._task is not None
        await asyncio.wait([self._task])
        return None if self._task.cancelled() else self._task.exception()

    async def stop(self, seconds: float) -> None:
        """Stop polling, and wait up to `seconds` for the steps that are running.

        A step that takes longer is stuck in a thread or an outage, and is left for another worker.
        """
        assert self._task is not None
        self._stopping = True
        self._changed.set()
        await asyncio.wait([self._task], timeout=seconds)
        self._task.cancel()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _poll(self) -> None:
        # An error in this first run ends the polling: Temporal has refused the worker.
        await self._run_workers()
        while True:
            await self._until(lambda: self._stopping or not self._paused)
            if self._stopping:
                return
            try:
                self._workers = self._build(())
                await self._run_workers()
            except RuntimeError as error:  # Temporal accepted this worker before, so it is probably down.
                log.warning("can't poll Temporal yet", error=describe(error))
                await asyncio.sleep(_RESTART_SECONDS)

    async def _run_workers(self) -> None:
        """Run the workers until they are to pause or stop, or until one of them fails."""
        running = [asyncio.create_task(worker.run()) for worker in self._workers]
        try:
            while await self._wait_for_new_queues(running):
                added = self._build({worker.task_queue for worker in self._workers})
                self._workers += added
                running += [asyncio.create_task(worker.run()) for worker in added]
            await asyncio.gather(*(worker.shutdown() for worker in self._workers))
            await asyncio.gather(*running)
        finally:
            self._workers = []
            for task in running:
                task.cancel()

    async def _wait_for_new_queues(self, running: list[asyncio.Task[None]]) -> bool:
        """Returns False if the workers are to end instead."""
        told = asyncio.create_task(
            self._until(lambda: self._paused or self._stopping or self._may_lack_queues)
        )
        try:
            await asyncio.wait([told, *running], return_when=asyncio.FIRST_COMPLETED)
        finally:
            told.cancel()
        has_new_queues, self._may_lack_queues = self._may_lack_queues, False
        return has_new_queues and not (self._paused or self._stopping or any(one.done() for one in running))
