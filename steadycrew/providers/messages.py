"""Between our messages and LangChain's, so that the strictest provider accepts the conversation."""

from __future__ import annotations

import copy
import re
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from steadycrew.core.base import Content, Json, attachments_of, digest, jsonable, once_each, with_attachments
from steadycrew.core.roles import ROLES
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import Message, ToolCall

# Content blocks that repeat a message's `tool_calls`.
_CALL_BLOCKS = ("tool_use", "function_call", "tool_call", "tool_call_chunk", "input_json_delta")
_CALL_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_NOT_IN_NAME = re.compile(r"[^\w-]", re.ASCII)
NO_RESULT = "This call has no result: its turn ended first."

# The fields of each message that requests share, by its identity.
_as_made: dict[int, Json] = {}


def model_key(model: ModelSettings) -> str:
    """Tells apart the models that may see each other's signed reasoning."""
    return digest(model.name, model.base_url, length=8)


def native_parts(reply: AIMessage, model: str) -> Json | None:
    """Reasoning and its signatures, which go back unchanged to the model that made them, and to no other."""
    blocks = [] if isinstance(reply.content, str) else reply.content
    blocks = [block for block in blocks if isinstance(block, str) or block.get("type") not in _CALL_BLOCKS]
    special = any(
        isinstance(block, dict) and (block.get("type") != "text" or "extras" in block) for block in blocks
    )
    extras = {
        key: value
        for key, value in reply.additional_kwargs.items()
        if value and key not in ("tool_calls", "function_call", "parsed")
    }
    if not (special or extras):
        return None
    kept = {
        key: reply.response_metadata[key]
        for key in ("model_provider", "output_version")
        if key in reply.response_metadata
    }
    try:
        return dict(
            jsonable(
                {"model": model, "content": blocks if special else None, "extras": extras, "metadata": kept}
            )
        )
    except ValueError:
        return None


def from_langchain(message: BaseMessage) -> Message:
    calls = [
        ToolCall(id=call["id"] or "", name=call["name"], args=jsonable(call["args"]))
        for call in getattr(message, "tool_calls", ())
    ]
    role = ROLES.get(message.type, "user")
    fields = {
        "role": role,
        "content": jsonable(message.content if role == "user" else str(message.text)),
        "tool_calls": calls,
        "tool_call_id": getattr(message, "tool_call_id", None),
        "is_error": getattr(message, "status", None) == "error",
    }
    return Message.model_validate(fields)


def to_langchain(message: Message, model: str | None = None) -> BaseMessage:
    """A copy that users' code may change. With the `model_key` of a model, it is for a request to that."""
    content = copy.deepcopy(message.content)
    if message.role == "tool":
        status = "error" if message.is_error else "success"
        return ToolMessage(content or "(no output)", tool_call_id=message.tool_call_id or "", status=status)
    if message.role != "assistant":
        return (SystemMessage if message.role == "system" else HumanMessage)(content)
    calls = [
        {"id": call.id, "name": call.name, "args": copy.deepcopy(call.args)} for call in message.tool_calls
    ]
    if message.native and message.native["model"] == model:
        native = copy.deepcopy(message.native)
        return AIMessage(
            native["content"] or content,
            tool_calls=calls,
            additional_kwargs=native["extras"],
            response_metadata=native["metadata"],
        )
    return AIMessage(content, tool_calls=calls, response_metadata={} if model else message.response_metadata)


