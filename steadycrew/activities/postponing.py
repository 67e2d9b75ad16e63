"""The ways in which a step stops short of a result, and runs again later."""

from __future__ import annotations

import random

from steadycrew.core.settings.sections import Retry
from steadycrew.core.wire.protocol import Ask

_LONGEST_PAUSE = 3600.0


class Detour(Exception):
    pass


class Asking(Detour):
    """Run the step again once a person has decided one of these."""

    def __init__(self, asks: list[Ask]) -> None:
        self.asks = asks


class Waiting(Detour):
    """Run the step again after a timer in the workflow."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class Again(Detour):
    """Have Temporal retry the activity."""

    def __init__(self, reason: str, seconds: float) -> None:
        self.reason = reason
        self.seconds = seconds


class Elsewhere(Again):
    """Have another worker run the step. It counts as no failure."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, 0.05)


class Abandoned(BaseException):
    """Ends code that must make no more calls, even if it catches every `Exception`."""


def pause(retry: Retry, failures: int, asked_for: float | None = None) -> float:
    """How long to wait after that many failures. Jitter never shortens what a provider asked for."""
    if asked_for is not None:
        return min(asked_for * (random.uniform(1, 1.1) if retry.jitter else 1), _LONGEST_PAUSE)
    seconds = min(retry.initial_interval * retry.backoff_factor ** min(failures - 1, 100), retry.max_interval)
    return seconds * (random.uniform(0.8, 1.2) if retry.jitter else 1)
