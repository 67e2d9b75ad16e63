"""The request for a graph's call of the crew's model, which may be another model on every turn."""

from __future__ import annotations

from itertools import dropwhile

from langchain_core.messages import AIMessage, BaseMessage

from steadycrew.activities.calls.model_request import Prompt
from steadycrew.activities.calls.tool_output import is_result_with_files, with_files_of
from steadycrew.activities.context import StepContext
from steadycrew.core.base import Json
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import Message, ToolCall
from steadycrew.core.wire.steps import Step
from steadycrew.core.wire.stored import Marks
from steadycrew.crew.code.crew_model import without_format
from steadycrew.providers.finish_reasons import was_refused
from steadycrew.providers.media import with_media_for
from steadycrew.providers.messages import for_provider, from_langchain, model_key, native_parts

# In a reply's metadata: the `model_key` of the model that made it.
MADE_BY = "steadycrew_model"
# Starts the id of each system message that we add to a graph's state.
INSTRUCTION = "steadycrew-instruction-"


def crew_prompt(
    context: StepContext[Step], messages: list[BaseMessage], options: Json, model: ModelSettings, marks: Marks
) -> Prompt:
    """The graph's own messages, unless they are known to be refused. Then, a rebuilt form of them."""
    messages = [one for one in messages if not _was_blocked(one)]
    ours, key, with_calls = [_ours(one) for one in messages], model_key(model), bool(options.get("tools"))
    if context.plan.holds_in_graphs("max_tokens"):
        positions = _newest(context, ours, context.plan.session.max_tokens)
        ours, messages = [ours[at] for at in positions], [messages[at] for at in positions]
    if marks.rebuilt or _is_refused_everywhere(ours, key) or _has_late_instruction(messages):
        ours = with_media_for(model, [*map(with_files_of, messages, ours)])
        messages = for_provider("", ours, key, with_calls=with_calls)
    return Prompt(messages, without_format(options) if marks.without_response_format else options)


def is_refused_by_some(messages: list[BaseMessage], options: Json) -> bool:
    """Whether the messages have something that some providers take, and others don't."""
    if any(one.name for one in messages if one.type != "tool") or any(map(is_result_with_files, messages)):
        return True
    spoken = list(dropwhile(lambda one: one.role == "system", map(_ours, messages)))
    if any(one.tool_calls for one in spoken) and not options.get("tools"):
        return True
    return any(one.role == "system" or not (one.content or one.tool_calls) for one in spoken)


def _was_blocked(message: BaseMessage) -> bool:
    """A filter's empty reply stays in the graph's state, and many providers refuse an empty message."""
    return (
        isinstance(message, AIMessage)
        and not (message.content or message.tool_calls)
        and was_refused(message)
    )


def _has_late_instruction(messages: list[BaseMessage]) -> bool:
    """We can add one only at the end of the state, though it is meant for the start of the request."""
    spoken = dropwhile(lambda one: one.type == "system", messages)
    return any((one.id or "").startswith(INSTRUCTION) for one in spoken)


def _ours(message: BaseMessage) -> Message:
    made_by = message.response_metadata.get(MADE_BY)
    native = native_parts(message, made_by) if made_by and isinstance(message, AIMessage) else None
    ours = from_langchain(message).model_copy(update={"native": native})
    # Providers send an invalid call back as a call, so it counts as one here. It has no result.
    invalid = [
        ToolCall(id=call["id"] or "", name=call["name"] or "")
        for call in getattr(message, "invalid_tool_calls", ())
    ]
    return ours.model_copy(update={"tool_calls": [*ours.tool_calls, *invalid]}) if invalid else ours


def _newest(context: StepContext[Step], messages: list[Message], budget: int) -> list[int]:
    """The positions of those to send. If the state outgrows the context, whole exchanges go, oldest first."""
    start = len(messages)
    for position in reversed(range(len(messages))):
        budget -= 4 + context.count_tokens(messages[position].text)
        if messages[position].role == "user" and (budget >= 0 or start == len(messages)):
            start = position
    if budget >= 0 or start == len(messages) or context.plan.session.memory == "buffer":
        start = 0
    return [position for position, one in enumerate(messages) if position >= start or one.role == "system"]


def _is_refused_everywhere(messages: list[Message], model: str) -> bool:
    """Whether a call lacks its result, or the messages hold the signed reasoning of another model."""
    calls = [call.id for one in messages for call in one.tool_calls]
    results = [one.tool_call_id or "" for one in messages if one.role == "tool"]
    is_foreign = any((one.native or {}).get("model", model) != model for one in messages)
    return is_foreign or not sorted(calls) == sorted(set(results)) == sorted(results)
