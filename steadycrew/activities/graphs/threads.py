"""Running a graph's synchronous calls."""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from steadycrew.crew.calling import guarded


class CallThread(ThreadPoolExecutor):
    """Callers wait in the shared pool, and enough of them would leave it no thread for their calls."""


async def in_own_thread(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    work = functools.partial(contextvars.copy_context().run, guarded, function, *args, **options)
    thread = CallThread(1, "steadycrew-call")
    try:
        return await asyncio.wrap_future(thread.submit(work))
    finally:
        thread.shutdown(wait=False)
