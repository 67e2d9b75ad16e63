"""Turns and events for anyone but an operator: the conversation, without the agents' working."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from pydantic import BaseModel

from steadycrew.core.base import changed
from steadycrew.core.wire.data import Approval, ErrorInfo, Event, Message, OpenWait, Status, Turn
from steadycrew.core.wire.views import ChatTurn

# An error's own message may quote a prompt, a tool's result or a server's address.
_SAFE_MESSAGES = {
    "TurnCancelledError": "The turn was cancelled.",
    "GuardrailError": "The message or its reply didn't pass the crew's checks. Try other words, or fewer.",
    "BudgetExceededError": "A spending limit has been reached. Try again later.",
    "ModelUnavailableError": "The model can't be reached. Try again in a moment.",
    "TurnTimeoutError": "It took too long. Try again.",
}
_OTHERWISE = "The turn failed. An operator can see why, from its id: {}"
# Of an approval that is for others to decide, the user learns only that it is there.
_OF_AN_APPROVAL = {"id", "kind", "turn_id", "crew", "session_id", "user_id", "tenant_id"}
_OF_AN_EVENT = {
    "id",
    "type",
    "turn_id",
    "step",
    "attempt",
    "visible",
    "decision",
    "status",
    "finished",
    "total",
}


class VisibleTurn(BaseModel):
    """A turn for a caller who is no operator. `messages` has the user's, and the reply."""

    turn_id: str
    crew: str
    session_id: str
    user_id: str | None
    tenant_id: str | None
    status: Status
    output: str
    data: Any
    messages: list[Message]
    approvals: list[Approval]
    waits: list[OpenWait]
    error: ErrorInfo | None
    started_at: datetime
    ended_at: datetime | None
    latency_ms: float | None


class VisibleSession(BaseModel):
    """A session for a caller who is no operator."""

    crew: str
    session_id: str
    messages: list[Message]
    next_cursor: str | None
    open_turns: list[VisibleTurn]


def visible_turn(turn: Turn) -> VisibleTurn:
    asked = [message for message in turn.messages if message.role == "user"][-1:]
    replies = [Message(role="assistant", content=one.text, final=True) for one in turn.messages if one.final]
    hidden = {
        "messages": asked + replies,
        "approvals": [_visible_approval(approval) for approval in turn.approvals],
        "waits": [changed(wait, key=None) for wait in turn.waits],
        "error": visible_error(turn.error, turn.turn_id),
    }
    return VisibleTurn(**dict(turn) | hidden)


def messages_of(turn: ChatTurn) -> list[Message]:
    replies = [Message(role="assistant", content=turn.reply, final=True)] if turn.reply else []
    return [Message(role="user", content=turn.message), *replies]


def visible_event(event: Event) -> Event | None:
    shown: dict[str, Any]
    if event.type == "text" and event.visible:
        shown = {"text": event.text}
    elif event.type in ("approval", "vote", "approval_resolved") and event.approval:
        shown = {"approval": _visible_approval(event.approval)}
    elif event.type in ("wait", "wait_ended") and event.wait:
        shown = {"wait": changed(event.wait, key=None)}
    elif event.type in ("reset", "progress", "done"):
        shown = {"error": visible_error(event.error, event.turn_id)}
    else:
        return None
    return Event(**event.model_dump(include=_OF_AN_EVENT), **shown)


def visible_error(error: ErrorInfo | None, turn_id: str) -> ErrorInfo | None:
    if error is None:
        return None
    return changed(error, message=_SAFE_MESSAGES.get(error.type, _OTHERWISE.format(turn_id)), details={})


def _visible_approval(approval: Approval) -> Approval:
    asked = {"payload", "reason"} if approval.kind == "question" else set()
    return Approval(**approval.model_dump(include=_OF_AN_APPROVAL | asked | {"created_at", "expires_at"}))
