"""The ways in which a step stops short of a result, to be run again later.

Our own code raises these, however deep in a step it is. Raised by a tool, one would be the tool's error.
"""

from __future__ import annotations

import random

from steadycrew.core.settings.sections import Retry
from steadycrew.core.wire.results import Awaited, Postponed

_LONGEST_BACKOFF = 3600.0


class Postponement(Exception):
    """No failure: the step starts over, and finds in the journal what it has already done."""


class WorkflowWait(Postponement):
    """The activity ends with `result`, and the workflow waits, holding no worker."""

    def __init__(self, result: Postponed) -> None:
        self.result = result


class WaitForAny(WorkflowWait):
    """Wait until one of these approvals, questions, events or sleeps has ended."""

    def __init__(self, awaited: list[Awaited]) -> None:
        super().__init__(Postponed(awaited=awaited))
        self.awaited = awaited


class WaitForTimer(WorkflowWait):
    def __init__(self, seconds: float) -> None:
        super().__init__(Postponed(seconds=seconds))
        self.seconds = seconds


class RetryLater(Postponement):
    """Temporal retries the activity after `seconds`, and shows `reason` in its UI."""

    def __init__(self, reason: str, seconds: float) -> None:
        self.reason = reason
        self.seconds = seconds


class RetryElsewhere(RetryLater):
    """This worker can't run the step, and another may."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, 0.05)


class Abandoned(BaseException):
    """Ends users' code that must make no more calls, even if it catches every `Exception`."""


def backoff_seconds(retry: Retry, failures: int, asked_for: float | None = None) -> float:
    """How long to wait after that many failures. Jitter never shortens a wait that a provider asked for."""
    if asked_for is not None:
        return min(asked_for * (random.uniform(1, 1.1) if retry.jitter else 1), _LONGEST_BACKOFF)
    seconds = min(retry.initial_interval * retry.backoff_factor ** min(failures - 1, 100), retry.max_interval)
    return seconds * (random.uniform(0.8, 1.2) if retry.jitter else 1)
