"""The rolling summary of a long session."""

from __future__ import annotations

from collections.abc import Callable

import structlog
from langchain_core.messages import HumanMessage, SystemMessage

from steadycrew.activities.calls.model_call import ask_model, model_record, save_reply
from steadycrew.activities.calls.model_request import Prompt
from steadycrew.activities.calls.text_stream import TextStream
from steadycrew.activities.context import StepContext
from steadycrew.core.base import cut
from steadycrew.core.display import call_text
from steadycrew.core.errors import ModelError
from steadycrew.core.settings.sections import ModelSettings, SessionSettings
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.protocol import Result, Step
from steadycrew.core.wire.records import Exchange, Marks, Record, Summary
from steadycrew.crew.loader import SUMMARISER
from steadycrew.store.session.sessions import SessionData
from steadycrew.store.turn.journal import Entry

log = structlog.get_logger("steadycrew")

_INSTRUCTION = (
    "You keep the running summary of a conversation. Merge the new exchanges into the summary so far."
    " Keep names, numbers, decisions, actions taken and open questions. Reply with the new summary alone,"
    " in under 400 words."
)
_MESSAGE_CHARS = 8000


def _line(message: Message) -> str:
    calls = (f"(calls {call_text(call.name, call.args)})" for call in message.tool_calls)
    return " ".join(filter(None, [f"{message.tool or message.role}:", message.text, *calls]))


async def overdue(
    session: SessionData, settings: SessionSettings, position: int, tokens: Callable[[str], int]
) -> tuple[Summary, list[Exchange], int]:
    """The summary, the exchanges that should now go into it, and the position that it would then reach.

    Nothing is due until the window is nearly full. Then half of it goes, so that few turns pay for a summary.
    """
    meta = await session.meta()
    summary = (meta and meta.summary) or Summary(text="")
    start = max(min(summary.through, position), position - 2 * settings.max_turns)
    exchanges = await session.exchanges(start, position)
    sizes = [sum(4 + tokens(_line(message)) for message in exchange.messages) for exchange in exchanges]
    if len(sizes) <= settings.max_turns and sum(sizes) <= 0.75 * settings.max_tokens:
        return summary, [], start
    count = 1
    while len(sizes) - count > settings.max_turns // 2 or sum(sizes[count:]) > 0.4 * settings.max_tokens:
        count += 1
    return summary, exchanges[:count], start + count


async def summarize_session(context: StepContext[Step]) -> Record | Result:
    plan, step, session = context.plan, context.step, context.store.session(context.ticket)
    position = context.head.pin.position if context.head.pin else 0
    summary, exchanges, through = await overdue(session, plan.session, position, context.tokens)
    model = plan.model or next((node.model for node in plan.nodes.values() if node.model), None)
    if not exchanges or model is None:
        return Result()
    lines = [cut(_line(message), _MESSAGE_CHARS) for exchange in exchanges for message in exchange.messages]

    async def prepare(_: ModelSettings, marks: Marks) -> Prompt:
        text = "\n".join(lines)[-4 * (marks.window or 2 * plan.session.max_tokens) :]
        request = f"The summary so far:\n{summary.text or '(none)'}\n\nThe new exchanges:\n{text}"
        return Prompt(
            [SystemMessage(_INSTRUCTION), HumanMessage(request)], droppable=(marks.window or 10**9) > 500
        )

    _, marks = await context.look_up(step.id)
    stream = TextStream(context, step.id, marks, enabled=False, visible=False)
    # A summary that fails leaves the window to do its work, and is tried again next turn. Otherwise one
    # old message that the provider refuses would fail every later turn of the session.
    try:
        reply = await ask_model(context, step.id, model, prepare, stream, agent=SUMMARISER)
    except ModelError as error:
        log.warning("the session was not summarised", error=error.message)
        return Result()
    message = Message(role="assistant", content=reply.text) if reply.text else None
    record = model_record(context, reply, message=message, node=SUMMARISER, result=Result(spend=reply.spend))
    # Recorded first: once the summary is saved nothing is due, and a second attempt would never pay for it.
    record = await save_reply(context, step.id, Entry(record))
    if reply.text.strip() and not (reply.cut or reply.refused):
        await session.save_summary(Summary(text=reply.text, through=through))
    return record
