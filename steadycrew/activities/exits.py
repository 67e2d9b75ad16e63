"""Keeping `sys.exit` in a turn's code from ending the worker.

asyncio lets `SystemExit` and `KeyboardInterrupt` out of a task and stops its loop, whoever awaits the task.
So tasks that are made for a turn get a wrapper that turns the two into ordinary errors.
"""

from __future__ import annotations

import asyncio
import signal
import traceback
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from steadycrew.crew.code.crew_model import gateway


def contain_exits(loop: asyncio.AbstractEventLoop) -> None:
    if not isinstance(loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(_TaskFactory(loop.get_task_factory()))


def comes_from_signal(error: BaseException) -> bool:
    """The hosting program's own Ctrl-C or SIGTERM handler raises in whatever code happens to be running."""
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    if isinstance(error, KeyboardInterrupt) and signal.default_int_handler in handlers:
        return True
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


class _TaskFactory:
    def __init__(self, earlier: Any) -> None:
        self._earlier = earlier

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, /, **options: Any) -> Any:
        if gateway.get() is not None and asyncio.iscoroutine(work):
            work = _Contained(work)
        if self._earlier:
            return self._earlier(loop, work, **options)
        return asyncio.Task(work, loop=loop, **options)


class _Contained(Coroutine[Any, Any, Any]):
    """Wraps a coroutine. An `async def` wouldn't do: if cancelled before it starts, it never closes it."""

    def __init__(self, work: Coroutine[Any, Any, Any]) -> None:
        self._work = work

    def send(self, value: Any) -> Any:
        return _resume(self._work.send, value)

    def throw(self, *error: Any) -> Any:
        return _resume(self._work.throw, *error)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._work.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _resume(step: Callable[..., Any], *args: Any) -> Any:
    try:
        return step(*args)
    except (SystemExit, KeyboardInterrupt) as error:
        if comes_from_signal(error):
            raise
        raise RuntimeError(f"the code raised {error!r}").with_traceback(error.__traceback__) from None
