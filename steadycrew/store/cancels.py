"""Making sure that a task which is cancelled inside redis-py does stop."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def keeping_cancels() -> Iterator[None]:
    """Raise `CancelledError` if the task was cancelled inside this block, even if that was swallowed.

    redis-py sends under `asyncio.wait_for`, which can swallow a cancel before Python 3.12.
    """
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError
