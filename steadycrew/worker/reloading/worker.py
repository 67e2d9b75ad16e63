"""A worker whose crews can be replaced while it serves.

Nothing is drained or restarted. A step takes its `Crew` object when it starts, so one that is running ends
on the old code, and the next one gets the new.
"""

from __future__ import annotations

import asyncio
import logging
from contextlib import AsyncExitStack

from steadycrew.activities.langgraph.self_check import check_interception
from steadycrew.activities.notifications import receivers_of
from steadycrew.core.tasks import BackgroundTasks
from steadycrew.crew.crew import Crew
from steadycrew.worker.worker import Worker

# Opening or committing a turn uses the crew's plug-ins too, and is no attempt that could be waited for.
_LINGER_SECONDS = 5


class ReloadingWorker(Worker):
    async def _start(self, stack: AsyncExitStack) -> None:
        await super()._start(stack)
        self._closing = BackgroundTasks(logging.ERROR)
        stack.callback(self._closing.cancel)  # What these would have closed is closed with the worker.

    async def replace(self, crew: Crew) -> None:
        """Serve `crew` in place of the one of its name, or beside the others if there is none.

        If this raises, the worker serves what it did before.
        """
        started = self._started
        assert started is not None
        receivers = receivers_of(crew)
        if crew.has_users_code and not self._intercepts:
            await check_interception()
            self._intercepts = True
        replaced = started.runtime.crews.get(crew.name)
        try:
            await started.crews.open(crew)
            await started.presence.switch_to(crew)
        except Exception:
            await started.crews.close(crew)
            raise
        if receivers or crew.name in self._receivers:
            # Changed in place, since the crew's `Poster` holds this very dict.
            self._receivers.setdefault(crew.name, {}).clear()
            self._receivers[crew.name].update(receivers)
        started.runtime.liveness.keep_pulse(crew.name)
        started.polling.add_new_queues()
        if replaced:
            self._closing.start(self._close_when_unused(replaced))

    async def _close_when_unused(self, crew: Crew) -> None:
        assert self._started is not None
        if running := [task for _, task in self._started.runtime.attempts.values()]:
            await asyncio.wait(running)
        await asyncio.sleep(_LINGER_SECONDS)
        await self._started.crews.close(crew)
