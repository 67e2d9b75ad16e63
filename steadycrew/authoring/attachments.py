"""The files that were sent to a turn's session, as its tools and agents reach them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from steadycrew.core.attachments.stored import find
from steadycrew.core.errors import NotFoundError
from steadycrew.core.wire.stored import AttachmentInfo


@dataclass(frozen=True)
class Reader:
    """What the worker does for a step that reads a file."""

    read: Callable[[AttachmentInfo], Coroutine[Any, Any, bytes]]
    run_blocking: Callable[[Coroutine[Any, Any, bytes]], bytes]
    # For `read_attachment`: the limit on a tool's result, and the input guardrails if there are any.
    result_chars: int
    guard: Callable[[str], Awaitable[str]] | None


class AttachedFile:
    """One file. Its content stays in Redis until it is read."""

    def __init__(self, info: AttachmentInfo, reader: Reader) -> None:
        self.id = info.id
        self.name = info.name
        self.mime_type = info.mime_type
        self.size = info.size
        # The turn that it was last sent with.
        self.turn_id = info.turn_id
        self._info = info
        self._reader = reader

    def read(self) -> bytes:
        """Its content. In async code, use `aread`."""
        return self._reader.run_blocking(self.aread())

    async def aread(self) -> bytes:
        return await self._reader.read(self._info)

    def __repr__(self) -> str:
        return f"<AttachedFile {self.name!r}, {self.mime_type}, {self.size:,} bytes>"


class NoSuchAttachment(NotFoundError, KeyError):
    __str__ = NotFoundError.__str__


class Attachments:
    """The files of this turn and of the session's earlier ones, oldest first.

    Look one up by position, id or name. Of several files with one name, the name gives the newest.
    """

    def __init__(self, files: Iterable[AttachedFile] = ()) -> None:
        self._files: dict[str, AttachedFile] = {}
        for file in files:
            self._files.pop(file.id, None)
            self._files[file.id] = file

    def __iter__(self) -> Iterator[AttachedFile]:
        return iter(self._files.values())

    def __len__(self) -> int:
        return len(self._files)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.get(name) is not None

    def __getitem__(self, name: str | int) -> AttachedFile:
        if isinstance(name, int):
            return list(self)[name]
        if file := self.get(name):
            return file
        raise NoSuchAttachment(f"The session has no attachment {name!r:.80}. Use the name or the id of one.")

    def get(self, name: str) -> AttachedFile | None:
        info = find([file._info for file in self], name)
        return self._files[info.id] if info else None

    def __repr__(self) -> str:
        return f"Attachments({list(self)})"
