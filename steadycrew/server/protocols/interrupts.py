"""Approvals and questions as AG-UI's interrupts, and its `resume` as decisions."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from ag_ui import core as ui
from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError

from steadycrew.core.base import Json
from steadycrew.core.display import approval_subject, fork_warning
from steadycrew.core.errors import DecisionError, TurnConflictError, UsageError
from steadycrew.core.wire.ballots import person
from steadycrew.core.wire.data import Approval
from steadycrew.core.wire.protocol import turn_of
from steadycrew.core.wire.views import ApprovalState
from steadycrew.server.access.acting import Acting, Verdict

# An interrupt's id is its approval's. After an edit the revision follows, so a vote is for what was read.
_ID = re.compile(r"(.*?)(?:~([0-9]{1,9}))?", re.DOTALL)
_CANCEL_SECONDS = 10


class _Payload(BaseModel):
    """The answer to an approval."""

    model_config = ConfigDict(extra="forbid", title="Decision")

    approved: StrictBool
    edited_args: Json | None = Field(None, alias="editedArgs", description="Replaces all of the arguments.")
    reason: str | None = None
    value: Any = None


async def _if_theirs_to_decide(acting: Acting, approval_id: str) -> ApprovalState | None:
    state = await acting.approval_if_theirs(approval_id)
    return state if state and acting.rights.has_say(state) else None


async def interrupt_for(acting: Acting, approval: Approval) -> ui.Interrupt:
    """It has no `expiresAt`, since clients won't resume after that time, and the turn does go on."""
    state = await _if_theirs_to_decide(acting, approval.id)
    if state is None:
        message = "This needs somebody's approval. Resume to see whether it has been given."
        return ui.Interrupt(id=approval.id, reason="awaiting_approval", message=message)
    approval = state.approval
    if approval.kind == "question":
        reason, message, choices = "input_required", approval.payload["question"], approval.payload["choices"]
        schema = {"type": "string", **({"enum": choices} if choices else {})}
    else:
        reason, message = "confirmation", f"{approval_subject(approval)}\n{approval.reason}".strip()
        schema = _Payload.model_json_schema()
        message = "\n".join([message, *fork_warning(approval)])
    return ui.Interrupt(
        id=f"{approval.id}~{approval.revision}" if approval.revision else approval.id,
        reason=reason,
        message=message,
        response_schema=schema,
        metadata={"approval": approval.model_dump(mode="json", exclude_defaults=True)},
    )


async def resume(acting: Acting, entries: list[ui.ResumeEntry]) -> list[str]:
    """Pass on the decisions that the caller may still make. Returns the turns to follow."""
    # All are read first, so that a malformed one leaves the others undecided too.
    planned = [await _plan(acting, entry) for entry in entries]
    for _, act in planned:
        if act:
            await act()
    return list(dict.fromkeys(turn_id for turn_id, _ in planned))


async def _plan(acting: Acting, entry: ui.ResumeEntry) -> tuple[str, Callable[[], Awaitable[None]] | None]:
    named = _ID.fullmatch(entry.interrupt_id)
    assert named is not None
    approval_id, revision = named[1], int(named[2] or 0)
    turn = await acting.state(turn_of(approval_id))
    # A client can't go on until its resume is accepted, so one that comes too late must be accepted too.
    if approval_id not in [approval.id for approval in turn.approvals]:
        return turn.turn_id, None
    state = await _if_theirs_to_decide(acting, approval_id)
    if state is None:
        return turn.turn_id, partial(_withdraw, acting, turn.turn_id) if entry.status == "cancelled" else None
    verdict = _verdict(entry, state, revision)
    return turn.turn_id, partial(_decide, acting, approval_id, verdict) if verdict else None


async def _withdraw(acting: Acting, turn_id: str) -> None:
    """Cancel the turn, and give it a moment to end, so that the run doesn't stop at its approval again."""
    with contextlib.suppress(TurnConflictError, TimeoutError):
        await acting.turn(turn_id).cancel()
        async with asyncio.timeout(_CANCEL_SECONDS), contextlib.aclosing(acting.events(turn_id)) as events:
            async for _ in events:
                pass


async def _decide(acting: Acting, approval_id: str, verdict: Verdict) -> None:
    """If the approval has moved on, that is no error: the run shows how it stands now."""
    try:
        await acting.decide(approval_id, verdict)
    except DecisionError:
        state = await acting.approval(approval_id)
        has_voted = any(person(vote.by) == person(acting.caller.id) for vote in state.approval.votes)
        is_stale = verdict.decision == "approve" and state.approval.revision != verdict.revision
        if not (state.decision or has_voted or is_stale):
            raise


def _verdict(entry: ui.ResumeEntry, state: ApprovalState, revision: int) -> Verdict | None:
    payload = entry.payload
    if entry.status == "cancelled":
        return Verdict(decision="reject")
    if payload is None:
        return None
    if state.approval.kind == "question":
        is_wrapped = isinstance(payload, dict) and payload.keys() in ({"value"}, {"answer"})
        return Verdict(decision="answer", value=next(iter(payload.values())) if is_wrapped else payload)
    try:
        said = _Payload.model_validate({"approved": payload} if isinstance(payload, bool) else payload)
    except ValidationError:
        raise UsageError(
            'The payload for an approval is {"approved": true} or {"approved": false}, and may have a'
            ' "reason", "editedArgs" or a "value". Nothing was decided.'
        ) from None
    if not said.approved:
        return Verdict(decision="reject", reason=said.reason)
    return Verdict(
        decision="approve", reason=said.reason, args=said.edited_args, value=said.value, revision=revision
    )
