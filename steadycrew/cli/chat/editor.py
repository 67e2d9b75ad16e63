"""Reading a message with line editing. Its history is kept in memory, and never written to disk."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import get_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.shortcuts import CompleteStyle

from steadycrew.cli import terminal
from steadycrew.cli.output import Output


class LineEditor:
    def __init__(self, output: Output, prompt: str, commands: Sequence[str]) -> None:
        self._output = output
        self._prompt = prompt
        self._keyboard = create_input(sys.stdin)
        # It doesn't ask where the cursor is: a late answer would be typed into an approval's prompt.
        screen = Vt100_Output.from_pty(sys.stderr)
        screen.enable_cpr = False
        self._session = PromptSession[str](
            # With no colour its last space would be skipped, and a script that waits for it would hang.
            [("bold fg:ansidefault", prompt)],
            input=self._keyboard,
            output=screen,
            key_bindings=_keys(),
            completer=WordCompleter(list(commands), sentence=True),
            complete_style=CompleteStyle.READLINE_LIKE,
            enable_suspend=True,
        )

    async def read(self) -> str | None:
        """A message, or None after Ctrl-D."""
        if terminal.has_line() and not terminal.keys_read_ahead:
            return await self._read_typed_ahead()
        self._output.end_line()
        store_typeahead(self._keyboard, terminal.keys_read_ahead)
        try:
            # What is printed meanwhile, such as the news of a reload, goes above the line being typed.
            with patch_stdout(raw=True):
                # The process's own handlers for signals and errors stay in place.
                return await self._session.prompt_async(handle_sigint=False, set_exception_handler=False)
        except EOFError:
            return None
        finally:
            terminal.keys_read_ahead[:] = get_typeahead(self._keyboard)

    async def _read_typed_ahead(self) -> str | None:
        """The terminal has edited this line itself. If it is a Ctrl-D, the editor would never see it."""
        line = await terminal.read_line()
        if line and line.strip():
            self._output.note(self._prompt + line, "bold")
            self._session.history.append_string(line)
        return line


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("c-c")
    def clear_or_stop(event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.reset()
        else:
            signal.raise_signal(signal.SIGINT)

    @keys.add("escape", "enter")
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    return keys
