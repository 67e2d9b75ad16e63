"""A command's output. Results go to standard output, and everything else to standard error."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console

from steadycrew.core.display import inline, printable


class Output:
    """A command gives its result both ways, to `result` or `table` and to `document`. `--json` picks one.

    Much of the text comes from models, tools and users. So none is read as markup, and control characters
    are escaped.
    """

    def __init__(self, stdout: TextIO, as_json: bool) -> None:
        self.as_json = as_json
        self._stdout = stdout
        self._stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        # Whether the cursor is in the middle of a line of standard error.
        self._line_open = False
        self._has_document = False
        # The prompt at which a line is being typed, if any.
        self._open_prompt: str | None = None
        # Whether a person is watching, so that text can be streamed as it arrives.
        self.live = self._stdout.isatty() and self._stderr.is_terminal and not as_json

    def result(self, text: str) -> None:
        if not self.as_json:
            self.end_line()
            print(printable(text), file=self._stdout, flush=True)

    def file(self, text: str) -> None:
        """Like `result`, for what is meant to be saved. It is UTF-8 whatever the locale, as our files are."""
        if not self.as_json:
            self._stdout.buffer.write(printable(text).encode())
            self._stdout.flush()

    def document(self, value: Any) -> None:
        """Print the result for `--json`. Only the first counts, so the output is always one document."""
        if self.as_json and not self._has_document:
            self._has_document = True
            self.json_line(value)

    def json_line(self, value: Any) -> None:
        data = value.model_dump(mode="json") if hasattr(value, "model_dump") else value
        print(json.dumps(data), file=self._stdout, flush=True)

    def note(self, text: str, style: str = "dim") -> None:
        self.end_line()
        self._stderr.print(printable(text), style=style)

    def stream(self, text: str, *, visible: bool) -> None:
        """Print a piece of a model's text. It is `visible` if it is part of the reply to the user.

        Other text is an agent's working. That is dim, like our own notes, so each of its lines starts with
        a bar to tell the two apart.
        """
        if not text:
            return
        shown = printable(text)
        if not visible:
            shown = re.sub(r"\n(?!\Z)", "\n│ ", shown)
            if not self._line_open:
                shown = f"│ {shown}"
        self._stderr.print(shown, style=None if visible else "dim", end="")
        self._line_open = not text.endswith("\n")

    def prompt(self, text: str) -> None:
        self.end_line()
        self._stderr.print(printable(text), style="bold", end="")

    @contextlib.contextmanager
    def prompting(self, text: str) -> Iterator[None]:
        """Show a prompt, for a block that reads the answer."""
        self.prompt(text)
        self._open_prompt = text
        try:
            yield
        finally:
            self._open_prompt = None

    def interject(self, *notes: tuple[str, str]) -> None:
        """Print notes, each with its style, that may come while a prompt is open. That is shown again."""
        self._line_open |= self._open_prompt is not None
        for text, style in notes:
            self.note(text, style)
        if self._open_prompt is not None:
            self.prompt(self._open_prompt)

    def progress(self, text: str) -> None:
        """Overwrite the current line."""
        self._stderr.file.write(f"\r{printable(text)}")
        self._stderr.file.flush()
        self._line_open = True

    def end_line(self) -> None:
        if self._line_open:
            self._line_open = False
            self._stderr.print()

    def table(
        self,
        headings: Sequence[str],
        rows: Sequence[Sequence[object]],
        empty: str,
        cursor: str | None = None,
        *,
        optional: Sequence[str] = (),
    ) -> None:
        """Print the rows, or `empty` if there are none. No cell is wrapped or cut, so ids can be copied.

        A column that is `optional` is left out if it has no value in any row.
        """
        if self.as_json:
            return
        if not rows:
            self.result(empty)
            return
        kept = [
            heading not in optional or any(row[column] for row in rows)
            for column, heading in enumerate(headings)
        ]
        cells = [_cells([*compress(row, kept)]) for row in (headings, *rows)]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            padded = [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
            self.result("  ".join(padded).rstrip())
        if cursor:
            self.note(f"There are more. Add: --cursor '{cursor}'")


def _cells(row: Sequence[object]) -> list[str]:
    """The row's cells, each on one line.

    Two spaces separate the columns. So runs of spaces are collapsed in every cell but the last, where they
    can't be mistaken for the start of another column.
    """
    *others, last = ("-" if one is None else str(one) for one in row)
    return [*(inline(" ".join(cell.split())) for cell in others), inline(" ".join(last.splitlines()))]
