"""The tool run_bash. It has no sandbox: a command can do whatever the worker's user can."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from langchain_core.tools import BaseTool, StructuredTool, ToolException

from steadycrew.core.settings.builtin_tools import BuiltinSettings

_DRAIN_SECONDS = 1.0


class _Output(asyncio.SubprocessProtocol):
    """Keeps the first `limit` bytes of a command's output, and counts the rest."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.kept = bytearray()
        self.total = 0
        # Set when the shell exits. Its background processes may still be writing to the pipe.
        self.exited = asyncio.Event()
        # Set when the pipe has closed too, so that no more output can come.
        self.finished = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.kept += data[: self.limit - len(self.kept)]
        self.total += len(data)

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.finished.set()

    def text(self) -> str:
        cut = self.total - len(self.kept)
        return self.kept.decode(errors="replace") + (f"\n[{cut:,} more bytes not shown]" if cut else "")


def run_bash_tool(root: Path, settings: BuiltinSettings) -> BaseTool:
    def run_bash(command: str) -> str:
        """Run a bash command in the working folder, and get its exit code and output.
        It has no standard input, and its background processes end with it.

        Args:
            command: The command line.
        """
        return asyncio.run(run(command))

    async def run(command: str) -> str:
        return await _run(command, root, settings)

    return StructuredTool.from_function(run_bash, coroutine=run, parse_docstring=True)


async def _run(command: str, root: Path, settings: BuiltinSettings) -> str:
    output = _Output(settings.max_output_bytes)
    # Starting takes several passes of the event loop. If it were cancelled midway, asyncio would kill the
    # shell but not the shell's children. So the start is shielded, and `_stop` kills the whole group.
    starting = asyncio.ensure_future(_start(command, root, output))
    try:
        transport = await asyncio.shield(starting)
        async with asyncio.timeout(settings.bash_timeout_seconds):
            await output.exited.wait()
    except TimeoutError:
        raise ToolException(
            f"The command was killed after {settings.bash_timeout_seconds:g} s. Its output:\n{output.text()}"
        ) from None
    finally:
        await _stop(await starting, output)
    return f"Exit code {transport.get_returncode()}\n{output.text()}"


async def _start(command: str, root: Path, output: _Output) -> asyncio.SubprocessTransport:
    try:
        root.mkdir(parents=True, exist_ok=True)
        transport, _ = await asyncio.get_running_loop().subprocess_exec(
            lambda: output,
            *("bash", "--noprofile", "--norc", "-c", command),
            cwd=root,
            # The worker's own environment isn't passed on, since it holds model keys and server passwords.
            env={"PATH": os.environ.get("PATH", os.defpath), "HOME": str(root), "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise ToolException(f"bash could not be started: {error}") from None
    return transport


async def _stop(transport: asyncio.SubprocessTransport, output: _Output) -> None:
    # macOS answers with a permission error for a group that holds only zombies.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(transport.get_pid(), signal.SIGKILL)
    try:
        # A process that left the group may hold the pipe open for ever.
        with suppress(TimeoutError):
            await asyncio.wait_for(output.finished.wait(), _DRAIN_SECONDS)
    finally:
        transport.close()
