"""A fork asks nobody and waits for nothing, unless it is live. Its answers come from its recording."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from steadycrew.activities.context import StepContext
from steadycrew.core.base import changed
from steadycrew.core.errors import AgentError
from steadycrew.core.wire.forks import E, RecordedDecision
from steadycrew.core.wire.protocol import Decision
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step

_NO_ANSWER = "the original turn has no answer to this, and a fork asks nobody."
# A node may ask again and again until it likes the answer.
_MOST_UNANSWERED = 20


async def take_recorded(
    context: StepContext[Step],
    wanted: E,
    taker: str,
    is_alike: Callable[[Any], bool] = lambda about: False,
) -> E | None:
    """The first free entry that is about the same as `wanted`. Parallel calls each get their own step's."""
    recording, kind = context.turn.recording, type(wanted)
    found = await recording.candidates(kind, wanted.subject)
    found.sort(key=lambda one: (one.step != wanted.step, StepId(one.step).visit != wanted.step.visit))
    fits: list[Callable[[Any], bool]] = [
        lambda about: about == wanted.about,
        lambda about: about is not None and is_alike(about),
        lambda about: about is None,
    ]
    for fit in fits:
        if taken := await recording.take(
            context.lease, kind, taker, [one for one in found if fit(one.about)]
        ):
            return taken
    return None


async def note_asked(
    context: StepContext[Step], name: str, asked: RecordedDecision, found: RecordedDecision | None
) -> None:
    answer = found.model_dump(include={"decision", "by", "reason", "edit", "value"}) if found else {}
    await context.turn.recording.note_asked(name, changed(asked, **answer))


def as_decision(name: str, found: RecordedDecision | None) -> Decision:
    if found is None or found.decision is None:
        return Decision(approval_id=name, decision="reject", by="the fork", reason=_NO_ANSWER)
    said = found.model_dump(include={"decision", "by", "reason", "value"})
    return Decision(approval_id=name, args=found.edit, **said)


async def decide_from_recording(context: StepContext[Step], name: str, asked: RecordedDecision) -> Decision:
    found = await take_recorded(context, asked, name)
    await note_asked(context, name, asked, found)
    if found is None or found.decision is None:
        unanswered = [one for one in await context.turn.recording.asked() if one.decision is None]
        if sum(one.step == asked.step for one in unanswered) > _MOST_UNANSWERED:
            raise AgentError(
                f'Agent "{context.agent}" has asked over {_MOST_UNANSWERED} times what the original turn has'
                " no answer to. Use a live fork, which asks people, or give the case a decision."
            )
        await context.warn(asked.step, f"An approval was taken as rejected: {_NO_ANSWER}", name)
    return as_decision(name, found)
