"""An `llm` agent's own passes so far in this turn, as messages for its model."""

from __future__ import annotations

from steadycrew.activities.agents.history import CUT_NOTE_CHARS, FIRST_BATCH, size
from steadycrew.activities.context import StepContext
from steadycrew.core.base import attachments_of, changed, cut, with_attachments
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.records import ModelRecord, Record, as_made
from steadycrew.core.wire.steps import ModelStep

_SHORTEST_RESULT_CHARS = 500


async def read_passes(context: StepContext[ModelStep], budget: int) -> tuple[list[Message], bool]:
    """The agent's newest passes that fit in `budget`, and always the last. Also whether that is several."""
    step, passes = context.step, 0
    kept: list[Message] = []
    stop, batch = step.number, FIRST_BATCH
    while stop > 1:
        start = max(1, stop - batch)
        ids = [step.frame.child(number) for number in range(start, stop)]
        found = await context.journal.read(ids, shared=True)
        replies = {one: found[one].of_type(ModelRecord) for one in ids}
        calls = {one: [one.call(index) for index in range(len(replies[one].result.calls))] for one in ids}
        results = await context.journal.read([call for one in ids for call in calls[one]], shared=True)
        for one in reversed(ids):
            answers = [results[call] for call in calls[one]]
            messages = _pass_messages(replies[one], answers, by_tags=context.node.reply_format != "tools")
            budget -= size(context, messages)
            if passes and budget < 0:
                note = Message(role="user", content="(Earlier steps of this work are left out.)")
                return [note, *kept], passes > 1
            kept[:0] = messages
            passes += 1
        stop, batch = start, 3 * batch
    return kept, passes > 1


def has_long_result(passes: list[Message]) -> bool:
    return any(_is_long_result(message) for message in passes)


def _is_long_result(message: Message) -> bool:
    """A ReAct agent gets its results as the user's messages. One that is cut has a note at its end."""
    return message.role != "assistant" and len(message.text) > _SHORTEST_RESULT_CHARS + CUT_NOTE_CHARS


def cut_to_fit(context: StepContext[ModelStep], passes: list[Message], budget: int) -> list[Message]:
    """Shorten each long result by the same share, for a model that hasn't room even for the last pass."""
    needed = size(context, passes)
    if needed <= budget:
        return passes

    def shortened(message: Message) -> Message:
        text = cut(message.text, max(_SHORTEST_RESULT_CHARS, len(message.text) * budget // needed))
        return changed(message, content=with_attachments(text, attachments_of(message.content)))

    return [shortened(message) if _is_long_result(message) else message for message in passes]


def _observation(reply: ModelRecord, answers: list[Record]) -> Message:
    """A ReAct agent gets its action's result as the user's message. `tool` says whose its attachments are."""
    text = reply.correction or "\n".join(answer.text for answer in answers)
    result = next((answer.message for answer in answers if answer.message), Message(role="tool"))
    content = with_attachments(f"<observation>{text}</observation>", attachments_of(result.content))
    return Message(role="user", content=content, tool=result.tool)


def _pass_messages(reply: ModelRecord, answers: list[Record], *, by_tags: bool) -> list[Message]:
    said = [reply.message] if reply.message else []
    if by_tags:
        said = [message.model_copy(update={"tool_calls": []}) for message in said]
        return [*said, _observation(reply, answers)]
    if reply.correction or reply.message is None:
        return [*said, Message(role="user", content=reply.correction or "Go on.")]
    pairs = list(zip(reply.message.tool_calls, answers, strict=True))
    results = [
        Message(
            role="tool",
            content=(answer.message and answer.message.content) or answer.text,
            tool_call_id=call.id,
            is_error=bool(answer.message and answer.message.is_error),
        )
        for call, answer in pairs
    ]
    return [
        reply.message.model_copy(update={"tool_calls": [as_made(call, answer) for call, answer in pairs]}),
        *results,
    ]
