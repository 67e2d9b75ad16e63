"""The rolling summary of a long session."""

from __future__ import annotations

from collections.abc import Callable

import structlog
from langchain_core.messages import HumanMessage, SystemMessage

from steadycrew.activities.calls.model_call import ModelCall, make_model_call, model_record
from steadycrew.activities.calls.model_request import Prompt, Reply
from steadycrew.activities.context import StepContext
from steadycrew.core.base import changed, cut
from steadycrew.core.display import call_text
from steadycrew.core.errors import ModelError
from steadycrew.core.settings.sections import ModelSettings, SessionSettings
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.records import ModelRecord
from steadycrew.core.wire.results import ModelResult, SummaryResult
from steadycrew.core.wire.steps import Step
from steadycrew.core.wire.stored import Exchange, Marks, Summary
from steadycrew.crew.loader import SUMMARISER
from steadycrew.providers.refusals import Refusal
from steadycrew.store.session.sessions import SessionData
from steadycrew.store.turn.journal import Entry

log = structlog.get_logger("steadycrew")

_INSTRUCTION = (
    "You keep the running summary of a conversation. Merge the new exchanges into the summary so far."
    " Keep names, numbers, decisions, actions taken and open questions. Reply with the new summary alone,"
    " in under 400 words."
)
_MESSAGE_CHARS = 8000
_CHARS_A_TOKEN = 4
_SMALLEST_WINDOW = 500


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


async def summarize_session(context: StepContext[Step]) -> ModelRecord | SummaryResult:
    plan, session = context.plan, context.store.session(context.ticket)
    summary, exchanges, through = await overdue(session, plan.session, context.position, context.count_tokens)
    model = plan.model or next((node.model for node in plan.nodes.values() if node.model), None)
    if not exchanges or model is None:
        return SummaryResult()
    lines = [cut(_line(message), _MESSAGE_CHARS) for exchange in exchanges for message in exchange.messages]
    new_text = "\n".join(lines)
    new_summary: Summary | None = None

    async def prompt(_: ModelSettings, marks: Marks) -> Prompt:
        tokens = marks.window or 2 * plan.session.max_tokens
        text = new_text[-_CHARS_A_TOKEN * tokens :]
        request = f"The summary so far:\n{summary.text or '(none)'}\n\nThe new exchanges:\n{text}"
        return Prompt([SystemMessage(_INSTRUCTION), HumanMessage(request)])

    async def after_refusal(refusal: Refusal, marks: Marks) -> Marks | None:
        """Keep only the newer half of the exchanges. What the provider objects to may be in the older."""
        sent = min(len(new_text) // _CHARS_A_TOKEN, marks.window or 2 * plan.session.max_tokens)
        if sent <= _SMALLEST_WINDOW:
            return None
        log.warning("older exchanges are left out of the session's summary", reason=str(refusal))
        return changed(marks, window=sent // 2)

    async def read_reply(reply: Reply) -> Entry[ModelRecord]:
        nonlocal new_summary
        if reply.text.strip() and not (reply.was_truncated or reply.was_refused):
            new_summary = Summary(text=reply.text, through=through)
        message = Message(role="assistant", content=reply.text) if reply.text else None
        result = ModelResult(spend=reply.spend)
        return Entry(model_record(context, reply, message=message, node=SUMMARISER, result=result))

    try:
        record = await make_model_call(
            context, ModelCall(context.step.id, model, SUMMARISER, prompt, read_reply, after_refusal)
        )
    except ModelError as error:
        # The turn goes on with the window alone, and the next one tries again. Otherwise one old message that
        # the provider refuses would fail every later turn of the session.
        log.warning("the session was not summarised", error=error.message)
        return SummaryResult()
    # The call is recorded first. If the summary came first and the worker died, it would never be charged.
    if new_summary:
        await session.save_summary(new_summary)
        await context.turn.kept.keep_summary(new_summary)
    return record
