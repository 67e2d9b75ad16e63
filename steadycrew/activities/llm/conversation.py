"""Reading what an agent sees: a window on the session, its input, and its own passes so far."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from steadycrew.activities.context import StepContext
from steadycrew.activities.providers.messages import joined
from steadycrew.core.base import Content, as_text, cut
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.protocol import INPUT, ModelStep, Step
from steadycrew.core.wire.records import Exchange, Record
from steadycrew.turns.transcript import as_made, call_step

_FIRST_BATCH = 32
_UNLIMITED = 10**12
_CUT_NOTE_CHARS = 100
_BRIEF_CHARS = 16_000


def size(context: StepContext[Step], messages: Sequence[Message]) -> int:
    count = context.crew.plugins.counter.count
    return sum(
        4 + count(one.text) + (count(str([call.args for call in one.tool_calls])) if one.tool_calls else 0)
        for one in messages
    )


async def read_records(context: StepContext[Step], refs: Sequence[str]) -> dict[str, Record]:
    return await context.journal.read(list(dict.fromkeys(refs)))


@dataclass(frozen=True)
class AgentInput:
    """An agent's input. `message` is the user's, and `earlier` are other agents' replies in this turn."""

    message: Record | None
    source: Record
    earlier: list[Record]
    entered: Record | None

    def _changed(self, part: str) -> list[Message] | None:
        given = self.entered.extra.get(part) if self.entered else None
        return None if given is None else [Message.model_validate(message) for message in given]

    @property
    def override(self) -> list[Message] | None:
        """The whole conversation, if a middleware has rewritten the session's part of it."""
        return self._changed("messages")

    @property
    def around_history(self) -> tuple[list[Message], list[Message]] | None:
        """What goes before and after the session's messages, if a middleware has changed only that."""
        after = self._changed("after")
        return (self._changed("before") or [], after) if after else None

    @property
    def transcript(self) -> list[Message]:
        """What comes between the session's messages and the request."""
        if around := self.around_history:
            return [*around[0], *around[1][:-1]]
        given = self.message.extra.get("transcript", []) if self.message else []
        return [Message.model_validate(message) for message in given]

    def request(self, caller: str | None) -> Message:
        """All of the input as one user message."""
        if around := self.around_history:
            return around[1][-1]
        content = content_of(self.message) if self.message else ""
        for reply in self.earlier:
            content = joined(content, f"[{reply.agent} replied]\n{reply.text}")
        if self.source is not self.message and not any(reply is self.source for reply in self.earlier):
            heading = f"[Task from {caller}]\n" if caller and content else ""
            content = joined(content, joined_task(heading, content_of(self.source)))
        return Message(role="user", content=content or "(no message)")


def joined_task(heading: str, task: Content) -> Content:
    return heading + task if isinstance(task, str) and task else task


def content_of(record: Record) -> Content:
    if record.message is None or record.message.role != "user":
        return record.text
    return joined(record.message.content, "" if record.data is None else as_text(record.data))


async def read_agent_input(context: StepContext[Step]) -> AgentInput:
    assignment = context.assignment
    # In a pipeline, an agent that is handed work sees the input of the step that it serves.
    has_message = assignment.chat or (assignment.caller is not None and assignment.message != INPUT)
    refs = [
        assignment.source,
        *assignment.earlier,
        *([assignment.message] * has_message),
        *filter(None, [assignment.entered]),
    ]
    records = await read_records(context, refs)
    if assignment.entered:  # What the agent's input guardrails changed, it sees as they left it.
        cleared = records[assignment.entered].extra.get("cleared", {})
        records |= {ref: Record.model_validate(record) for ref, record in cleared.items()}
    return AgentInput(
        message=records[assignment.message] if has_message else None,
        source=records[assignment.source],
        earlier=[records[ref] for ref in assignment.earlier],
        entered=records[assignment.entered] if assignment.entered else None,
    )


def window_of(context: StepContext[Step]) -> int:
    return _UNLIMITED if context.plan.session.memory == "buffer" else context.plan.session.max_tokens


