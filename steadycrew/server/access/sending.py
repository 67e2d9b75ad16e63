"""A request for a turn, whatever protocol it came by, and what a plain caller may not put in one."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from steadycrew.core import limits
from steadycrew.core.attachments import stored
from steadycrew.core.base import Content, Json
from steadycrew.core.errors import UsageError
from steadycrew.core.roles import ROLES
from steadycrew.server.errors import forbidden

_FOR_SERVICES = ("context", "turn_id", "crew_version")
_NOT_THE_USERS = ("system", "developer", "tool", "function")
_OWN_WORDS = "System and tool messages take the role service. Send only the user's and the assistant's."
_MEDIA_FIELDS = {"type", "base64", "mime_type", "filename"}


class Attachment(BaseModel):
    """Any file. It is stored with the session, for tools to read."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field(min_length=1, max_length=limits.FILE_NAME_CHARS)
    base64: str
    mime_type: str | None = Field(None, description="By default, the ending of `name` says.")
    inline: bool | None = Field(
        None,
        description="Put its content in the message too. By default that is done if the crew has no"
        " `read_attachment`, and the file is a PDF, an image, a sound or text.",
    )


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

    def files(self) -> list[stored.Attachment]:
        return [
            stored.Attachment(one.name, _from_base64(one), one.mime_type, one.inline)
            for one in self.attachments
        ]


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
