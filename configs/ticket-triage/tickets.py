"""Reading a CSV file of tickets whole. Where a row could mean two things, the file is refused at its line."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from steadycrew.core.text_files import decode_text, read_bytes
from steadycrew.errors import CrewError, UsageError

_MAX_BYTES = 100_000_000
_SEPARATORS = ",;\t|"
# An export may begin with a title, or with Excel's "sep=;".
_LINES_ABOVE_HEADER = 20


class Row(NamedTuple):
    line: int
    cells: list[str]
    # The row as the file has it.
    written: str


def read_csv(path: Path, column: str) -> list[dict[str, str]]:
    """The `id` and the `text` of each row that holds anything."""
    lines, column = _lines(path), _plain(column)
    start, separator = _find_header(path, lines, column)
    header, *rows = _rows(path, lines, start, separator)
    names = [_plain(cell) for cell in header.cells]
    while not names[-1]:
        names.pop()
    if names.count(column) > 1:
        raise UsageError(f'{path} has two columns "{column}". Rename one.')
    position, tickets = names.index(column), []
    # Files that were joined together have the header more than once.
    for number, row in enumerate((row for row in rows if row.cells != header.cells), 1):
        cells = dict(zip(names, row.cells, strict=False))
        if column not in cells:
            raise UsageError(
                f'{path}: line {row.line} ends before the column "{column}". If it goes on from the line'
                " above, put that whole text in double quotes. Otherwise complete the line, or remove it."
            )
        overflows = any(row.cells[len(names) :])
        if names in ([column], ["id", column]):
            if overflows:  # There is no other column that the rest of the line could belong to.
                cells[column] = row.written.split(separator, position)[-1].strip()
        # Even an empty extra cell may be the last column's, pushed along by a separator in the text.
        elif overflows or len(row.cells) > len(header.cells):
            raise UsageError(
                f"{path}: line {row.line} has more cells than the header's {len(names)}. Put a text that"
                f" has {separator!r} in double quotes, or give the extra column a name."
            )
        elif _goes_on(row, position, separator) and not _goes_on(header, position, separator):
            raise UsageError(
                f"{path}: on line {row.line}, the text seems to go on past a {separator!r}. Put it in double"
                f" quotes, or else remove the space after that {separator!r}."
            )
        tickets.append({"id": cells.get("id") or f"row {number}", "text": cells[column]})
    return tickets


def _goes_on(row: Row, position: int, separator: str) -> bool:
    """Whether the cell at `position` is followed by a separator and a space, as in a sentence."""
    following = next(csv.reader([row.written], delimiter=separator))[position + 1 :]
    return bool(following) and following[0].startswith(" ") and bool(following[0].strip())


def _lines(path: Path) -> list[str]:
    try:
        data = read_bytes(path, _MAX_BYTES, str(path))
        if data.startswith(b"PK\x03\x04"):
            raise UsageError(f'{path} is a workbook or another archive. Save it as "CSV UTF-8".')
        text = decode_text(data, str(path))
    except CrewError as error:
        raise UsageError(error.message) from None
    # A file that was copied from a chat may still have its code fence.
    if text.startswith("```"):
        text = text.rstrip().removesuffix("```")
    return io.StringIO(text).readlines()


def _plain(name: str) -> str:
    return name.strip().casefold()


def _find_header(path: Path, lines: list[str], column: str) -> tuple[int, str]:
    """The index of the first line that has `column` as a cell, and the separator with which it does."""
    seen: list[list[str]] = []
    for index, line in enumerate(lines[: _LINES_ABOVE_HEADER + 1]):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            cells = _filled_cells(line, separator)
            if column in map(_plain, cells):
                _check_titles(path, lines[:index], column, len(cells))
                return index, separator
            seen += [cells] if index == 0 else []
    first = ", ".join(max(seen, key=len, default=[]))
    raise UsageError(
        f'{path} has no column "{column}". Its first line has: {first or "nothing":.200}. Name your column'
        " with --input column=NAME, and separate columns with commas, semicolons, tabs or |."
    )


def _filled_cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
    return [cell for cell in cells if cell.strip()]


def _check_titles(path: Path, above: list[str], column: str, width: int) -> None:
    """If a line above the header could be a header itself, the one that was found may be a ticket."""
    for number, line in enumerate(above, 1):
        cells = max((_filled_cells(line, separator) for separator in _SEPARATORS), key=len)
        if len(cells) >= min(2, width) and not line.startswith(("```", "sep=")):
            raise UsageError(
                f'{path}: line {number} looks like the header, but "{column}" is on line {len(above) + 1}.'
                f" Name one of its columns ({', '.join(cells):.200}) with --input column=NAME, or remove the"
                " lines above the header."
            )


def _rows(path: Path, lines: list[str], start: int, separator: str) -> Iterator[Row]:
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    begins = start
    try:
        for cells in reader:
            ends = start + reader.line_num
            if any(cell.strip() for cell in cells):
                yield Row(begins + 1, [cell.strip() for cell in cells], "".join(lines[begins:ends]))
            begins = ends
    except csv.Error as error:
        raise UsageError(
            f"{path}: the row at line {begins + 1} can't be read ({error}). Look for a quote that isn't"
            ' closed at the very end of its cell. A quote inside a quoted text is written twice, as "".'
            f" A cell can have up to {csv.field_size_limit():,} characters."
        ) from None
