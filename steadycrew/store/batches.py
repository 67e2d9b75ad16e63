"""Sending what several coroutines ask of Redis as one request. A request costs far more than a command."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Request(NamedTuple):
    # With their values sealed.
    commands: Sequence[Sequence[Any]]
    has_content: bool
    # The source of the script, if the one command is an EVALSHA.
    script: str | None = None


# Gives, for each request, the answers to its commands.
Send = Callable[[Sequence[Request]], Awaitable[list[list[Any]]]]


class _Batch:
    def __init__(self) -> None:
        self.is_open = True
        self._requests: list[Request] = []
        self._sending: asyncio.Task[list[list[Any]]] | None = None

    async def add(self, request: Request, send: Send) -> list[Any]:
        place = len(self._requests)
        self._requests.append(request)
        self._sending = self._sending or asyncio.create_task(self._close_and(send, self._requests))
        return (await self._sending)[place]

    async def _close_and(self, send: Send, requests: Sequence[Request]) -> list[list[Any]]:
        # The other tasks must first run up to their requests, and an eager task factory starts this at once.
        await asyncio.sleep(0)
        self.close()
        return await send(requests)

    def close(self) -> None:
        self.is_open, self._requests, self._sending = False, [], None


_batch: ContextVar[_Batch | None] = ContextVar("steadycrew_batch", default=None)


@contextmanager
def one_request() -> Iterator[None]:
    """Put this around an `asyncio.gather` of the store's methods, to send the first request of each together.

    A method's later requests go by themselves, as does its first if it awaits something else before that.

    A read sees the writes that come before it in the batch and have its hash tag. No other order holds, since
    a write that Redis refuses is sent again after the others have taken effect.

    If any command fails, the whole batch is sent again, even the writes that succeeded. Each must therefore
    be safe to repeat after those that follow it.
    """
    _batch.set(batch := _Batch())
    try:
        yield
    finally:
        batch.close()


async def submit(request: Request, send: Send) -> list[Any]:
    batch = _batch.get()
    return await batch.add(request, send) if batch and batch.is_open else (await send([request]))[0]
