"""What the client puts together for people to read: a request, a crew, a conversation, an approval."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal

from steadycrew.core.base import Content, Frozen, Json
from steadycrew.core.wire.data import Approval, Message, Need, Status
from steadycrew.core.wire.stored import AttachmentInfo


class ModelRequest(Frozen):
    """What a model call was sent. `settings` has the model's `params`, and options such as `tool_choice`."""

    turn_id: str
    step: str
    agent: str | None = None
    model: str
    messages: list[Message]
    tools: list[Any] = []
    settings: Json = {}


class CrewVersion(Frozen):
    """`workers` names the live processes that serve it."""

    version: str
    registered_at: datetime | None = None
    workers: list[str] = []


class ServedCrew(Frozen):
    """A crew that a worker serves, or once did. `version` is its newest, and `versions` the latest ten.

    `roles` are those that the approval rules of these versions name.
    """

    name: str
    description: str = ""
    agents: list[str] = []
    roles: list[str] = []
    version: str
    workers: int = 0
    versions: list[CrewVersion] = []


class ChatTurn(Frozen):
    """A turn as its user sees it. If it was cut short, `reply` is as much as they had been shown."""

    turn_id: str
    status: Status
    message: Content = ""
    reply: str = ""
    attachments: list[AttachmentInfo] = []


class ApprovalState(Frozen):
    """An approval, with what it takes to decide it, or with how it was decided."""

    approval: Approval
    # None while it waits. It is `withdraw` if its turn ended first.
    decision: Literal["approve", "reject", "expire", "withdraw"] | None = None
    by: str | None = None
    reason: str | None = None
    # The arguments that the approver gave in place of the call's, or the value that they answered with.
    args: Json | None = None
    value: Any = None
    # The arguments that the agent asked for, with their defaults, before any edit.
    asked_args: Json | None = None
    # The answers that it takes, out of approve, edit, value and reject.
    allowed: list[str] = []
    # What its rules need in all, whatever the votes so far.
    rules: list[Need] = []
    # What the tool does, and the JSON Schema that edited arguments or a value must fit.
    description: str = ""
    json_schema: Json | None = None
