"""Reading whatever a tool returned as text and attachments.

The text has a label in the place of each attachment. So whatever shows only text, such as an event, a summary
or a model that takes no images, still says what there was.
"""

from __future__ import annotations

import contextlib
import io
import json
import re
import uuid
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from pydantic import BaseModel

from steadycrew.activities.calls import tool_attachments as attachments
from steadycrew.activities.calls.tool_request import Outcome
from steadycrew.authoring.waits import Wait
from steadycrew.core.base import Json, as_text, attachments_of, changed, jsonable, with_attachments
from steadycrew.core.wire.data import Message

# The methods by which an object gives its own file: FastMCP's helpers, and a picture's for a notebook.
_EXPORTS = ("to_image_content", "to_audio_content", "to_resource_content", "_repr_png_")
_MAY_HOLD_FILES = re.compile(r'base64|mimeType|mime_type|"[A-Za-z0-9+/_-]{200}')
# A long run of base64 in quotes or brackets, as in Markdown's images.
_ENCLOSED_DATA = re.compile(r"""(?<=["'(])(data:[\w.+/-]*;base64,)?[A-Za-z0-9+/]{1000,}+=*(?=["')])""")
_DEEPEST = 100


def outcome_of(name: str, output: Any) -> Outcome:
    if isinstance(output, Wait):
        return Outcome("", wait=output)
    reader, is_message = _Reader(), isinstance(output, ToolMessage)
    try:
        text = reader.read(output.content, as_blocks=True) if is_message else reader.read(output)
    except ValueError as error:
        return Outcome(
            f"{name} ran, but its result can't be passed on: {error}. It must return text, JSON, images or"
            " files.",
            is_error=True,
        )
    return Outcome(text, is_error=is_message and output.status == "error", attachments=reader.found)


def is_result_with_files(message: BaseMessage) -> bool:
    return isinstance(message, ToolMessage) and bool(attachments_of(message.content))


def with_files_of(original: BaseMessage, ours: Message) -> Message:
    """`ours` is `original` as `from_langchain` gives it, with only the text of a tool's result."""
    if not is_result_with_files(original):
        return ours
    outcome = outcome_of(original.name or "The tool", original)
    return changed(ours, content=with_attachments(outcome.text, outcome.attachments))


class _Label(str):
    """Stands where a file was."""


class _Reader:
    def __init__(self) -> None:
        self.found: list[Json] = []
        self._labels = 0

    def read(self, output: Any, *, as_blocks: bool = False) -> str:
        """A list of content blocks becomes lines of text. Any other list is data, and becomes JSON."""
        if isinstance(output, str):
            return self._read_text(output)
        parts = list(output) if isinstance(output, list | tuple) else [output]
        values = [self._link(part) or self._without_files(part) for part in parts]
        if not isinstance(output, list | tuple):
            return as_text(jsonable(values[0]))
        are_all_text = bool(values) and all(map(_is_text_block, values))
        if as_blocks or are_all_text or any(isinstance(value, _Label) for value in values):
            return "\n".join(self._line(value) for value in values)
        return as_text(jsonable(values))

    def _line(self, value: Any) -> str:
        if _is_text_block(value):
            return self._read_text(value["text"])
        return as_text(jsonable(value))

    def _read_text(self, text: str) -> str:
        """Text stays as it is, unless it is a file or has files in it."""
        if attachment := attachments.from_text(text):
            return str(jsonable(self._label(attachment)))
        if text.startswith(("[", "{")) and _MAY_HOLD_FILES.search(text):
            before = self._labels
            with contextlib.suppress(ValueError, RecursionError):
                read = self._read_json(text)
                if self._labels > before:
                    return read
        return str(jsonable(self._without_enclosed_files(text)))

    def _read_json(self, text: str) -> str:
        """Numbers pass through as marked strings, since a float would round an amount or drop its zeros."""
        mark = uuid.uuid4().hex
        parsed = json.loads(
            text, parse_float=mark.__add__, parse_constant=mark.__add__, object_pairs_hook=_without_repeats
        )
        return re.sub(rf'"{mark}([^"]*)"|{mark}', r"\1", self.read(parsed))

    def _link(self, part: Any) -> _Label | None:
        """A block that only points to a file. With other fields, or deeper down, it is taken for data."""
        attachment = attachments.from_block(part) if isinstance(part, dict) else None
        return (
            self._label(attachment) if attachment and not attachments.other_fields(part, attachment) else None
        )

    def _without_files(self, value: Any, depth: int = 0) -> Any:
        """`value` with a label for each file in it."""
        if depth > _DEEPEST:
            raise ValueError(f"it is nested over {_DEEPEST} deep, or refers to itself")
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, str):
            attachment = attachments.from_text(value)
            return self._label(attachment) if attachment else self._without_enclosed_files(value)
        if isinstance(value, Wait):
            raise ValueError("a Wait has to be the whole result, and not a part of it")
        if isinstance(value, io.BytesIO):
            value = value.getvalue()
        if isinstance(value, bytes | bytearray):
            attachment = attachments.from_bytes(bytes(value))
            return self._label(attachment) if attachment else value
        if isinstance(value, list | tuple):
            return [self._without_files(item, depth + 1) for item in value]
        if not isinstance(value, dict):
            return self._without_files(_exported(value), depth + 1)
        attachment = attachments.from_block(value)
        if attachment and "base64" in attachment:
            label = self._label(attachment)
        elif not attachment and (garbled := attachments.garbled_data(value)):
            self._labels += 1
            attachment = {"base64": garbled}
            label = _Label(f"[A block of type {value['type']} is left out: its data isn't valid base64.]")
        else:
            return {key: self._without_files(item, depth + 1) for key, item in value.items()}
        others = attachments.other_fields(value, attachment)
        return {"attachment": label, **self._without_files(others, depth + 1)} if others else label

    def _without_enclosed_files(self, text: str) -> str:
        return _ENCLOSED_DATA.sub(self._label_or_text, text)

    def _label_or_text(self, found: re.Match[str]) -> str:
        attachment = attachments.from_text(found[0])
        return self._label(attachment) if attachment else found[0]

    def _label(self, attachment: Json) -> _Label:
        self._labels += 1
        if (text := attachments.text_in(attachment)) is not None:
            return _Label(f"[{attachments.description(attachment)}]\n{text}")
        if attachment not in self.found:
            self.found.append(attachment)
        return _Label(
            f"[Attachment {self.found.index(attachment) + 1}: {attachments.description(attachment)}]"
        )


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return fields


def _is_text_block(value: Any) -> bool:
    if not (isinstance(value, dict) and value.get("type") in ("text", "input_text", "text-plain")):
        return False
    return isinstance(value.get("text"), str) and all(
        key == "text" or (key, item) == ("mime_type", "text/plain") or attachments.is_bookkeeping(key, item)
        for key, item in value.items()
    )


def _exported(value: Any) -> Any:
    """An object as its own file, or else as plain data."""
    export = next((name for name in _EXPORTS if hasattr(type(value), name)), None)
    try:
        return (export and getattr(value, export)()) or jsonable(value)
    except ValueError:
        if isinstance(value, BaseModel):  # Pydantic has no JSON for a field that holds a file's bytes.
            return value.model_dump(by_alias=True)
        raise
