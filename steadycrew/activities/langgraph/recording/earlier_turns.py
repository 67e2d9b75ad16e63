"""Leaving a session's earlier turns out of a graph's requests, once a provider has refused them.

The graph gets the refusal first, as it would on plain LangGraph, and may deal with it. If it fails instead,
its step runs again, with less in its requests. Its state stays as it is.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from langchain_core.messages import BaseMessage

from steadycrew.activities.agents.history import TURNS_SEARCHED, PastTurn, calls_in_outline, without_media
from steadycrew.activities.agents.input import content_of, read_agent_input
from steadycrew.activities.agents.leaving_out import Dispensable, Omissions, messages_of, newest_turns
from steadycrew.activities.context import StepContext
from steadycrew.activities.langgraph.recording.exceptions import causes
from steadycrew.core.base import attachments_of, changed, text_of
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.facts import LeftOut
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.providers.messages import from_langchain, to_langchain
from steadycrew.providers.refusals import Refusal

# A shorter text, such as "yes", is in many prompts by chance.
_SHORTEST_QUOTE = 4
_USERS_LABEL = re.compile(r"\b(human|user|customer)\]?[:>] *", re.IGNORECASE)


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
        exchanges = await session.exchanges(max(0, stop - TURNS_SEARCHED), stop)
        past = [PastTurn.of(exchange, exchange.messages) for exchange in exchanges]
        start = _start_of_this_turn(messages, asked)
        pairs = [(_with_content(one), one) for one in messages[:start] if one.type != "system"]
        own, turns = _as_turns([ours for ours, _ in pairs], past, is_whole_session=stop <= TURNS_SEARCHED)
        if turns:
            instructions = [message for message in messages[:start] if message.type == "system"]
            earlier, sent = _without_messages(pairs, own, turns, left_out)
            return [*instructions, *earlier, *messages[start:]], sent
        return _without_quotes(messages, asked, past, left_out)


def _start_of_this_turn(messages: list[BaseMessage], asked: str) -> int:
    from_user = [position for position, message in enumerate(messages) if message.type == "human"]
    return max([at for at in from_user if asked in messages[at].text] or from_user, default=0)


def _without_messages(
    pairs: list[tuple[Message, BaseMessage]], own: list[Message], turns: Sequence[PastTurn], left_out: LeftOut
) -> tuple[list[BaseMessage], Dispensable]:
    turns = newest_turns(turns, left_out)
    earlier = messages_of(turns, left_out)
    if left_out.media:
        earlier = [*map(without_media, earlier)]
    # A message that is kept goes as the graph's own object, with all that ours has no place for.
    originals = {id(ours): original for ours, original in pairs}
    sent = [originals.get(id(message)) or to_langchain(message) for message in [*own, *earlier]]
    return sent, Dispensable(turns, has_media=any(attachments_of(one.content) for one in earlier))


def _with_content(message: BaseMessage) -> Message:
    """`from_langchain` keeps only the text of a tool's result."""
    ours = from_langchain(message)
    return changed(ours, content=message.content) if ours.role == "tool" else ours


def _as_turns(
    messages: list[Message], past: list[PastTurn], *, is_whole_session: bool
) -> tuple[list[Message], list[PastTurn]]:
    """The graph's own messages, such as examples, and the session's turns that follow them."""
    groups: list[list[Message]] = []
    for message in messages:
        if message.role == "user" or not groups:
            groups.append([])
        groups[-1].append(message)
    # Newest first, and each turn only once, since a user may well send the same text again.
    matches: list[PastTurn | None] = []
    for group in reversed(groups):
        found = next((at for at in reversed(range(len(past))) if _holds(group, past[at])), None)
        matches.insert(0, None if found is None else past[found])
        past = past[:found]
    first = next((at for at, turn in enumerate(matches) if turn), len(groups))
    first = first if is_whole_session or first == len(groups) else 0
    return [message for group in groups[:first] for message in group], [
        PastTurn(group, bool(turn and turn.is_unfinished), turn.calls if turn else calls_in_outline(group))
        for group, turn in zip(groups[first:], matches[first:], strict=True)
    ]


def _holds(group: list[Message], turn: PastTurn) -> bool:
    """Whether these messages are that turn's. The graph may have added to the user's text, or changed it."""
    asked = [one.text for one in turn.messages if one.role == "user"]
    answers = [one.text for one in turn.messages if one.final]
    opening = group[0].text
    return any(text in opening or _are_alike(text, opening) for text in asked) or group[-1].text in answers


def _are_alike(first: str, second: str) -> bool:
    ours, theirs = set(first.split()), set(second.split())
    return 2 * len(ours & theirs) >= len(ours | theirs)


def _without_quotes(
    messages: list[BaseMessage], asked: str, past: list[PastTurn], left_out: LeftOut
) -> tuple[list[BaseMessage], Dispensable]:
    said = [message for turn in past for message in turn.messages]
    prompts = [message for message in messages if _may_quote(message, said)]
    joined = "\n".join(message.text for message in prompts)

    def quotes(turn: PastTurn) -> list[str]:
        return [one.text for one in turn.messages if one.text not in asked and _is_quoted(one.text, joined)]

    quoted = [turn for turn in past if quotes(turn)]
    turns = newest_turns(quoted, left_out)
    gone = quoted[: len(quoted) - len(turns)]
    gone += [turn for turn in turns if turn.is_unfinished and left_out.unfinished_turns]
    texts = sorted((text for turn in gone for text in quotes(turn)), key=len, reverse=True)
    return [_blanked(one, texts) if one in prompts else one for one in messages], Dispensable(turns)


def _may_quote(message: BaseMessage, said: list[Message]) -> bool:
    """A user must not be able to have the graph's instructions left out, by having sent the same words."""
    if not isinstance(message.content, str):
        return False
    return message.type == "human" or (message.type == "system" and _shows_chat(message.text, said))


def _shows_chat(prompt: str, said: list[Message]) -> bool:
    """Whether the prompt quotes a reply, or has a message after a label such as "User:"."""
    if any(one.final and _is_quoted(one.text, prompt) for one in said):
        return True
    texts = tuple(one.text for one in said if one.text)
    return any(prompt.startswith(texts, label.end()) for label in _USERS_LABEL.finditer(prompt))


def _as_quote(text: str) -> str:
    """The pattern for `text` as a quote, and not as the first words of some other sentence."""
    return rf"(?<!\w){re.escape(text)}(?! ?\w)"


def _is_quoted(text: str, prompt: str) -> bool:
    return len(text) >= _SHORTEST_QUOTE and text in prompt and bool(re.search(_as_quote(text), prompt))


def _blanked(message: BaseMessage, texts: list[str]) -> BaseMessage:
    content = re.sub("|".join(map(_as_quote, texts)), "(left out)", message.text) if texts else message.text
    return message.model_copy(update={"content": content})
