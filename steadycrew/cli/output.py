"""Where a command's words go. Results go to standard output, and all else to standard error."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console

from steadycrew.core.display import inline, printable


class Output:
    """Nothing here is read as markup, and what a terminal would act on is spelt out."""

    def __init__(self, stdout: TextIO, as_json: bool) -> None:
        self.as_json = as_json
        self._stdout = stdout
        self._stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._line_open = False
        self._answered = False
        self.live = self._stdout.isatty() and self._stderr.is_terminal and not as_json

    def result(self, text: str) -> None:
        if not self.as_json:
            self.end_line()
            print(printable(text), file=self._stdout, flush=True)

    def document(self, value: Any) -> None:
        if self.as_json and not self._answered:
            self._answered = True
            self.json_line(value)

    def json_line(self, value: Any) -> None:
        data = value.model_dump(mode="json") if hasattr(value, "model_dump") else value
        print(json.dumps(data), file=self._stdout, flush=True)

    def note(self, text: str, style: str = "dim") -> None:
        self.end_line()
        self._stderr.print(printable(text), style=style)

    def stream(self, text: str, *, visible: bool) -> None:
        """An agent's working is dim, as the lines of events are, so a bar sets its lines apart from those."""
        if not text:
            return
        shown = printable(text)
        if not visible:
            shown = "│ " * (not self._line_open) + re.sub(r"\n(?!\Z)", "\n│ ", shown)
        self._stderr.print(shown, style=None if visible else "dim", end="")
        self._line_open = not text.endswith("\n")

    def prompt(self, text: str) -> None:
        self.end_line()
        self._stderr.print(printable(text), style="bold", end="")

    def progress(self, text: str) -> None:
        self._stderr.file.write(f"\r{printable(text)}")
        self._stderr.file.flush()
        self._line_open = True

    def end_line(self) -> None:
        if self._line_open:
            self._line_open = False
            self._stderr.print()

    def table(
        self, headings: Sequence[str], rows: Sequence[Sequence[object]], empty: str, cursor: str | None = None
    ) -> None:
        """Never wrapped or cut, so that an id can be copied."""
        if self.as_json:
            return
        if not rows:
            self.result(empty)
            return
        cells = [list(headings), *map(_cells, rows)]
        widths = [max(cell_len(row[column]) for row in cells) for column in range(len(headings))]
        for row in cells:
            self.result(
                "  ".join(
                    cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
                ).rstrip()
            )
        if cursor:
            self.note(f"There are more. Add: --cursor '{cursor}'")


def _cells(row: Sequence[object]) -> list[str]:
    """Two spaces part the columns, so only the last cell may keep a run of them."""
    *others, last = ("-" if one is None else str(one) for one in row)
    return [*(inline(" ".join(cell.split())) for cell in others), inline(" ".join(last.splitlines()))]
