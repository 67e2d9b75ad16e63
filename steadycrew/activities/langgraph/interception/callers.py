"""Running a nested tool where its caller is, while the policy and the journal run on the worker's loop.

The tool may use what belongs to its caller's thread or event loop: a SQLite connection, a lock that the
caller holds, an HTTP session.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import queue
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from steadycrew.crew.code.calling import call_without_exiting

T = TypeVar("T")


class CallingThread:
    """A thread that has made a synchronous call. It runs the tool's code while it waits for the result."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()

    async def run(self, code: Callable[[], Any]) -> Any:
        result: Future[Any] = Future()
        self._jobs.put(
            (functools.partial(contextvars.copy_context().run, call_without_exiting, code), result)
        )
        return await asyncio.wrap_future(result)

    def wait_for(self, call: Future[T]) -> T:
        call.add_done_callback(lambda _: self._jobs.put(None))
        while job := self._jobs.get():
            code, result = job
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(code())
                except BaseException as error:
                    result.set_exception(error)
        return call.result()


class CallingLoop:
    """The event loop of an asynchronous call. After `asyncio.run` in a tool, it isn't the worker's."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    async def run(self, code: Callable[[], Awaitable[Any]]) -> Any:
        async def call() -> Any:
            return await code()

        if asyncio.get_running_loop() is self._loop:
            return await call()
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(), self._loop))


Caller = CallingThread | CallingLoop
