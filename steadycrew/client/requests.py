"""Turning the arguments of `Client.send` into a `Request`."""

from __future__ import annotations

import json
from typing import Any

from pydantic import ValidationError

from steadycrew.core.base import Json, jsonable
from steadycrew.core.errors import UsageError
from steadycrew.core.requests import check_id
from steadycrew.core.roles import ROLES
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.protocol import Request


def build_request(
    message: Any,
    *,
    session_id: str | None,
    user_id: str | None,
    tenant_id: str | None,
    input: Any,
    context: Json | None,
    max_steps: int | None,
    crew_version: str | None = None,
) -> Request:
    """The arguments come straight from the user's code, so any fault in them becomes a `UsageError`."""
    try:
        transcript: list[Json] = []
        if _is_transcript(message):
            *earlier, last = [_as_message(one) for one in message]
            if last.role != "user":
                raise UsageError("A transcript must end with the user's message.")
            message = last.content
            transcript = [one.wire() for one in earlier]
        check_id("session id", session_id)
        check_id("user id", user_id)
        check_id("tenant id", tenant_id)
        fields = {
            "message": message,
            "transcript": transcript,
            "input": input,
            "context": context or {},
            "max_steps": max_steps,
            "crew_version": crew_version,
            "session_id": session_id,
            "user_id": user_id,
            "tenant_id": tenant_id,
        }
        return Request.model_validate(jsonable(fields))
    except ValidationError as error:
        fault = error.errors()[0]
        raise UsageError(f"The request's {fault['loc'][0]} is malformed: {fault['msg']}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"The request must be text and JSON values: {error}.") from None


def _is_transcript(message: Any) -> bool:
    """Whether this is a list of messages, as opposed to text or the content blocks of one message."""
    if not isinstance(message, list | tuple) or not message:
        return False
    first = message[0]
    return (
        hasattr(first, "content") or isinstance(first, tuple) or (isinstance(first, dict) and "role" in first)
    )


def _as_message(given: Any) -> Message:
    """Accepts our own `Message`, a LangChain message, a dict in OpenAI's format, or a (role, text) pair."""
    if isinstance(given, Message):
        return given.model_copy(update={"agent": None, "final": False})
    if isinstance(given, tuple):
        fields = {"role": given[0], "content": given[1]}
    elif isinstance(given, dict):
        fields = given
    else:
        fields = {**dict(given), "role": given.type}
    calls = [_as_tool_call(call) for call in fields.get("tool_calls") or ()]
    converted = {
        # An unknown role is passed on as it is, for `Message` to refuse.
        "role": ROLES.get(fields["role"], fields["role"]),
        "content": fields.get("content") or "",
        "tool_calls": calls,
        "tool_call_id": fields.get("tool_call_id"),
    }
    return Message.model_validate(jsonable(converted))


def _as_tool_call(call: Any) -> Any:
    """Convert a tool call from OpenAI's format. LangChain's has the same fields as ours."""
    if "function" not in call:
        return call
    function = call["function"]
    return {"id": call["id"], "name": function["name"], "args": json.loads(function["arguments"] or "{}")}
