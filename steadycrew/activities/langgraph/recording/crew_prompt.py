"""The request for a graph's call of the crew's model, which may be another model on every turn."""

from __future__ import annotations

from itertools import dropwhile

from langchain_core.messages import AIMessage, BaseMessage

from steadycrew.activities.calls.model_request import Prompt
from steadycrew.activities.context import StepContext
from steadycrew.core.base import Json
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import Message, ToolCall
from steadycrew.core.wire.steps import Step
from steadycrew.core.wire.stored import Marks
from steadycrew.providers.messages import for_provider, from_langchain, model_key, native_parts

# In a reply's metadata: the `model_key` of the model that made it.
MADE_BY = "steadycrew_model"


async def crew_prompt(
    context: StepContext[Step], messages: list[BaseMessage], options: Json, model: ModelSettings, marks: Marks
) -> Prompt:
    """The graph's own messages if the provider will take them, and otherwise a mended form of them."""
    ours, key, with_calls = [_ours(one) for one in messages], model_key(model), bool(options.get("tools"))
    positions = _newest(context, ours, marks.window or context.plan.session.max_tokens)
    kept = [ours[position] for position in positions]
    if _is_acceptable(kept, key, with_calls):
        sent = [messages[position] for position in positions]
    else:
        sent = for_provider("", kept, key, with_calls=with_calls)
    left_out = "response_format" if marks.without_response_format else None
    asked = {name: value for name, value in options.items() if name != left_out}
    return Prompt(sent, asked, can_shrink=sum(one.role == "user" for one in kept) > 1)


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


def _is_acceptable(messages: list[Message], model: str, with_calls: bool) -> bool:
    """Whether the graph's own messages can go as they are, as they would on plain LangGraph."""
    spoken = list(dropwhile(lambda one: one.role == "system", messages))
    calls = [call.id for one in spoken for call in one.tool_calls]
    results = [one.tool_call_id or "" for one in spoken if one.role == "tool"]
    paired = sorted(calls) == sorted(set(results)) == sorted(results) and (with_calls or not calls)
    return paired and all(
        one.role != "system"
        and (one.content or one.tool_calls)
        and (one.native or {}).get("model", model) == model
        for one in spoken
    )
