"""What every command runs inside: logging, signals, errors as messages, and exit codes."""

from __future__ import annotations

import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TextIO

from steadycrew.core.errors import CrewError, SteadycrewError, UsageError

if TYPE_CHECKING:
    from steadycrew.cli.output import Output
    from steadycrew.client.client import Client

# The exit codes.
DONE = 0
FAILED = 1
BAD_USAGE = 2
WAITING = 3  # The turn waits for a person, an event or the end of a sleep.


class StopSignal:
    """Which signal has asked this process to stop, if any. The command itself sees only a cancel."""

    received: int | None = None


def execute(
    command: Callable[[Output], Awaitable[int | None]], as_json: bool, *, log_level: str = "ERROR"
) -> NoReturn:
    """Run the command, and exit with the code that it returns. None counts as `DONE`."""
    import asyncio

    from steadycrew.worker.garbage import collect_less_often

    collect_less_often()  # Before the imports, which it slows too.

    from steadycrew.cli.logs import configure_logging
    from steadycrew.cli.output import Output
    from steadycrew.cli.terminal import is_scripted

    is_scripted()
    # Standard output is for the result alone, but a crew's code, its subprocesses and Temporal's core may
    # all print. So keep a private copy of the real one, and send everything else to standard error.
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
        except SystemExit as error:  # A callback that a crew's code put on the loop has called `sys.exit`.
            output.note(f"Ignored {error!r}, which a callback raised.", "yellow")
    _exit(running.result(), stdout)


def with_client(command: Callable[[Client, Output], Awaitable[int | None]], as_json: bool) -> NoReturn:
    """Like `execute`, for a command that needs a connected client."""

    async def connected(output: Output) -> int | None:
        from steadycrew.client.client import Client

        async with await Client.connect() as client:
            return await command(client, output)

    execute(connected, as_json)


async def _guarded(command: Callable[[Output], Awaitable[int | None]], output: Output) -> int:
    """Run the command, turning signals into a cancel, and our errors into a message and an exit code."""
    import asyncio
    import signal

    from steadycrew.core.wire.data import ErrorInfo
    from steadycrew.crew.file.environment import load_env_file

    task = asyncio.current_task()

    def stop(number: int) -> None:
        if StopSignal.received is not None and number == signal.SIGINT:
            os._exit(FAILED)  # Ctrl-C during the clean-up means that the user won't wait for it.
        if StopSignal.received is None and task:
            StopSignal.received = number
            task.cancel()

    if sys.platform != "win32":
        for number in (signal.SIGINT, signal.SIGTERM):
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


def _exit(code: int, stdout: TextIO) -> NoReturn:
    """Run the exit handlers and exit. A normal exit would wait for a tool's thread that never returns."""
    import atexit
    import contextlib

    atexit._run_exitfuncs()
    for stream in (stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)
