"""A request in OpenAI's chat format: which turn it is, or whether it is only a front end's side task."""

from __future__ import annotations

import contextlib
import json
import re
import time
from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel, Field

from steadycrew.core.base import Content, Json, digest, text_of
from steadycrew.core.errors import AccessError, DecisionError, NotFoundError, TurnConflictError, UsageError
from steadycrew.core.wire.data import Turn
from steadycrew.core.wire.protocol import turn_of
from steadycrew.server.access.acting import Acting, Verdict
from steadycrew.server.access.sending import NewTurn, check_roles
from steadycrew.server.access.visible import VisibleTurn

# The same request within this time is the same turn.
_REPEAT_SECONDS = 300
# OpenAI's clients try three times, for ten minutes each. They mark their retries, so those get longer.
_RETRY_SECONDS = 1800
# How a reply that had to stop at a wait ends. By this, the next request finds the turn again.
_LINK = re.compile(r"/(inbox|turns)/([^\s/)]+)\)?\s*\Z")
_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+);base64,(.*)", re.DOTALL)
_SIDE_TASK = re.compile(
    r"\A\s*### Task:?\s*\n.*\b(chat history|chat_history|user message)\b"
    r"|\b(generate|create|provide|write|suggest)\b[^.\n]{0,80}\b(title|tags)\b[^.\n]{0,80}"
    r"\b(this|the|our|following|above) (conversation|chat history|chat(?! \w))",
    re.IGNORECASE | re.DOTALL,
)
_SIDE_TASK_CHARS = 6000
_FIRST_WORDS = re.compile(r"^\W*user\W*:\s*\W?(.+)", re.IGNORECASE | re.MULTILINE)


class ChatMessage(BaseModel):
    role: str
    content: str | list[Json] | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        return text_of(self.content or "")


class ChatRequest(BaseModel):
    """Other fields, such as `temperature` and `tools`, are ignored: those are the crew's to set."""

    model: str = Field(description="The crew's name.")
    messages: list[ChatMessage] = Field(min_length=1)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    n: int | None = Field(None, ge=1, le=1)
    user: str | None = Field(None, description="The turn's user, if the caller is a service or an operator.")


def side_task_answer(request: ChatRequest) -> str | None:
    """Front ends ask their model to title or tag a chat, and quote it. A crew would carry that out again."""
    instructions = [one for one in request.messages[:1] if one.role in ("system", "developer")]
    prompts = [one.text[:_SIDE_TASK_CHARS] for one in (*instructions, request.messages[-1])]
    prompt = next(filter(_SIDE_TASK.search, prompts), None)
    if prompt is None:
        return None
    quoted = _FIRST_WORDS.search("\n".join(prompts))
    earlier = [one.text for one in request.messages if one.role == "user" and not one.text.startswith(prompt)]
    title = " ".join((quoted[1] if quoted else earlier[0] if earlier else "Chat").split()[:6])[:80]
    answers = {"title": title, "tags": ["General"], "follow_ups": [], "queries": [], "text": ""}
    wanted = {name: answer for name, answer in answers.items() if f'"{name}"' in prompt}
    return json.dumps(wanted, ensure_ascii=False) if wanted else title


async def turn_for(
    acting: Acting, request: ChatRequest, key: str | None, *, is_retry: bool
) -> tuple[str, str | None]:
    """Start or find the request's turn. Returns its id, and that of the question that this has answered."""
    if not acting.rights.acts_for_users:
        check_roles(message.role for message in request.messages)
    if question_id := await _answer_question(acting, request):
        return turn_of(question_id), question_id
    user_id = (request.user or None) if acting.rights.acts_for_users else None
    earlier = None
    if key is None:
        key, earlier = await _key_by_content(acting, request, user_id, is_retry=is_retry)
    if earlier and earlier.status != "queued":
        return await _as_it_goes_on(acting, earlier, is_retry=is_retry), None
    new = NewTurn(message=[await _message(acting, one) for one in request.messages], user_id=user_id)
    try:  # One that is queued is sent again, in case its first sending was cut off.
        await acting.send(request.model, new, key)
    except TurnConflictError:
        if earlier is None:
            raise
    return acting.turn_id_for(request.model, key), None


async def _key_by_content(
    acting: Acting, request: ChatRequest, user_id: str | None, *, is_retry: bool
) -> tuple[str, Turn | VisibleTurn | None]:
    """The format has no id for a request, so the key is its content and the period in which it first came."""
    now, content = time.time(), [one.model_dump() for one in request.messages]
    period, window = int(now // _REPEAT_SECONDS), _RETRY_SECONDS if is_retry else _REPEAT_SECONDS
    prefix = digest("openai", content, user_id, length=32)
    for back in range(window // _REPEAT_SECONDS + 1):
        turn = await _find(acting, acting.turn_id_for(request.model, key := f"{prefix}-{period - back}"))
        if turn and (back == 0 or turn.ended_at is None or now - turn.started_at.timestamp() < window):
            return key, turn
    return f"{prefix}-{period}", None


async def _as_it_goes_on(acting: Acting, turn: Turn | VisibleTurn, *, is_retry: bool) -> str:
    """A person who sends a failed request again wants another try. That repeats none of its calls."""
    if turn.status == "failed" and turn.error and turn.error.retryable and not is_retry:
        with contextlib.suppress(TurnConflictError):
            await acting.client.retry(turn.turn_id, **acting.rights.ids())
    return turn.turn_id


async def _find(acting: Acting, turn_id: str) -> Turn | VisibleTurn | None:
    try:
        return await acting.state(turn_id)
    except (NotFoundError, AccessError, UsageError):
        return None


async def _answer_question(acting: Acting, request: ChatRequest) -> str | None:
    """If the reply before the last message showed a question, take that message as its answer."""
    shown, last = [None, *request.messages][-2], request.messages[-1]
    link = _LINK.search(shown.text) if shown and shown.role == "assistant" and last.role == "user" else None
    state = await acting.approval_if_theirs(unquote(link[2])) if link and link[1] == "inbox" else None
    if state is None or state.approval.kind != "question":
        return None
    if state.decision is None:
        try:
            await acting.decide(state.approval.id, Verdict(decision="answer", value=last.text))
        except DecisionError as error:
            if "decision" not in error.details:  # It was refused, and was not merely late.
                raise UsageError(error.message) from None
    elif state.decision != "approve":
        return None
    return state.approval.id


async def _message(acting: Acting, message: ChatMessage) -> Json:
    """A reply that stopped at a wait is replaced by how its turn came out, so that the agents know."""
    content = message.content or ""
    link = _LINK.search(message.text) if message.role == "assistant" else None
    if link:
        named = unquote(link[2])
        turn = await _find(acting, turn_of(named) if link[1] == "inbox" else named)
        content = turn.output if turn and turn.output else content
    return message.model_dump(exclude_none=True) | {"content": _converted(content)}


def _converted(content: str | list[Json]) -> Content:
    return content if isinstance(content, str) else [*map(_block, content)]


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
