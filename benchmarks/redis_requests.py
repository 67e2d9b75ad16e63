"""Counting the requests that a turn makes to Redis. A pipeline is one."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

from redis.asyncio.connection import AbstractConnection
from temporalio import activity

# For a turn in a new session.
MOST_REQUESTS = 25

_is_sender: ContextVar[bool] = ContextVar("is_sender", default=False)


async def requests_of(turn: Callable[[], Awaitable[Any]]) -> int:
    """Those of its sender and of the activities in this process, without the workers' periodic chores."""
    count, send = 0, AbstractConnection.send_packed_command

    async def counted(*args: Any, **kwargs: Any) -> None:
        nonlocal count
        count += _is_sender.get() or activity.in_activity()
        await send(*args, **kwargs)

    token = _is_sender.set(True)
    try:
        with patch.object(AbstractConnection, "send_packed_command", counted):
            await turn()
    finally:
        _is_sender.reset(token)
    return count
