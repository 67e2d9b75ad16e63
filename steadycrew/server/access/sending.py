"""A request for a turn, whatever protocol it came by, and what a plain caller may not put in one."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from steadycrew.core import limits
from steadycrew.core.attachments import attachment_block, label_block
from steadycrew.core.base import Content, Json
from steadycrew.core.display import inline
from steadycrew.core.errors import LimitError, UsageError
from steadycrew.core.roles import ROLES
from steadycrew.server.errors import forbidden

# As base64 they are a third larger, and must still fit in a message.
_FILES_BYTES = 23 * limits.MB
_FOR_SERVICES = ("context", "turn_id", "crew_version")
_NOT_THE_USERS = ("system", "developer", "tool", "function")
_OWN_WORDS = "System and tool messages take the role service. Send only the user's and the assistant's."
_MEDIA_FIELDS = {"type", "base64", "mime_type", "filename"}


class Attachment(BaseModel):
    """A PDF, an image, a sound or a text file. The ending of `name` says which."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field(min_length=1, max_length=255)
    base64: str


class NewTurn(BaseModel):
    """The arguments of `Client.send`. From `user_id` on, they take the role service or operator."""

    model_config = ConfigDict(extra="forbid")

    message: str | list[Any] = Field("", description="Text, content blocks, or a transcript.")
    attachments: list[Attachment] = []
    session_id: str | None = None
    input: Any = None
    max_steps: int | None = None
    user_id: str | None = None
    tenant_id: str | None = None
    context: Json | None = None
    turn_id: str | None = None
    crew_version: str | None = None

    def content(self) -> Content:
        """The message with its attachments."""
        files = [(one.name, _from_base64(one)) for one in self.attachments]
        if files and isinstance(self.message, list) and _is_transcript(self.message):
            *earlier, last = self.message
            if isinstance(last, dict):
                return [*earlier, last | {"content": with_files(last.get("content") or "", files)}]
        return with_files(self.message, files)


def with_files(content: Content, files: list[tuple[str, bytes]]) -> Content:
    if not files:
        return content
    blocks = (
        [*content] if isinstance(content, list) else [{"type": "text", "text": content}] if content else []
    )
    if sum(len(data) for _, data in files) > _FILES_BYTES:
        raise LimitError(
            f"A message takes at most {_FILES_BYTES // limits.MB} MB of files. Send fewer, or smaller ones."
        )
    for given, data in files:
        name = inline(" ".join(given.split()))
        try:
            block = attachment_block(name, data)
        except UsageError:
            raise UsageError(
                f"{name} can't be attached, as it is no PDF, image, sound or UTF-8 text. Save a document as"
                ' PDF, and a spreadsheet as "CSV UTF-8".'
            ) from None
        # Models take no name with an image or a sound, and the conversation is to show it.
        blocks += [label_block(name), block] if block["type"] in ("image", "audio") else [block]
    return blocks


def _from_base64(attachment: Attachment) -> bytes:
    try:
        return base64.b64decode("".join(attachment.base64.split()), validate=True)
    except ValueError:
        raise UsageError(
            f"The attachment {attachment.name!r:.80} is not valid base64. Encode it anew."
        ) from None


def check_plain(new: NewTurn) -> None:
    """Refuse what would let a plain caller speak as the crew's makers or its tools, or get past a gate."""
    for name in _FOR_SERVICES:
        if getattr(new, name) not in (None, {}):
            raise forbidden(f"Setting {name} takes the role service. Leave it out.")
    if _is_transcript(new.message):
        for message in new.message:
            _check_message(message)
    else:
        _check_content(new.message)
    if _holds_messages(new.input):
        raise forbidden("Messages within `input` take the role service. Send yours as `message`.")


def check_roles(roles: Iterable[str]) -> None:
    """For a protocol whose requests hold messages that don't go into the turn."""
    if any(role in _NOT_THE_USERS for role in roles):
        raise forbidden(_OWN_WORDS)


def _is_transcript(message: Content) -> bool:
    return isinstance(message, list) and any(isinstance(one, dict) and "role" in one for one in message)


def _check_message(message: Any) -> None:
    role = ROLES.get(str(message.get("role"))) if isinstance(message, dict) else None
    if role not in ("user", "assistant") or message.get("tool_calls") or message.get("tool_call_id"):
        raise forbidden(_OWN_WORDS)
    _check_content(message.get("content"))


def _check_content(content: Any) -> None:
    """Other blocks can pass for a tool's result, or have the worker or the provider fetch an address."""
    for block in content if isinstance(content, list) else ():
        is_text = isinstance(block, str) or (
            isinstance(block, dict) and block.get("type") == "text" and block.keys() <= {"type", "text"}
        )
        is_media = (
            isinstance(block, dict)
            and block.get("type") in ("image", "audio", "file")
            and block.keys() <= _MEDIA_FIELDS
        )
        if not (is_text or is_media):
            raise forbidden(
                "Without the role service, a content block is text, or an image, a sound or a file in base64."
            )


def _holds_messages(data: Any) -> bool:
    """A graph takes `input` as its state, where LangGraph reads several shapes of data as messages."""
    unread = [data]
    while unread:
        one = unread.pop()
        if isinstance(one, dict):
            kind = one.get("role") or one.get("type")
            is_message = "content" in one and (kind in _NOT_THE_USERS or "tool_calls" in one)
            if is_message or "messages" in one or one.keys() >= {"lc", "kwargs"}:
                return True
            unread += one.values()
        elif isinstance(one, list):
            if any(isinstance(pair, list) and len(pair) == 2 and pair[0] in _NOT_THE_USERS for pair in one):
                return True
            unread += one
    return False
