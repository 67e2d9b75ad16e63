"""How much work a worker takes on. What it leaves waits in Temporal, where any worker can take it."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import defaultdict
from weakref import WeakSet

_SAMPLE_SECONDS = 0.025
# The weight of the newest sample in `lag`.
_SMOOTHING = 0.25
# While the loop lags by more than this, no further step is taken.
_STEP_LAG_SECONDS = 0.02
# This many are taken whatever the lag, so that a worker on a starved machine still gets on.
_FEW_STEPS = 10


class Capacity:
    """No fixed number suits both tools that only wait and models that stream. The event loop's lag does."""

    def __init__(self, max_steps: int) -> None:
        # For each crew.
        self.max_steps = max_steps
        # How many seconds a callback has lately had to wait for the event loop.
        self.lag = 0.0
        self.is_draining = False
        # They are weak, since the SDK may drop a slot without giving it back as it stops.
        self._holders: defaultdict[str, WeakSet[object]] = defaultdict(WeakSet)
        # The SDK calls from threads of its own.
        self._lock = threading.Lock()
        self._measuring = asyncio.create_task(self._measure())

    def close(self) -> None:
        self._measuring.cancel()

    def take_place(self, crew: str, holder: object) -> bool:
        """If there is room. A holder is a quick start, or the SDK's slot for a regular activity."""
        with self._lock:
            taken = len(self._holders[crew])
            has_room = taken < self.max_steps and (taken < _FEW_STEPS or self.lag < _STEP_LAG_SECONDS)
            if has_room:
                self._holders[crew].add(holder)
            return has_room

    def free_place(self, crew: str, holder: object) -> None:
        with self._lock:
            self._holders[crew].discard(holder)

    async def _measure(self) -> None:
        while True:
            due = time.monotonic() + _SAMPLE_SECONDS
            await asyncio.sleep(_SAMPLE_SECONDS)
            self.lag += _SMOOTHING * (time.monotonic() - due - self.lag)
