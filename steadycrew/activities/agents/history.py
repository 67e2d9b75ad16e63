"""The window on a session's earlier turns that an agent sees."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from steadycrew.activities.context import StepContext
from steadycrew.core.base import attachments_of, cut, once_each, with_attachments
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.steps import Step
from steadycrew.core.wire.stored import Exchange
from steadycrew.providers.messages import joined
from steadycrew.store.batches import one_request
from steadycrew.turns.transcript import MAY_HAVE_RUN, UNKNOWN_OUTCOME

# History is read newest first, in growing batches, so that little is read beyond what fits.
FIRST_BATCH = 32
_UNLIMITED = 10**12
CUT_NOTE_CHARS = 100
# A tool's result is never cut to less than this.
SHORTEST_RESULT_CHARS = 500
# How many of a session's turns are searched for those that a graph's state holds.
TURNS_SEARCHED = 200
_BRIEF_CHARS = 16_000


def size(context: StepContext[Step], messages: Sequence[Message]) -> int:
    return _size(context.crew.plugins.counter.count, messages)


def _size(count: Callable[[str], int], messages: Sequence[Message]) -> int:
    return sum(
        4 + count(one.text) + (count(str([call.args for call in one.tool_calls])) if one.tool_calls else 0)
        for one in messages
    )


def window_of(context: StepContext[Step]) -> int:
    return _UNLIMITED if context.plan.session.memory == "buffer" else context.plan.session.max_tokens


class PastTurn(NamedTuple):
    messages: list[Message]
    is_unfinished: bool
    # From `calls_in_outline`, whichever agent made them.
    calls: list[str]

    @classmethod
    def of(cls, exchange: Exchange, messages: list[Message]) -> PastTurn:
        return cls(messages, exchange.status != "completed", calls_in_outline(exchange.messages))


def calls_in_outline(messages: Sequence[Message]) -> list[str]:
    """The tool of each call and how it ended, with none of the text that a provider may have refused."""
    calls = [call for message in messages for call in message.tool_calls]
    results = {message.tool_call_id: message for message in messages if message.role == "tool"}
    counts = Counter((call.name, _ending(results.get(call.id))) for call in calls)
    return [f"{name} ({ending}{f', {n} times' * (n > 1)})" for (name, ending), n in counts.items()]


def _ending(result: Message | None) -> str:
    if result is None or result.text in (UNKNOWN_OUTCOME, MAY_HAVE_RUN):
        return "outcome unknown"
    return "failed or was not made" if result.is_error else "succeeded"


async def read_history(
    context: StepContext[Step], budget: int, since: int = 0
) -> tuple[str | None, list[Message]]:
    summary, turns = await read_past_turns(context, budget, since)
    return summary, [message for turn in turns for message in turn.messages]


async def read_past_turns(
    context: StepContext[Step], budget: int, since: int = 0
) -> tuple[str | None, list[PastTurn]]:
    """The session's summary, and its newest whole exchanges that fit in `budget` tokens, from `since` on."""
    settings, stop = context.plan.session, context.position
    if not (stop and context.assignment.sees_conversation):
        return None, []
    session = context.store.session(context.ticket)
    oldest = since if settings.memory == "buffer" else max(since, stop - settings.max_turns)
    with one_request():
        meta, read = await asyncio.gather(
            session.meta(), session.exchanges(max(oldest, stop - FIRST_BATCH), stop)
        )
    summary = meta.summary if meta else None
    if summary and settings.memory == "summary":
        oldest = max(oldest, summary.through)
    count, most = context.crew.plugins.counter.count, context.plan.limits.max_tool_result_chars
    agent, half_window = context.agent, window_of(context) // 2
    kept: list[PastTurn] = []
    for age in range(1, stop - oldest + 1):
        if age > len(read):
            read[:0] = await session.exchanges(max(oldest, stop - 4 * len(read)), stop - len(read))
        turn, needed = _seen_by(read[-age], agent, most, count)
        if needed > max(budget, half_window):
            turn = turn._replace(messages=_in_brief(turn.messages))
            needed = size(context, turn.messages)
        budget -= needed
        if budget < 0:
            break
        kept.append(turn)
    context.exchanges_read[:] = read
    return summary.text if summary else None, kept[::-1]


@once_each
def _seen_by(exchange: Exchange, agent: str, most: int, count: Callable[[str], int]) -> tuple[PastTurn, int]:
    """What the user saw and the agent's own calls, with the size of that in tokens.

    Another agent's calls name tools that it doesn't have. A tool's result is cut to `most` characters.
    """
    # An attachment that made its turn fail would make every later one fail too.
    messages = [*map(without_media, exchange.messages)] if exchange.status == "failed" else exchange.messages
    seen = [
        # A session that came back from a user's own store has its tool results whole.
        with_text_cut(message, most)
        if message.role == "tool" and len(message.text) > most + CUT_NOTE_CHARS
        else message
        for message in messages
        if message.final or message.agent in (None, agent)
    ]
    return PastTurn.of(exchange, seen), _size(count, seen)


def with_text_cut(message: Message, chars: int) -> Message:
    content = with_attachments(cut(message.text, chars), attachments_of(message.content))
    return message.model_copy(update={"content": content})


def without_media(message: Message) -> Message:
    if not attachments_of(message.content):
        return message
    return message.model_copy(update={"content": joined(message.text, "(An attachment is left out.)")})


def _in_brief(messages: list[Message]) -> list[Message]:
    """Only the question and the answer. A huge exchange would otherwise end the window."""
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