def for_provider(
    system: str, messages: Sequence[Message], model: str, *, with_calls: bool = True, series: Hashable = None
) -> list[BaseMessage]:
    """One system message, then alternating turns. The first is the user's, and the last isn't the model's.

    Providers refuse calls in a request that offers no tools. So without `with_calls`, results become text.

    LangChain's messages are slow to make, and most of a request is a repeat. So the requests of one `series`
    share them, and must come one after another.
    """
    instructions = "\n\n".join(
        filter(None, [system, *(one.text for one in messages if one.role == "system")])
    )
    turns: list[Message] = []
    for message in _with_results([one for one in messages if one.role != "system"], with_calls):
        if not (message.tool_calls or message.role == "tool" or _has_content(message.content)):
            continue
        if turns and turns[-1].role == message.role != "tool" and not turns[-1].tool_calls:
            turns[-1] = _merged(turns[-1], message)
        else:
            turns.append(message)
    if not turns or turns[0].role != "user":
        turns.insert(0, Message(role="user", content="(The conversation begins.)"))
    if turns[-1].role == "assistant":
        turns.append(Message(role="user", content="Go on."))
    return [
        *([SystemMessage(instructions)] if instructions else []),
        *(_for_request(turn, model, series) for turn in turns),
    ]


def _for_request(message: Message, model: str, series: Hashable) -> BaseMessage:
    shared = _shared(message, model, series) if series else None
    return shared if shared and is_shared(shared) else to_langchain(message, model)


@once_each
def _shared(message: Message, model: str, _series: Hashable) -> BaseMessage:
    made = to_langchain(message, model)
    _as_made[id(made)] = copy.deepcopy(vars(made))
    weakref.finalize(made, _as_made.pop, id(made))
    return made


def is_shared(message: BaseMessage) -> bool:
    """Whether later requests get this very object. They don't once a callback or a model has changed it."""
    return not message.model_extra and vars(message) == _as_made.get(id(message))


def _has_content(content: Content) -> bool:
    return bool(content.strip() if isinstance(content, str) else content)


def _with_results(messages: list[Message], with_calls: bool) -> list[Message]:
    """Each call followed by its result, under an id that no other call has."""
    paired: list[Message] = []
    taken: set[str] = set()
    for position, message in enumerate(messages):
        if message.role == "tool":
            if not with_calls:
                content = with_attachments(f"[Tool result]\n{message.text}", attachments_of(message.content))
                paired.append(Message(role="user", content=content))
            continue
        if not (message.tool_calls and with_calls):
            paired.append(
                message.model_copy(update={"tool_calls": [], "native": None})
                if message.tool_calls
                else message
            )
            continue
        end = next(
            (at for at in range(position + 1, len(messages)) if messages[at].role != "tool"), len(messages)
        )
        results = messages[position + 1 : end]
        ids, answers = [], []
        for call in message.tool_calls:
            result = next((one for one in results if one.tool_call_id == call.id), None)
            results = [one for one in results if one is not result]
            usable = _CALL_ID.fullmatch(call.id) and call.id not in taken
            ids.append(call_id := call.id if usable else f"call_{digest(call.id, len(taken))}")
            taken.add(call_id)
            answer = result or Message(role="tool", content=NO_RESULT, is_error=True)
            answers.append(_answering(answer, call_id))
        paired += [_calling(message, *ids), *answers]
    return paired


@once_each
def _calling(message: Message, *ids: str) -> Message:
    calls = [
        ToolCall(id=call_id, name=_NOT_IN_NAME.sub("_", call.name)[:64] or "unnamed", args=call.args)
        for call, call_id in zip(message.tool_calls, ids, strict=True)
    ]
    return message.model_copy(update={"tool_calls": calls})


@once_each
def _answering(result: Message, call_id: str) -> Message:
    return result.model_copy(update={"tool_call_id": call_id})


def joined(first: Content, second: Content) -> Content:
    if isinstance(first, str) and isinstance(second, str):
        return "\n\n".join(filter(None, [first, second]))
    return [*_blocks(first), *_blocks(second)]


def _merged(first: Message, second: Message) -> Message:
    # Signed blocks must come first in their message, and unchanged. So the later message's own form wins.
    if second.native and second.tool_calls:
        return second
    return second.model_copy(update={"content": joined(first.content, second.content), "native": None})


def _blocks(content: Content) -> list[Any]:
    parts = [content] if isinstance(content, str) else content
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts if part]
