"""A model's reply as a graph gets it: however it ended, but with no call in it that isn't whole."""

from __future__ import annotations

from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage
from langchain_core.messages.tool import invalid_tool_call

from steadycrew.activities.calls.model_call import UnusableReply
from steadycrew.activities.calls.model_request import Reply
from steadycrew.activities.langgraph.recording.crew_prompt import MADE_BY
from steadycrew.core.base import Json
from steadycrew.core.errors import ModelError, ModelOutputError
from steadycrew.core.wire.data import ToolCall
from steadycrew.providers.finish_reasons import was_refused, was_truncated
from steadycrew.providers.messages import model_key
from steadycrew.providers.refusals import refused_to_answer
from steadycrew.providers.think_tags import without_thinking


class TooLongError(ModelError, ContextOverflowError):
    """From the crew's model. Graphs that summarise when they must catch LangChain's own class."""


def _faults(reply: Reply) -> dict[int, str]:
    """A reply that was stopped may end in half a call that is valid JSON, such as one with no arguments."""
    if reply.calls and (reply.was_truncated or reply.was_refused):
        return {len(reply.calls) - 1: "the reply was cut off", **reply.faults}
    return reply.faults


def whole_calls(reply: Reply) -> list[ToolCall]:
    faults = _faults(reply)
    return [call for index, call in enumerate(reply.calls) if index not in faults]


def for_graph(reply: Reply, *, is_own_model: bool) -> AIMessage:
    message, calls = reply.message, whole_calls(reply)
    raw = {call["id"]: call["args"] for call in message.invalid_tool_calls}
    broken = [
        invalid_tool_call(name=call.name, id=call.id, args=raw.get(call.id), error=fault)
        for index, call in enumerate(reply.calls)
        if (fault := _faults(reply).get(index))
    ]
    if broken and not (calls or reply.text or reply.was_truncated or reply.was_refused):
        cause = f"{reply.model.name} called {broken[0]['name']}, and {broken[0]['error']}"
        raise UnusableReply(ModelOutputError(f"{cause}, on every attempt. Use a stronger model."), cause)
    changes: Json = {
        "tool_calls": [{"type": "tool_call", **call.model_dump()} for call in calls],
        "invalid_tool_calls": broken,
        "usage_metadata": {**(message.usage_metadata or {}), **reply.spend.token_usage()},
    }
    if not is_own_model:
        changes["response_metadata"] = {**message.response_metadata, MADE_BY: model_key(reply.model)}
    return message.model_copy(update=changes)


def check_is_an_answer(message: AIMessage) -> None:
    """For the message that a graph ends on. The graph has seen how it ended, and has let it stand."""
    model = str(message.response_metadata.get("model_name") or "The graph's model")
    if was_refused(message):
        raise refused_to_answer(model, message)
    if was_truncated(message) and not without_thinking(message.text).strip():
        raise ModelOutputError(f"{model} was cut off by its token limit. Allow it more tokens.")
