"""How much work a worker takes on. What it leaves waits in Temporal, where any worker can take it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator

_SAMPLE_SECONDS = 0.025
# The weight of the newest sample in `lag`.
_SMOOTHING = 0.25
# While the loop lags by more than this, no further step is taken.
_STEP_LAG_SECONDS = 0.02
# This many are taken whatever the lag, so that a worker on a starved machine still gets on.
_FEW_STEPS = 8


class Capacity:
    """No fixed number suits both tools that only wait and models that stream. The event loop's lag does."""

    def __init__(self, max_steps: int) -> None:
        # For each crew.
        self.max_steps = max_steps
        # How many seconds a callback has lately had to wait for the event loop.
        self.lag = 0.0
        self.is_draining = False
        self._steps: Counter[str] = Counter()
        self._places: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(max_steps))
        self._measuring = asyncio.create_task(self._measure())

    def close(self) -> None:
        self._measuring.cancel()

    def has_room(self, crew: str) -> bool:
        steps = self._steps[crew]
        return steps < self.max_steps and (steps < _FEW_STEPS or self.lag < _STEP_LAG_SECONDS)

    @contextlib.asynccontextmanager
    async def place(self, crew: str) -> AsyncIterator[None]:
        """It is free at once, unless a local and a regular activity were both admitted for the last one."""
        async with self._places[crew]:
            self._steps[crew] += 1
            try:
                yield
            finally:
                self._steps[crew] -= 1

    async def _measure(self) -> None:
        while True:
            due = time.monotonic() + _SAMPLE_SECONDS
            await asyncio.sleep(_SAMPLE_SECONDS)
            self.lag += _SMOOTHING * (time.monotonic() - due - self.lag)
