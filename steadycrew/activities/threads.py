"""Threads for synchronous code. No work ever queues for one, so a thread that hangs holds up nobody."""

from __future__ import annotations

import asyncio
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# A worker with this many hung calls reports itself as starved, and starts no more of a tool that has them.
MOST_HUNG = 200
_SHORTAGE_SECONDS = 30

_pools: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Threads] = weakref.WeakKeyDictionary()


class NoThread(RuntimeError):
    """The system refused a thread, and the work that needed it will never run."""


class Threads(ThreadPoolExecutor):
    """`hung` counts, by tool, the calls that are still running though nobody waits for them any more."""

    def __init__(self) -> None:
        super().__init__(sys.maxsize, thread_name_prefix="steadycrew")
        self.hung: Counter[str] = Counter()
        self._ran_out_at = -float("inf")

    @classmethod
    def of(cls, loop: asyncio.AbstractEventLoop) -> Threads:
        """The loop's pool. It is made the default one, where LangChain and LangGraph run synchronous code."""
        if loop not in _pools:
            _pools[loop] = cls()
            loop.set_default_executor(_pools[loop])
        return _pools[loop]

    def submit(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        # The pool queues the work before it starts a thread, and leaves it queued if that fails. Another
        # thread would run it later, after we had said that it never started. So the work first asks.
        accepted: Future[bool] = Future()
        try:
            future = super().submit(lambda: function(*args, **options) if accepted.result() else None)
        except RuntimeError as error:
            accepted.set_result(False)
            if "shutdown" in str(error):
                raise
            self._ran_out_at = time.monotonic()
            raise NoThread(f"the worker can't start a thread ({error})") from None
        accepted.set_result(True)
        return future

    @property
    def exhausted(self) -> bool:
        """Whether the system has lately refused us a thread."""
        return time.monotonic() - self._ran_out_at < _SHORTAGE_SECONDS

    @property
    def starved(self) -> bool:
        return self.exhausted or self.hung.total() >= MOST_HUNG

    def count_as_hung(self, tool: str, call: asyncio.Future[Any]) -> None:
        self.hung[tool] += 1
        call.add_done_callback(lambda _: self.hung.subtract([tool]))
