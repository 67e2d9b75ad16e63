"""A request in OpenAI's chat format, and whether it is only a front end's side task."""

from __future__ import annotations

import json
import re
from typing import Any

from pydantic import BaseModel, Field

from steadycrew.core.base import Content, Json, Text, text_of, valid_text

_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+);base64,(.*)", re.DOTALL)
# A side task is told by how its prompt begins. A request that only mentions a title is the crew's.
_TASK_HEADING = "### task"
_QUOTES_A_CHAT = ("chat history", "chat_history", "user message")
_ASKS_FOR_A_TITLE = re.compile(
    r"(please )?(generate|create|provide|write|suggest) ([\w,-]{1,20} ){0,5}(title|tags) "
    r"(for|of|summari[sz]ing|that summari[sz]es) (this|the|our)( following| above)? "
    r"(conversation|chat history|chat(?! \w))"
)
_SIDE_TASK_CHARS = 6000
_FIRST_WORDS = re.compile(r"^[^\w\n]{0,8}user[^\w\n]{0,2}:\W{0,4}(.+)", re.IGNORECASE | re.MULTILINE)


class ChatMessage(BaseModel):
    role: str
    content: str | list[Json] | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        return valid_text(text_of(self.content or ""))

    @property
    def converted(self) -> Content:
        """The content as `Client.send` takes it."""
        return [*map(_block, self.content)] if isinstance(self.content, list) else self.content or ""


class ChatRequest(BaseModel):
    """Other fields, such as `temperature` and `tools`, are ignored: those are the crew's to set."""

    model: Text = Field(description="The crew's name.")
    messages: list[ChatMessage] = Field(min_length=1)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    n: int | None = Field(None, ge=1, le=1)
    user: str | None = Field(None, description="The turn's user, if the caller is a service or an operator.")


def side_task_answer(request: ChatRequest) -> str | None:
    """Front ends ask their model to title or tag a chat, and quote it. A crew would carry that out again."""
    instructions = [one for one in request.messages[:1] if one.role in ("system", "developer")]
    prompts = [one.text[:_SIDE_TASK_CHARS] for one in (*instructions, request.messages[-1])]
    prompt = next(filter(_is_side_task, prompts), None)
    if prompt is None:
        return None
    quoted = _FIRST_WORDS.search("\n".join(prompts))
    earlier = [one.text for one in request.messages if one.role == "user" and not one.text.startswith(prompt)]
    title = " ".join((quoted[1] if quoted else earlier[0] if earlier else "Chat")[:80].split()[:6])
    answers = {"title": title, "tags": ["General"], "follow_ups": [], "queries": [], "text": ""}
    wanted = {name: answer for name, answer in answers.items() if f'"{name}"' in prompt}
    return json.dumps(wanted, ensure_ascii=False) if wanted else title


def _is_side_task(prompt: str) -> bool:
    prompt = prompt.lstrip().lower()
    if prompt.startswith(_TASK_HEADING):
        return any(words in prompt for words in _QUOTES_A_CHAT)
    return bool(_ASKS_FOR_A_TITLE.match(prompt))


def _block(part: Json) -> Json:
    kind = part.get("type")
    inner = part.get(kind) if isinstance(kind, str) else None
    if kind == "text":
        return {"type": "text", "text": inner}
    if kind == "input_audio" and isinstance(inner, dict):
        return {"type": "audio", "base64": inner.get("data"), "mime_type": f"audio/{inner.get('format')}"}
    if isinstance(inner, dict) and (
        data := _DATA_URL.fullmatch(str(inner.get("url") or inner.get("file_data")))
    ):
        named = {"type": "file", "filename": inner.get("filename", "file")} if kind == "file" else {}
        return {"type": "image", "base64": data[2], "mime_type": data[1], **named}
    return part
