"""read_attachment, which gives an agent a file that was sent to its session."""

from __future__ import annotations

import asyncio
import base64
import re
from typing import Any

from langchain_core.tools import StructuredTool, ToolException

from steadycrew.authoring.attachments import AttachedFile, Attachments
from steadycrew.authoring.builtin_tools.file_text import is_pdf, pages_of
from steadycrew.authoring.context import tool_context
from steadycrew.core import limits
from steadycrew.core.attachments.stored import READ_ATTACHMENT
from steadycrew.core.errors import CrewError, GuardrailError, StateLostError

_PDF = "application/pdf"
# Without the types whose content a tool's result would show as text.
_MEDIA = re.compile(r"(image|audio|video)/(?!json|xml|yaml)[\w.-]+")
# Room in a result for its first line. The smallest limit on results is 100.
_HEADING_CHARS = 80
_MOST_LISTED = 30


async def _read_attachment(name: str, part: int = 1, as_file: bool = False) -> Any:
    """Read a file that the user attached in this conversation. A long text comes in parts.

    Args:
        name: The file's name or its id, as its "Attached file" note gives them.
        part: Which part of its text to read, from 1.
        as_file: For a PDF, get the file itself, to see its pictures and scanned pages.
    """
    files = tool_context().attachments
    try:
        file = files.get(name)
        if file is None:
            raise ToolException(await _not_found(files))
        return await _content(file, part, as_file)
    except (GuardrailError, StateLostError) as error:
        raise ToolException(error.message) from None


read_attachment = StructuredTool.from_function(
    coroutine=_read_attachment, name=READ_ATTACHMENT, parse_docstring=True, handle_tool_error=True
)


async def _not_found(files: Attachments) -> str:
    if not files:
        return "No file was attached in this conversation. Ask the user for it."
    listed = ", ".join(f"{file.name} (id {file.id})" for file in list(files)[-_MOST_LISTED:])
    return f"There is no such attachment. Choose from: {await _guarded(files[0], listed)}."


async def _content(file: AttachedFile, part: int, as_file: bool) -> Any:
    data = await file.aread()
    has_signature = data.startswith(b"%PDF-") or (is_pdf(file.name) and b"%PDF-" in data[:1024])
    if as_file and has_signature:
        if file._reader.guard:
            raise ToolException("The crew's guardrails have to check this file's text. Leave out as_file.")
        return await _as_media(file, _PDF, data)
    try:
        # Errors name the file by its id, since no guardrail has checked its name.
        pages = await asyncio.to_thread(pages_of, f"{file.id}.pdf" if has_signature else file.id, data)
    except CrewError as error:
        if has_signature:
            return [error.message, *await _as_media(file, _PDF, data)]
        if _MEDIA.fullmatch(file.mime_type):
            return await _as_media(file, file.mime_type, data)
        if file.mime_type.startswith("text/"):
            raise ToolException(f"This text can't be read. File {error.message}") from None
        raise ToolException(
            f"This file ({file.mime_type}) is no text, PDF, image or sound. Ask for it as one of those."
        ) from None
    if has_signature:
        pages = [f"[Page {n}]\n{page.strip() or '(no text)'}" for n, page in enumerate(pages, 1)]
    # It is checked whole, or the end of a part could cut in two what a guardrail looks for.
    text = await _guarded(file, "\n\n".join(pages))
    parts = _parts(text, file._reader.result_chars - _HEADING_CHARS)
    if not 1 <= part <= len(parts):
        raise ToolException(f"There is no part {part}. Choose from 1 to {len(parts)}.")
    onward = f" Read on with part={part + 1}." if part < len(parts) else ""
    return f"[File {file.id}, part {part} of {len(parts)}.{onward}]\n{parts[part - 1] or '(It is empty.)'}"


async def _guarded(file: AttachedFile, text: str) -> str:
    return await file._reader.guard(text) if file._reader.guard else text


def _parts(text: str, most: int) -> list[str]:
    """Each part ends with a line if one ends in its second half."""
    parts, start = [], 0
    while len(text) - start > most:
        end = text.rfind("\n", start + most // 2, start + most) + 1 or start + most
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]


async def _as_media(file: AttachedFile, mime_type: str, data: bytes) -> list[dict[str, str]]:
    most = limits.TOOL_RESULT_BYTES * 3 // 4  # It goes as base64.
    if len(data) > most:
        raise ToolException(f"This file is too large to show. Ask for one under {most // limits.MB} MB.")
    block = {"type": "file", "base64": base64.b64encode(data).decode(), "mime_type": mime_type}
    return [block | {"filename": await _guarded(file, file.name)}]
