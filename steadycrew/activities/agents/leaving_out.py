"""Trying a refused request again with less in it, so that no earlier content makes a session unusable.

Providers rarely say which part of a request they object to, and each has its own words for it. So the parts
are left out one after another, the likeliest first, until a request is accepted. The session keeps them all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import structlog

from steadycrew.activities.agents.history import CUT_NOTE_CHARS, SHORTEST_RESULT_CHARS, PastTurn
from steadycrew.activities.context import StepContext
from steadycrew.core.base import Json, changed, cut, digest
from steadycrew.core.wire import facts
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.facts import LeftOut
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.providers.refusals import Refusal

log = structlog.get_logger("steadycrew")

_REFUSAL_CHARS = 500


@dataclass(frozen=True)
class Dispensable:
    """The parts of a request that it could have done without."""

    turns: Sequence[PastTurn] = ()
    has_media: bool = False
    has_summary: bool = False
    # The size of the earlier turns and of the agent's own work, if a smaller window would reduce it.
    tokens: int = 0
    # The length of the longest result in the agent's own work.
    result_chars: int = 0


class Omissions:
    """What one run of an agent leaves out. It lasts for the run, so that each call needn't find it anew."""

    def __init__(self, context: StepContext[Step], frame: StepId) -> None:
        self._context = context
        self._frame = frame
        self._fact = facts.left_out(frame, context.step.epoch)
        self._left_out: LeftOut | None = None

    async def current(self) -> LeftOut:
        if self._left_out is None:
            self._left_out = await self._context.journal.recall(self._fact) or LeftOut()
        return self._left_out

    async def add_after(self, refusal: Refusal, sent: Dispensable) -> bool:
        """Leave the next part out. Returns false if none is left that could be the cause."""
        left_out = await self.current()
        if not (more := _next_part(left_out, refusal, sent)):
            return False
        reason = cut(str(refusal), _REFUSAL_CHARS)
        self._left_out = changed(left_out, refusal=reason, step=self._context.step.id, **more)
        await self._context.journal.remember(self._fact, self._left_out)
        return True

    async def warn(self) -> None:
        """For when a request has been answered. Before then, the cause may yet turn out to be another."""
        if not (left_out := self._left_out) or not left_out.refusal:
            return
        text = f"{left_out.refusal}. It answered once these were left out: {_described(left_out)}."
        log.warning("part of the conversation was left out of a request", reason=text)
        await self._context.warn(self._frame, text, digest(text))


def _next_part(left_out: LeftOut, refusal: Refusal, sent: Dispensable) -> Json:
    # Only then does the agent lose whole steps of its own work, since it might take those steps again.
    if refusal.kind == "too_long" and sent.tokens:
        return {"window": min(sent.tokens, left_out.window or sent.tokens) // 2}
    if not left_out.unfinished_turns and any(turn.is_unfinished for turn in sent.turns):
        return {"unfinished_turns": True}
    if refusal.kind == "declined":  # It is the model's answer, and each further try would be paid for.
        return {}
    if sent.has_media:
        return {"media": True}
    if sent.turns:
        return {"turns_kept": len(sent.turns) // 2}
    if sent.has_summary:
        return {"summary": True}
    if sent.result_chars > SHORTEST_RESULT_CHARS + CUT_NOTE_CHARS:
        return {"result_chars": max(SHORTEST_RESULT_CHARS, sent.result_chars // 2)}
    return {}


def _described(left_out: LeftOut) -> str:
    parts = {
        "the text of earlier turns that didn't finish": left_out.unfinished_turns,
        "images and files from before the user's message, or from tools": left_out.media,
        f"all but the last {left_out.turns_kept} earlier turns": left_out.turns_kept,
        "all earlier turns": left_out.turns_kept == 0,
        "the summary and the memories": left_out.summary,
        f"the oldest messages and the ends of long results, past {left_out.window} tokens": (
            left_out.window is not None
        ),
        f"the ends of long results, past {left_out.result_chars} characters": left_out.result_chars,
    }
    return "; ".join(part for part, is_left_out in parts.items() if is_left_out)


def newest_turns(turns: Sequence[PastTurn], left_out: LeftOut) -> Sequence[PastTurn]:
    return turns if left_out.turns_kept is None else turns[max(0, len(turns) - left_out.turns_kept) :]


def messages_of(turns: Sequence[PastTurn], left_out: LeftOut) -> list[Message]:
    return [
        message
        for turn in turns
        for message in (
            _in_outline(turn) if turn.is_unfinished and left_out.unfinished_turns else turn.messages
        )
    ]


def _in_outline(turn: PastTurn) -> list[Message]:
    """Its calls are named, or else the model might make a refund again that it has made already."""
    called = f" Its calls: {', '.join(turn.calls)}." if turn.calls else ""
    return [
        Message(role="user", content="(This message is left out.)"),
        Message(role="assistant", content=f"(This turn didn't finish, and its text is left out.{called})"),
    ]
