"""The person at the terminal: who they are, and what they type."""

from __future__ import annotations

import asyncio
import contextlib
import getpass
import os
import select
import sys
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prompt_toolkit.key_binding import KeyPress

    from steadycrew.cli.output import Output

# What the chat's line editor has read beyond the end of a message. It too was typed ahead.
keys_read_ahead: list[KeyPress] = []


def login_name() -> str:
    with contextlib.suppress(Exception):  # In a container, the user often has no name.
        return getpass.getuser()
    return "operator"


@cache
def is_scripted() -> bool:
    """Whether the input was written before the command began. `execute` asks first, to fix the answer."""
    return sys.platform == "win32" or not (sys.stdin and sys.stdin.isatty()) or has_line()


def can_edit_lines() -> bool:
    """Whether a person types at a terminal on which a line can be redrawn."""
    return not is_scripted() and sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def drop_typed_input() -> bool:
    """Forget what a person has typed ahead, even half a line. Returns whether there was a whole one."""
    if is_scripted():
        return False
    import termios

    had_line = has_line() or any(key.data in ("\r", "\n") for key in keys_read_ahead)
    keys_read_ahead.clear()
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    return had_line


def has_line() -> bool:
    return bool(select.select([sys.stdin], [], [], 0)[0])


async def ask_for_line(output: Output, prompt: str) -> str | None:
    with output.prompting(prompt):
        line = await read_line()
    if line is None:  # Unlike Enter, Ctrl-D leaves the cursor after the prompt.
        output.note("")
    return line


async def read_line() -> str | None:
    """A line of standard input, or None at its end. Unlike `input`, this can be cancelled."""
    if sys.stdin.isatty() and sys.platform != "win32":
        data = await _read_from_terminal()
    else:
        data = await asyncio.to_thread(sys.stdin.buffer.readline)
    return data.decode(errors="replace").rstrip("\r\n") if data else None


async def _read_from_terminal() -> bytes:
    """Wait without a thread, which would go on reading after a cancel and swallow the next line."""
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(sys.stdin, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sys.stdin)
    return os.read(sys.stdin.fileno(), 65536)  # A terminal hands over one line at a time.
