"""Attachments that are stored beside a message, which then holds only a label for each."""

from __future__ import annotations

import hashlib
import mimetypes
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from steadycrew.core import limits
from steadycrew.core.attachments.inline import attachment_block, label_block
from steadycrew.core.base import Content, Json, changed, valid_text
from steadycrew.core.display import CONTROLS
from steadycrew.core.errors import CrewError, LimitError, UsageError
from steadycrew.core.text_files import read_bytes
from steadycrew.core.wire.stored import AttachmentInfo

READ_ATTACHMENT = "read_attachment"
UNKNOWN_TYPE = "application/octet-stream"
_MIME_TYPE = re.compile(r"[a-z0-9][a-z0-9.+_-]{0,60}/[a-z0-9][a-z0-9.+_-]{0,120}")
_FORMS = "Give a list of paths, (name, bytes) pairs or Attachment objects."


@dataclass(frozen=True)
class Attachment:
    """A file. By default its `mime_type` follows from the ending of its name.

    With `inline` the message holds its content too, so it goes out in every model request. None means that
    it does so only if the crew has no `read_attachment`, and a model can take such a file.
    """

    name: str
    data: bytes = field(repr=False)
    mime_type: str | None = None
    inline: bool | None = False


Attachable = Attachment | str | os.PathLike[str] | tuple[str, bytes]


class Upload(NamedTuple):
    """An attachment that has been checked."""

    info: AttachmentInfo
    data: bytes
    # The content blocks that show it to a model, if it is inline.
    blocks: Sequence[Json] = ()


def uploads_of(given: Iterable[Attachable], *, crew_can_read: bool = True) -> list[Upload]:
    """This reads and hashes the files, so call it in a thread. One that is given twice counts once."""
    if isinstance(given, str | bytes | dict) or not isinstance(given, Iterable):
        raise UsageError(f"`attachments` can't be a {type(given).__name__}. {_FORMS}")
    if isinstance(given, tuple) and any(isinstance(one, bytes) for one in given):
        raise UsageError(f"`attachments` is one pair, and not a list of them. {_FORMS}")
    uploads: dict[str, Upload] = {}
    size = 0
    for one in given:
        upload = _upload(_as_attachment(one), crew_can_read)
        size += 0 if upload.info.id in uploads else upload.info.size
        uploads.setdefault(upload.info.id, upload)
        if size > limits.ATTACHMENTS_BYTES or len(uploads) > limits.SESSION_ATTACHMENTS:
            raise LimitError(
                f"{upload.info.name} takes the message over its limit of"
                f" {limits.ATTACHMENTS_BYTES // limits.MB} MB in {limits.SESSION_ATTACHMENTS:,} attachments."
                " Send fewer, or smaller ones."
            )
    if sum(one.info.size for one in uploads.values() if one.blocks) > limits.INLINE_ATTACHMENTS_BYTES:
        raise LimitError(
            f"A message shows a model at most {limits.INLINE_ATTACHMENTS_BYTES // limits.MB} MB of files."
            " Send fewer, or smaller ones."
        )
    return list(uploads.values())


def _as_attachment(given: Attachable) -> Attachment:
    match given:
        case Attachment():
            return given
        case str() | os.PathLike():
            path = Path(given).expanduser()
            try:
                return Attachment(path.name, read_bytes(path, limits.ATTACHMENTS_BYTES, str(path)))
            except CrewError as error:
                is_large = os.path.isfile(path) and os.path.getsize(path) > limits.ATTACHMENTS_BYTES
                raise (LimitError if is_large else UsageError)(error.message) from None
        case (name, data):
            return Attachment(name, data)
    raise UsageError(f"An attachment can't be a {type(given).__name__}. {_FORMS}")


def _upload(file: Attachment, crew_can_read: bool) -> Upload:
    if not isinstance(file.name, str) or not file.name:
        raise UsageError(f"An attachment's name must be text, and not empty; got {file.name!r:.80}.")
    if len(file.name) > limits.FILE_NAME_CHARS:
        raise LimitError(
            f"The name {file.name!r:.80}… is over {limits.FILE_NAME_CHARS} characters. Shorten it."
        )
    name = plain_name(file.name)
    if not isinstance(file.data, bytes | bytearray | memoryview):
        raise UsageError(
            f"The content of {name} must be bytes, not {type(file.data).__name__}. Encode or read it first."
        )
    data = bytes(file.data)
    sha256 = hashlib.sha256(data).hexdigest()
    info = AttachmentInfo(
        name=name, mime_type=_mime_type(name, file.mime_type), size=len(data), sha256=sha256
    )
    if file.inline or (file.inline is None and not crew_can_read):
        try:
            return Upload(changed(info, inline=True), data, _shown(name, data))
        except UsageError:
            if file.inline:
                raise UsageError(
                    f"{name} can't be shown to a model, as it is no PDF, image, sound or UTF-8 text. Save a"
                    ' document as PDF, and a spreadsheet as "CSV UTF-8", or send it without `inline`.'
                ) from None
    return Upload(info, data)


def plain_name(name: str) -> str:
    """One line that is no path, so that it can't pass for other text, or lead a tool out of a folder."""
    words = CONTROLS.sub(" ", unicodedata.normalize("NFC", valid_text(name))).split()
    line = re.sub(r"[/\\]", "_", " ".join(words))
    return line if line.strip(".") else f"unnamed{line}"


def _mime_type(name: str, given: object) -> str:
    if given is None:
        guessed, compression = mimetypes.guess_type(f"./{name}")
        return guessed if guessed and not compression else UNKNOWN_TYPE
    mime_type = str(given).partition(";")[0].strip().lower()
    if not _MIME_TYPE.fullmatch(mime_type):
        raise UsageError(f"The mime_type of {name} must look like text/csv; got {given!r:.80}.")
    return mime_type


def _shown(name: str, data: bytes) -> list[Json]:
    block = attachment_block(name, data)
    # Models take no name with an image or a sound, and the conversation is to show it.
    return [label_block(name), block] if block["type"] in ("image", "audio") else [block]


def _label(info: AttachmentInfo) -> Json:
    facts = f"{info.mime_type}, {info.size:,} bytes, id {info.id}"
    return label_block(info.name, f"({facts}. It is stored, and its content is not in this message.)")


def with_labels(content: Content, files: Sequence[AttachmentInfo]) -> Content:
    """Text stays text, since that is what a graph's own code mostly expects of a message."""
    labels = [*map(_label, files)]
    return content + "".join(one["text"] for one in labels) if isinstance(content, str) else content + labels


def with_uploads(content: Content, uploads: Sequence[Upload]) -> Content:
    if shown := [block for one in uploads for block in one.blocks]:
        typed = [{"type": "text", "text": content}] if isinstance(content, str) and content else content
        content = [*typed, *shown]
    return with_labels(content, [one.info for one in uploads if not one.blocks])


def without_labels(content: Content, files: Sequence[AttachmentInfo]) -> Content:
    """A label that a guardrail has changed stays."""
    if isinstance(content, str):
        for info in files:
            content = content.replace(_label(info)["text"], "")
        return content
    blocks = [one | {"text": without_labels(one["text"], files)} if _is_text(one) else one for one in content]
    return [one for one in blocks if not _is_text(one) or one["text"]]


def _is_text(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") == "text" and isinstance(block.get("text"), str)


def find(files: Sequence[AttachmentInfo], name: str) -> AttachmentInfo | None:
    """The file with that id, or else the newest with that name."""
    plain = plain_name(name)
    found = [one for one in files if one.id == name] or [one for one in files if one.name == plain]
    return found[-1] if found else None