async def read_history(
    context: StepContext[Step], budget: int, since: int = 0
) -> tuple[str | None, list[Message]]:
    """The summary, and the newest whole exchanges that fit. The work is bounded by the window."""
    settings, stop = context.plan.session, context.head.pin.position if context.head.pin else 0
    if not (stop and context.assignment.chat):
        return None, []
    session = context.store.session(context.ticket)
    meta = await session.meta()
    summary = meta.summary if meta else None
    text = summary.text if summary else None
    oldest = since if settings.memory == "buffer" else max(since, stop - settings.max_turns)
    if summary and settings.memory == "summary":
        oldest = max(oldest, summary.through)
    kept: list[Message] = []
    batch = _FIRST_BATCH
    while stop > oldest:
        start = max(oldest, stop - batch)
        for exchange in reversed(await session.exchanges(start, stop)):
            messages = _seen_by(context, exchange)
            needed = size(context, messages)
            if needed > max(budget, window_of(context) // 2):
                messages = _in_brief(messages)
                needed = size(context, messages)
            budget -= needed
            if budget < 0:
                return text, kept
            kept[:0] = messages
        stop, batch = start, 3 * batch
    return text, kept


def _seen_by(context: StepContext[Step], exchange: Exchange) -> list[Message]:
    """What the user saw, and the agent's own calls. Another agent's calls name tools that it doesn't have."""
    most = context.plan.limits.max_tool_result_chars
    # An attachment that made its turn fail would make every later one fail too.
    messages = (
        [*map(_without_attachments, exchange.messages)] if exchange.status == "failed" else exchange.messages
    )
    return [
        # A session that came back from a user's own store has its tool results whole.
        message.model_copy(update={"content": cut(message.text, most)})
        if message.role == "tool" and len(message.text) > most + _CUT_NOTE_CHARS
        else message
        for message in messages
        if message.final or message.agent in (None, context.agent)
    ]


def _without_attachments(message: Message) -> Message:
    if isinstance(message.content, str):
        return message
    return message.model_copy(update={"content": joined(message.text, "(An attachment is left out.)")})


def _in_brief(messages: list[Message]) -> list[Message]:
    """What was asked and answered, so that one huge exchange hides neither itself nor all before it."""
    return [
        Message(
            role=message.role,
            content=cut(message.text, _BRIEF_CHARS),
            agent=message.agent,
            final=message.final,
        )
        for message in messages
        if message.final or message.role == "user"
    ]


async def read_passes(context: StepContext[ModelStep], budget: int) -> tuple[list[Message], bool]:
    """The agent's newest passes that fit, and always the last. Also whether there are several."""
    step, passes = context.step, 0
    kept: list[Message] = []
    stop, batch = step.number, _FIRST_BATCH
    while stop > 1:
        start = max(1, stop - batch)
        ids = [f"{step.frame}{number}" for number in range(start, stop)]
        replies = await context.journal.read(ids, shared=True)
        results = await context.journal.read(
            [call_step(one, index) for one in ids for index in range(len(replies[one].result.calls))],
            shared=True,
        )
        for one in reversed(ids):
            answers = [results[call_step(one, index)] for index in range(len(replies[one].result.calls))]
            messages = _pass_messages(replies[one], answers, by_tags=context.node.reply_format != "tools")
            budget -= size(context, messages)
            if passes and budget < 0:
                return [
                    Message(role="user", content="(Earlier steps of this work are left out.)"),
                    *kept,
                ], passes > 1
            kept[:0] = messages
            passes += 1
        stop, batch = start, 3 * batch
    return kept, passes > 1


def _pass_messages(reply: Record, answers: list[Record], *, by_tags: bool) -> list[Message]:
    said = [reply.message] if reply.message else []
    if by_tags:
        observed = reply.correction or "\n".join(answer.text for answer in answers)
        said = [message.model_copy(update={"tool_calls": []}) for message in said]
        return [*said, Message(role="user", content=f"<observation>{observed}</observation>")]
    if reply.correction or reply.message is None:
        return [*said, Message(role="user", content=reply.correction or "Go on.")]
    pairs = list(zip(reply.message.tool_calls, answers, strict=True))
    results = [
        Message(
            role="tool",
            content=answer.text,
            tool_call_id=call.id,
            is_error=bool(answer.message and answer.message.is_error),
        )
        for call, answer in pairs
    ]
    return [
        reply.message.model_copy(update={"tool_calls": [as_made(call, answer) for call, answer in pairs]}),
        *results,
    ]
