"""An `llm` agent's own passes so far in this turn, as messages for its model."""

from __future__ import annotations

from collections.abc import AsyncIterator

from steadycrew.activities.agents.history import (
    CUT_NOTE_CHARS,
    FIRST_BATCH,
    SHORTEST_RESULT_CHARS,
    size,
    with_text_cut,
)
from steadycrew.activities.context import StepContext
from steadycrew.core.base import attachments_of, changed, once_each, with_attachments
from steadycrew.core.display import call_text, one_line
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.records import ModelRecord, Record, as_made
from steadycrew.core.wire.steps import ModelStep

# A model's reply, and the results of its calls.
_Pass = tuple[ModelRecord, list[Record]]
_CALLS_IN_NOTE = 20


async def read_passes(
    context: StepContext[ModelStep], budget: int, *, lists_calls: bool = False
) -> tuple[list[Message], bool]:
    """The agent's newest passes that fit in `budget`, and always the last. Also whether that is several.

    With `lists_calls`, the note that stands for the other passes says what they did.
    """
    kept: list[Message] = []
    count, passes = 0, _newest_first(context)
    async for reply, answers in passes:
        messages = _pass_messages(reply, answers, by_tags=context.node.reply_format != "tools")
        budget -= size(context, messages)
        if count and budget < 0:
            older = [(reply, answers), *[one async for one in passes]] if lists_calls else []
            return [_note_for(older[::-1]), *kept], count > 1
        kept[:0] = messages
        count += 1
    return kept, count > 1


async def _newest_first(context: StepContext[ModelStep]) -> AsyncIterator[_Pass]:
    stop, batch = context.step.number, FIRST_BATCH
    while stop > 1:
        start = max(1, stop - batch)
        ids = [context.step.frame.child(number) for number in range(start, stop)]
        found = await context.journal.read(ids, shared=True)
        replies = {one: found[one].of_type(ModelRecord) for one in ids}
        calls = {one: [one.call(index) for index in range(len(replies[one].result.calls))] for one in ids}
        results = await context.journal.read([call for one in ids for call in calls[one]], shared=True)
        for one in reversed(ids):
            yield replies[one], [results[call] for call in calls[one]]
        stop, batch = start, 3 * batch


def _note_for(passes: list[_Pass]) -> Message:
    lines = [
        f"- {call_text(call.name, as_made(call, answer).args, 40, 200)}: {one_line(answer.text, 60)}"
        for reply, answers in passes
        for call, answer in zip(reply.message.tool_calls if reply.message else (), answers, strict=False)
    ]
    listed = "\n".join([" Their last calls:", *lines[-_CALLS_IN_NOTE:]]) if lines else ""
    return Message(role="user", content=f"(Earlier steps of this work are left out.{listed})")


def longest_result(passes: list[Message]) -> int:
    return max((len(message.text) for message in passes if _is_long_result(message)), default=0)


def _is_long_result(message: Message) -> bool:
    """A ReAct agent gets its results as the user's messages. One that is cut has a note at its end."""
    is_result = message.role == "tool" or message.text.startswith("<observation>")
    return is_result and len(message.text) > SHORTEST_RESULT_CHARS + CUT_NOTE_CHARS


def cut_to_fit(context: StepContext[ModelStep], passes: list[Message], budget: int) -> list[Message]:
    """Shorten each long result by the same share, for a model that hasn't room even for the last pass."""
    needed = size(context, passes)
    return (
        [_shortened(one, len(one.text) * budget // needed) for one in passes] if needed > budget else passes
    )


def cut_each(passes: list[Message], chars: int, *, but_newest: bool) -> list[Message]:
    replies = [position for position, message in enumerate(passes) if message.role == "assistant"]
    stop = max(replies, default=0) if but_newest else len(passes)
    return [*(_shortened(message, chars) for message in passes[:stop]), *passes[stop:]]


def _shortened(message: Message, chars: int) -> Message:
    return with_text_cut(message, max(SHORTEST_RESULT_CHARS, chars)) if _is_long_result(message) else message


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
    made, asked = [as_made(call, answer) for call, answer in pairs], reply.message
    # Unless it was edited, it stays the same object, so that what is worked out from it serves later passes.
    # `repr` also sees an edit of 1 to True, or of the keys' order.
    if repr([call.args for call in made]) != repr([call.args for call in asked.tool_calls]):
        asked = changed(asked, tool_calls=made)
    return [asked, *(_result(answer, call.id) for call, answer in pairs)]


@once_each
def _result(answer: Record, call_id: str) -> Message:
    return Message(
        role="tool",
        content=(answer.message and answer.message.content) or answer.text,
        tool_call_id=call_id,
        is_error=bool(answer.message and answer.message.is_error),
    )
