"""read_file and write_file, confined to one folder."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path

from langchain_core.tools import BaseTool, StructuredTool, ToolException

from steadycrew.core.errors import CrewError
from steadycrew.core.settings.builtin_tools import BuiltinSettings
from steadycrew.core.text_files import decode_text, read_bytes


def read_file_tool(root: Path, settings: BuiltinSettings) -> BaseTool:
    def read_file(path: str) -> str:
        """Read a text file.

        Args:
            path: The file's path, relative to the working folder.
        """
        try:
            return decode_text(read_bytes(_confine(root, path), settings.max_file_bytes, path), path)
        except CrewError as error:
            raise ToolException(error.message) from None

    return StructuredTool.from_function(read_file, parse_docstring=True)


def write_file_tool(root: Path, settings: BuiltinSettings) -> BaseTool:
    def write_file(path: str, content: str) -> str:
        """Create a text file, or replace all of its content. Missing folders are created.

        Args:
            path: The file's path, relative to the working folder.
            content: The whole text of the file.
        """
        target = _confine(root, path)
        data = content.encode(errors="replace")
        if len(data) > settings.max_file_bytes:
            raise ToolException(
                f"{path}: {len(data):,} bytes is over the limit of {settings.max_file_bytes:,}. Write less."
            )
        try:
            if target == root.resolve() or target.is_dir() or path.endswith("/"):
                raise ToolException(f"{path}: is a folder. Name a file inside it.")
            _replace(target, data)
        except OSError as error:
            raise ToolException(f"{path}: can't be written ({error.strerror}). Use another path.") from None
        return f"Wrote {len(data):,} bytes to {path}."

    return StructuredTool.from_function(write_file, parse_docstring=True)


def _confine(root: Path, path: str) -> Path:
    """Resolve `path` and its links. Raises unless it stays inside `root` and no part of it is hidden."""
    given = Path(path)
    if not path.strip() or "\0" in path or given.anchor:
        raise ToolException(f"{path!r} is refused. Give a path relative to the working folder.")
    real_root = Path(os.path.realpath(root))
    target = Path(os.path.realpath(real_root / given))
    # At a link that loops, realpath stops following links and only collapses any ".." in the rest of the
    # path, so its result may still hold a link that leads out. Hence ".." is refused outright, and the
    # result must resolve to itself.
    if ".." in given.parts or not target.is_relative_to(real_root) or os.path.realpath(target) != str(target):
        raise ToolException(f'{path}: only files inside the working folder can be used, and without "..".')
    if any(part.startswith(".") for part in given.parts + target.relative_to(real_root).parts):
        raise ToolException(f"{path}: files and folders whose names start with a dot can't be used.")
    return target


def _replace(target: Path, data: bytes) -> None:
    """Write beside the target and rename, so that a killed worker never leaves half a file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
