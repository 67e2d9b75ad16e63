"""Keeping what local activities return within the size of one request to Temporal.

The results of a workflow task's local activities all go to Temporal in one request, when that task ends. That
is within ten seconds. Temporal refuses a request over 4 MB, and the same task would then be tried for ever.
So each turn's results are slowed to a rate at which ten seconds' worth still fits.
"""

from __future__ import annotations

import asyncio
import time

_BURST_BYTES = 1_000_000
_BYTES_A_SECOND = 150_000
# What Temporal adds to each result.
_ENVELOPE_BYTES = 400
_TURNS_KEPT = 10_000


class Pacer:
    """A token bucket for each turn. `_full_at` is the time at which a bucket will have filled up again."""

    def __init__(self) -> None:
        self._full_at: dict[str, float] = {}

    def delay(self, turn: str, size: int) -> float:
        """How long a result of that size would have to wait."""
        return self._full_after(turn, size) - time.monotonic() - _BURST_BYTES / _BYTES_A_SECOND

    async def admit(self, turn: str, size: int) -> None:
        delay, full_at = self.delay(turn, size), self._full_after(turn, size)
        self._full_at.pop(turn, None)
        self._full_at[turn] = full_at
        if len(self._full_at) > _TURNS_KEPT:
            del self._full_at[next(iter(self._full_at))]
        if delay > 0:
            await asyncio.sleep(delay)

    def _full_after(self, turn: str, size: int) -> float:
        start = max(self._full_at.get(turn, 0.0), time.monotonic())
        return start + (size + _ENVELOPE_BYTES) / _BYTES_A_SECOND
