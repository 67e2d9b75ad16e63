"""The roles of messages, and what other libraries call them. It needs no import of those libraries."""

from __future__ import annotations

from typing import Literal

Role = Literal["system", "user", "assistant", "tool"]

# Our role for each name that we know. Each caller decides what to do with a name that isn't here.
ROLES: dict[str, Role] = {
    "system": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    # The `type` of LangChain's messages.
    "human": "user",
    "ai": "assistant",
    "AIMessageChunk": "assistant",
    # OpenAI's newer name for a system message.
    "developer": "system",
}
