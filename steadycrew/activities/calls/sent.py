"""What a model call was sent, put in the form that `turns.model_requests` keeps."""

from __future__ import annotations

import re
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool

from steadycrew import compat
from steadycrew.activities.calls.model_request import Prompt
from steadycrew.activities.context import StepContext
from steadycrew.core.base import Json, jsonable, map_text, once_each
from steadycrew.core.roles import ROLES
from steadycrew.core.secrets import redact
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import ModelStep, Step
from steadycrew.providers.messages import is_shared
from steadycrew.turns.model_requests import Packed, Piece, Sources, pack_request

# Settings of these names may hold a credential.
_HIDDEN = re.compile(
    r"(key|key_id|token|secret|password|credentials|headers|query|authorization)$", re.IGNORECASE
)
# These hold a schema, whose fields may have any name.
_SCHEMAS = ("response_format", "response_json_schema", "output_config", "format")


async def packed_request(
    context: StepContext[Step], call: StepId, model: ModelSettings, prompt: Prompt
) -> Packed:
    options = {"base_url": model.base_url, **model.params, **prompt.options}
    tools = [_plain(tool) for tool in options.pop("tools", None) or ()]
    settings = {
        name: _plain(value) if name in _SCHEMAS else _without_secrets(name, _plain(value))
        for name, value in options.items()
        if value is not None and not compat.is_note(name)
    }
    pieces = [Piece.of({"model": model.name, "settings": settings}), Piece.of(tools)]
    pieces += [_shared_piece(one) if is_shared(one) else _piece(one) for one in prompt.messages]
    return await pack_request(
        context.store, context.head, context.journal, call, pieces, _sources(context, prompt)
    )


def _without_secrets(name: str, value: Any) -> Any:
    if _HIDDEN.search(name):
        return "[secret]"
    if isinstance(value, dict):
        return {key: _without_secrets(key, item) for key, item in value.items()}
    return map_text(value, redact)


def _is_pass(context: StepContext[Step]) -> bool:
    """Whether the request is an `llm` agent's own, and so was put together by us."""
    return isinstance(context.step, ModelStep) and not context.is_nested


def _sources(context: StepContext[Step], prompt: Prompt) -> Sources:
    step, given, kinds = context.step, context.assignment, [message.type for message in prompt.messages]
    if isinstance(step, ModelStep) and _is_pass(context) and step.number > 1:
        before, results = step.frame.child(step.number - 1), [*reversed(kinds), "ai"].index("ai")
        return Sources(given.node, [before, *map(before.call, range(results))], 0, has_earlier=True)
    turns = kinds.count("human") if given.sees_conversation else 0
    return Sources(given.node, given.input_records, turns, not _is_pass(context), context.exchanges_read)


def _piece(message: BaseMessage) -> Piece:
    """The JSON of a `Message`. Its `agent` is the name that the message was sent under."""
    role, content = ROLES.get(getattr(message, "role", message.type), "user"), message.content
    fields: Json = {"role": role, "content": content if isinstance(content, str) else [*map(_plain, content)]}
    if message.type == "ai":
        calls = [*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())]
        if calls:
            fields["tool_calls"] = [*map(_call, calls)]
    elif message.type == "tool":
        fields["tool_call_id"] = getattr(message, "tool_call_id", None)
        if getattr(message, "status", None) == "error":
            fields["is_error"] = True
    if message.name:
        fields["tool" if role == "tool" else "agent"] = message.name
    if native := {key: one for key, one in message.additional_kwargs.items() if one and key != "tool_calls"}:
        fields["native"] = {key: _plain(value) for key, value in native.items()}
    return Piece.of(fields)


_shared_piece = once_each(_piece)


def _call(call: Json) -> Json:
    args = _plain(call["args"])
    args = args if isinstance(args, dict) else {"unreadable": args}
    return {"id": call["id"] or "", "name": call["name"] or "", "args": args}


def _plain(value: Any) -> Any:
    """Users' code may pass any object. One with no JSON form must not fail a call that has been paid for."""
    try:
        return jsonable(convert_to_openai_tool(value) if isinstance(value, BaseTool | type) else value)
    except (ValueError, TypeError):
        return f"<{type(value).__name__}>"
