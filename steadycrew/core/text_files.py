"""Read text files as editors save them, and explain the ones that can't be read."""

from __future__ import annotations

import codecs
import contextlib
import stat
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from steadycrew.core.errors import CrewError

# Byte-order marks. UTF-32 is tried first, because its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32-LE"),
    (codecs.BOM_UTF32_BE, "UTF-32-BE"),
    (codecs.BOM_UTF16_LE, "UTF-16-LE"),
    (codecs.BOM_UTF16_BE, "UTF-16-BE"),
    (codecs.BOM_UTF8, "UTF-8"),
)
_REMEDY = "Save it as UTF-8 text."

_wanted: ContextVar[set[Path] | None] = ContextVar("steadycrew_wanted_files", default=None)


@contextlib.contextmanager
def collecting_wanted(paths: set[Path]) -> Iterator[None]:
    """Add to `paths` each file that the block reads or looks for, so that `--reload` knows what to watch."""
    token = _wanted.set(paths)
    try:
        yield
    finally:
        _wanted.reset(token)


def wanted(path: Path) -> Path:
    """Note that this path matters to the crew that is being loaded, even if nothing is there. Returns it."""
    if (paths := _wanted.get()) is not None:
        paths.add(path.absolute())
    return path


def decode_text(data: bytes, name: str) -> str:
    """Decode UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Line ends become LF.

    Other encodings are refused, because a wrong guess would silently garble a prompt.
    """
    mark, encoding = next((pair for pair in _MARKS if data.startswith(pair[0])), (b"", "UTF-8"))
    body = data[len(mark) :]
    if not mark and b"\0" in body:
        raise CrewError(
            f"{name}: holds NUL bytes, so it is a binary file or UTF-16 with no byte-order mark. {_REMEDY}"
        )
    try:
        text = _with_lf(body.decode(encoding))
    except UnicodeDecodeError as error:
        line = _with_lf(body[: error.start].decode(encoding, "replace")).count("\n") + 1
        cause = "The file is damaged or cut short" if mark else "It may be Latin-1, Windows-1252 or GBK"
        raise CrewError(
            f"{name}:{line}: byte 0x{body[error.start]:02x} is not valid {encoding}. {cause}. {_REMEDY}"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise CrewError(f"{name}:{line}: holds a NUL character, so it is a binary file. {_REMEDY}")
    return text


def read_text(path: Path, limit: int) -> str:
    """Read and decode a file of at most `limit` bytes."""
    return decode_text(read_bytes(wanted(path), limit, str(path)), str(path))


def read_bytes(path: Path, limit: int, name: str) -> bytes:
    """Read an ordinary file of at most `limit` bytes, calling it `name` in errors."""
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise CrewError(f"{name}: is a folder. Name a file inside it.")
        # Opening a pipe would block for ever.
        if not stat.S_ISREG(mode):
            raise CrewError(f"{name}: is a pipe, socket or device. Name an ordinary file.")
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise CrewError(f"{name}: no such file. Create it, or correct the path.") from None
    except OSError as error:
        raise CrewError(
            f"{name}: can't be read ({error.strerror}). Check the path and its permissions."
        ) from None
    except ValueError:
        raise CrewError(f"{name!r}: is not a valid file name. Correct the path.") from None
    if len(data) > limit:
        raise CrewError(f"{name}: is larger than the limit of {limit:,} bytes. Shorten or split it.")
    return data


def _with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
