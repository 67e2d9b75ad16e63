"""Leaving a session's earlier turns out of a graph's requests, once a provider has refused them.

The graph gets the refusal first, as it would on plain LangGraph, and may deal with it. If it fails instead,
its step runs again, with less in its requests. Its state stays as it is.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from langchain_core.messages import BaseMessage

from steadycrew.activities.agents.history import PastTurn, media_in, tools_called, without_media
from steadycrew.activities.agents.input import content_of, read_agent_input
from steadycrew.activities.agents.leaving_out import Dispensable, Omissions, messages_of, newest_turns
from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.recording.exceptions import causes
from steadycrew.core.base import changed, text_of
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.facts import LeftOut
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.providers.messages import from_langchain, to_langchain
from steadycrew.providers.refusals import Refusal

_TURNS_SEARCHED = 200
# A shorter text, such as "yes", is in many prompts by chance.
_SHORTEST_QUOTE = 4


class EarlierTurns:
    def __init__(self, context: StepContext[Step], frame: StepId) -> None:
        self._context = context
        self._omissions = Omissions(context, frame)
        # The refusals that the graph was given, each with the messages of its request.
        self._refused: list[tuple[Exception, Refusal, list[BaseMessage]]] = []

    @property
    def _may_exist(self) -> bool:
        return bool(self._context.position) and not self._context.is_nested

    async def to_send(self, messages: list[BaseMessage]) -> list[BaseMessage]:
        left_out = await self._omissions.current() if self._may_exist else LeftOut()
        return (await self._reduced(messages, left_out))[0] if left_out.refusal else messages

    async def warn_of_omissions(self) -> None:
        await self._omissions.warn()

    def note_refusal(self, error: Exception, refusal: Refusal, messages: list[BaseMessage]) -> None:
        self._refused.append((error, refusal, messages))

    async def leave_more_out_after(self, error: BaseException) -> bool:
        """For the error that ended a step. Returns whether the step is worth running again."""
        chain = causes(error)
        refused = next((one for one in self._refused if one[0] in chain), None)
        return refused is not None and await self.leave_more_out(*refused[1:])

    async def leave_more_out(self, refusal: Refusal, messages: list[BaseMessage]) -> bool:
        if not self._may_exist:
            return False
        _, sent = await self._reduced(messages, await self._omissions.current())
        return await self._omissions.add_after(refusal, sent)

    async def _reduced(
        self, messages: list[BaseMessage], left_out: LeftOut
    ) -> tuple[list[BaseMessage], Dispensable]:
        """Most graphs send earlier turns as messages. Others quote them in the text of one prompt."""
        context = self._context
        agent_input = await read_agent_input(context)
        asked = text_of(content_of(agent_input.message or agent_input.source))
        session, stop = context.store.session(context.ticket), context.position
        exchanges = await session.exchanges(max(0, stop - _TURNS_SEARCHED), stop)
        past = [PastTurn.of(exchange, exchange.messages) for exchange in exchanges]
        start = _start_of_this_turn(messages, asked)
        if any(message.type != "system" for message in messages[:start]):
            return _without_messages(messages, start, past, left_out)
        return _without_quotes(messages, asked, past, left_out)


def _start_of_this_turn(messages: list[BaseMessage], asked: str) -> int:
    from_user = [position for position, message in enumerate(messages) if message.type == "human"]
    return max([at for at in from_user if asked in messages[at].text] or from_user, default=0)


def _without_messages(
    messages: list[BaseMessage], start: int, past: list[PastTurn], left_out: LeftOut
) -> tuple[list[BaseMessage], Dispensable]:
    instructions = [message for message in messages[:start] if message.type == "system"]
    pairs = [(_with_content(message), message) for message in messages[:start] if message.type != "system"]
    turns = newest_turns(_as_turns([ours for ours, _ in pairs], past), left_out)
    earlier = messages_of(turns, left_out)
    if left_out.media:
        earlier = [*map(without_media, earlier)]
    # A message that is kept goes as the graph's own object, with all that ours has no place for.
    originals = {id(ours): original for ours, original in pairs}
    sent = [originals.get(id(message)) or to_langchain(message) for message in earlier]
    has_media = any(map(media_in, earlier))
    return [*instructions, *sent, *messages[start:]], Dispensable(turns, has_media)


def _with_content(message: BaseMessage) -> Message:
    """`from_langchain` keeps only the text of a tool's result."""
    ours = from_langchain(message)
    return changed(ours, content=message.content) if ours.role == "tool" else ours


def _as_turns(messages: list[Message], past: list[PastTurn]) -> list[PastTurn]:
    """Each message of the user's begins a turn. The session knows which of them didn't finish."""
    groups: list[list[Message]] = []
    for message in messages:
        if message.role == "user" or not groups:
            groups.append([])
        groups[-1].append(message)
    unfinished = {
        one.text for turn in past if turn.is_unfinished for one in turn.messages if one.role == "user"
    }

    def is_unfinished(group: list[Message]) -> bool:
        is_answered = group[-1].role == "assistant" and not group[-1].tool_calls
        return not is_answered or any(f"{group[0].text}\n".startswith(f"{text}\n") for text in unfinished)

    return [PastTurn(group, is_unfinished(group), tools_called(group)) for group in groups]


def _without_quotes(
    messages: list[BaseMessage], asked: str, past: list[PastTurn], left_out: LeftOut
) -> tuple[list[BaseMessage], Dispensable]:
    prompts = "\n".join(message.text for message in messages if _may_quote(message))

    def quotes(turn: PastTurn) -> list[str]:
        texts = (message.text for message in turn.messages)
        return [
            text for text in texts if len(text) >= _SHORTEST_QUOTE and text in prompts and text not in asked
        ]

    quoted = [turn for turn in past if quotes(turn)]
    turns = newest_turns(quoted, left_out)
    gone = quoted[: len(quoted) - len(turns)]
    gone += [turn for turn in turns if turn.is_unfinished and left_out.unfinished_turns]
    return _blanked(messages, [text for turn in gone for text in quotes(turn)]), Dispensable(turns)


def _may_quote(message: BaseMessage) -> bool:
    return message.type in ("human", "system") and isinstance(message.content, str)


def _blanked(messages: list[BaseMessage], texts: Sequence[str]) -> list[BaseMessage]:
    if not texts:
        return messages
    longest_first = sorted(texts, key=len, reverse=True)
    pattern = re.compile("|".join(rf"(?<!\w){re.escape(text)}(?!\w)" for text in longest_first))
    return [
        message.model_copy(update={"content": pattern.sub("(left out)", message.text)})
        if _may_quote(message)
        else message
        for message in messages
    ]
