"""Following a turn's code into other threads, so that its calls there are known to be the turn's."""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import Any

from steadycrew.activities.calls.tool_run import admitted
from steadycrew.activities.langgraph.interception.recorder import origin, started_by
from steadycrew.compat import wrap_method
from steadycrew.crew.code.crew_model import gateway

_THREAD_POOL_METHODS = (
    "apply_async",
    "map",
    "map_async",
    "starmap",
    "starmap_async",
    "imap",
    "imap_unordered",
)


def wrap_threads() -> None:
    for owner, name, wrapper in (
        (ThreadPoolExecutor, "submit", _pool_submit),
        (threading.Thread, "start", _thread_start),
        (Future, "add_done_callback", _passing_context),
        (ThreadPool, "__init__", _for_no_turn),
        *((ThreadPool, name, _passing_context) for name in _THREAD_POOL_METHODS),
    ):
        wrap_method(owner, name, wrapper)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_leave_step)


def _in_this_context(function: Callable[..., Any]) -> Callable[..., Any]:
    context = contextvars.copy_context()
    # A copy for each call, since only one thread at a time can be in a context.
    return lambda *args, **options: context.copy().run(function, *args, **options)


def _pool_submit(original: Callable[..., Any]) -> Callable[..., Any]:
    """A pool's threads don't inherit the caller's context, so their calls would escape the policy."""

    def submit(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **options: Any) -> Any:
        if (recorder := origin()) is None:
            return original(pool, function, *args, **options)
        future = _for_no_turn(original)(pool, _in_this_context(function), *args, **options)
        recorder.pool_work.add(future)
        future.add_done_callback(recorder.pool_work.discard)
        return future

    return submit


def _for_no_turn(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that starts a pool's threads, which may work for anyone later."""
    return lambda *args, **options: contextvars.Context().run(original, *args, **options)


def _passing_context(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that is given functions for another thread to call."""

    def method(owner: Any, /, *args: Any, **options: Any) -> Any:
        if origin():
            args = (_in_this_context(args[0]), *args[1:]) if args else ()
            for name in options.keys() & {"fn", "func", "callback", "error_callback"}:
                options[name] = options[name] and _in_this_context(options[name])
        return original(owner, *args, **options)

    return method


def _thread_start(original: Callable[..., Any]) -> Callable[..., Any]:
    """A bare thread may go on to serve other turns, so it is only told which step started it."""

    def start(thread: threading.Thread) -> None:
        if recorder := origin():
            run, call = thread.run, admitted.get()

            def marked() -> None:
                started_by.set(recorder)
                # A tool's own `run` may start its body in a thread, to give that a time limit.
                admitted.set(call if call and not call.has_begun else None)
                run()

            setattr(thread, "run", marked)  # noqa: B010
        original(thread)

    return start


def _leave_step() -> None:
    """A forked process has no event loop to record its calls on, so it counts as a bare thread."""
    started_by.set(origin())
    gateway.set(None)
