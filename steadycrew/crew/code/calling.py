"""Calling a user's function, which may be synchronous."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from typing import Any


async def call_user_code(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`. A synchronous one runs in a thread, or it would hold up the worker's heartbeats."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await asyncio.to_thread(call_without_exiting, function, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result


def call_without_exiting(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, and turn the exceptions that can't safely leave a thread into a `RuntimeError`.

    An asyncio future refuses to hold `StopIteration`. `SystemExit` and `KeyboardInterrupt` would end the
    worker.
    """
    try:
        return function(*args, **kwargs)
    except (StopIteration, SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(f"the function raised {error!r}") from None


def takes(function: Callable[..., Any], count: int) -> bool:
    """Whether `function` can be called with that many positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True
