"""What every command runs inside: logging, signals, errors as messages, and exit codes."""

from __future__ import annotations

import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from steadycrew.core.errors import CrewError, SteadycrewError, UsageError

if TYPE_CHECKING:
    from steadycrew.cli.output import Output
    from steadycrew.client.client import Client

DONE, FAILED, BAD_USAGE, WAITING = 0, 1, 2, 3


def execute(
    command: Callable[[Output], Awaitable[int | None]], as_json: bool, *, log_level: str = "ERROR"
) -> NoReturn:
    import asyncio

    from steadycrew.cli.logs import configure_logging
    from steadycrew.cli.output import Output

    # What a crew's code, its subprocesses or Temporal's core print must not join the result.
    stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    output = Output(stdout, as_json)
    configure_logging(log_level)
    loop = asyncio.new_event_loop()
    running = loop.create_task(_guarded(command, output))
    while not running.done():
        try:
            loop.run_until_complete(running)
        except SystemExit as error:  # From a callback that a crew's code has put on the loop.
            output.note(f"Ignored {error!r}, which a callback raised.", "yellow")
    _exit(running.result(), stdout)


def with_client(command: Callable[[Client, Output], Awaitable[int | None]], as_json: bool) -> NoReturn:
    async def connected(output: Output) -> int | None:
        from steadycrew.client.client import Client

        async with await Client.connect() as client:
            return await command(client, output)

    execute(connected, as_json)


class Stop:
    """Which signal has asked the command to stop, if any."""

    signal: int | None = None


async def _guarded(command: Callable[[Output], Awaitable[int | None]], output: Output) -> int:
    import asyncio
    import signal

    from steadycrew.core.wire.data import ErrorInfo
    from steadycrew.crew.file.environment import load_env_file

    task = asyncio.current_task()

    def stop(number: int) -> None:
        if Stop.signal is not None and number == signal.SIGINT:
            os._exit(FAILED)
        if Stop.signal is None and task:
            Stop.signal = number
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM) if sys.platform != "win32" else ():
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    try:
        load_env_file(Path.cwd())
        return await command(output) or DONE
    except SteadycrewError as error:
        output.note(
            error.message if isinstance(error, CrewError) else f"{type(error).__name__}: {error.message}",
            "red",
        )
        output.document({"error": ErrorInfo.of(error).model_dump(mode="json")})
        return BAD_USAGE if isinstance(error, UsageError | CrewError) else FAILED
    except (asyncio.CancelledError, BrokenPipeError):
        output.end_line()
        return FAILED


def _exit(code: int, stdout: Any) -> NoReturn:
    """At once, after exit handlers: a tool's thread that never returns must not hold the process."""
    import atexit
    import contextlib

    atexit._run_exitfuncs()
    for stream in (stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)
