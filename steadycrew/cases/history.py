"""A session's earlier turns as a case's `history`, and back."""

from __future__ import annotations

from collections.abc import Sequence

from steadycrew.cases.format import EarlierStep, EarlierTurn, Outcome, SentMessage, stated
from steadycrew.cases.results import outcome_fields, text_of_outcome
from steadycrew.core.base import Json, attachments_of, with_attachments
from steadycrew.core.wire.data import Message, ToolCall
from steadycrew.core.wire.stored import Exchange


def transcript_fields(messages: Sequence[Message]) -> list[Json]:
    return [stated(SentMessage, **message.model_dump()) for message in messages]


def transcript_of(sent: Sequence[SentMessage]) -> list[Message]:
    return [Message.model_validate(one.model_dump()) for one in sent]


def as_earlier_turn(exchange: Exchange) -> Json:
    messages = exchange.messages
    asked = max((at for at, one in enumerate(messages) if one.role == "user"), default=-1)
    rest = messages[asked + 1 :]
    reply = rest.pop() if rest and rest[-1].final else None
    return stated(
        EarlierTurn,
        transcript=transcript_fields(messages[: max(asked, 0)]),
        user=messages[asked].content if asked >= 0 else None,
        # The results of a message's calls follow it, in their order.
        steps=[
            _step(one, rest[at + 1 : at + 1 + len(one.tool_calls)])
            for at, one in enumerate(rest)
            if one.role != "tool"
        ],
        reply=reply and reply.content,
        agent=reply and reply.agent,
        status=exchange.status,
    )


def _step(message: Message, results: list[Message]) -> Json:
    calls = [
        {"tool": call.name, "args": call.args}
        | outcome_fields(result.text, result.is_error)
        | stated(Outcome, attachments=attachments_of(result.content))
        for call, result in zip(message.tool_calls, results, strict=False)
    ]
    return stated(EarlierStep, agent=message.agent, say=message.content, calls=calls)


def as_exchange(turn: EarlierTurn, position: int) -> Exchange:
    messages = transcript_of(turn.transcript)
    if turn.user is not None:
        messages.append(Message(role="user", content=turn.user))
    for number, step in enumerate(turn.steps):
        made = {f"call_{position}_{number}_{index}": call for index, call in enumerate(step.calls)}
        calls = [ToolCall(id=name, name=call.tool, args=call.args or {}) for name, call in made.items()]
        messages.append(Message(role="assistant", content=step.say, agent=step.agent, tool_calls=calls))
        messages += [
            Message(
                role="tool",
                content=with_attachments(text_of_outcome(call), call.attachments),
                agent=step.agent,
                tool=call.tool,
                tool_call_id=name,
                is_error=call.error is not None,
            )
            for name, call in made.items()
        ]
    if turn.reply is not None:
        messages.append(Message(role="assistant", content=turn.reply, agent=turn.agent, final=True))
    return Exchange(turn_id=f"earlier-{position + 1}", status=turn.status, messages=messages)
