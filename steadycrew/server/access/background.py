"""What an approver is shown of the conversation that led to an approval."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from steadycrew.client.client import Client
from steadycrew.core.errors import AccessError, NotFoundError
from steadycrew.core.wire.data import Approval, Message
from steadycrew.core.wire.views import ChatTurn


class Answered(BaseModel):
    question: str
    answer: Any


class Background(BaseModel):
    # The session's latest turns, ending with the approval's own.
    conversation: list[ChatTurn]
    # Earlier messages that were sent along with that turn. Their sender could have made them up.
    transcript: list[Message]
    # What its user was asked during it.
    questions: list[Answered]


async def background_of(client: Client, approval: Approval) -> Background:
    """For an approval that the caller may see. It has what the user saw, and none of the agents' working."""
    handle = client.turn(approval.turn_id)
    turn, earlier = await handle.state(), []
    with suppress(NotFoundError, AccessError):  # The session may have expired before the turn.
        owner: dict[str, Any] = {"user_id": approval.user_id, "tenant_id": approval.tenant_id}
        earlier = (await client.conversation(approval.crew, approval.session_id, **owner)).items
    ids = [one.turn_id for one in earlier]
    asked = max(
        (place for place, message in enumerate(turn.messages) if message.role == "user"), default=None
    )
    own = ChatTurn(
        turn_id=turn.turn_id,
        status=turn.status,
        message="" if asked is None else turn.messages[asked].content,
        reply=turn.output,
    )
    answered = [
        await client.approval(event.approval.id)
        async for event in handle.events(follow=False)
        if event.decision == "approve" and event.approval and event.approval.kind == "question"
    ]
    return Background(
        conversation=[*earlier[: ids.index(turn.turn_id) if turn.turn_id in ids else 0], own],
        transcript=[
            Message(role=message.role, content=message.content)
            for message in turn.messages[: asked or 0]
            if message.role in ("user", "assistant") and message.content
        ],
        questions=[Answered(question=one.approval.payload["question"], answer=one.value) for one in answered],
    )
