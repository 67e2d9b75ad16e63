"""A file as a content block of a message."""

from __future__ import annotations

import base64
import mimetypes
import re

from steadycrew.core import limits
from steadycrew.core.errors import CrewError, LimitError, UsageError
from steadycrew.core.text_files import decode_text

LABEL_START = "\n\n[Attached file: "
_LABEL = re.compile(re.escape(LABEL_START) + r"(.*)\]\n")


def decoded(data: bytes, name: str) -> str:
    if len(data) > limits.MESSAGE_BYTES:
        raise LimitError(
            f"{name} is over {limits.MESSAGE_BYTES // limits.MB} MB, the limit for a message. Send less."
        )
    try:
        return decode_text(data, name)
    except CrewError as error:
        raise UsageError(error.message) from None


def attachment_block(name: str, data: bytes) -> dict[str, str]:
    """A PDF, an image or a sound goes to the model as it is. Any other file has to be text, as SVG is."""
    mime_type = mimetypes.guess_type(f"./{name}")[0] or ""
    media = mime_type.partition("/")[0]
    if mime_type == "application/pdf":
        encoded = base64.b64encode(data).decode()
        return {"type": "file", "base64": encoded, "mime_type": mime_type, "filename": name}
    if media in ("image", "audio") and "svg" not in mime_type:
        return {"type": media, "base64": base64.b64encode(data).decode(), "mime_type": mime_type}
    return label_block(name, decoded(data, name))


def label_block(name: str, text: str = "") -> dict[str, str]:
    return {"type": "text", "text": f"{LABEL_START}{name}]\n{text}"}


def labelled_file(text: str) -> tuple[str, str] | None:
    """The name and the text that were given to `label_block`, if this is the text of one."""
    found = _LABEL.match(text)
    return (found[1], text[found.end() :]) if found else None
