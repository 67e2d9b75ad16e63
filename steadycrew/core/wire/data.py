"""The data that the client returns."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from pydantic import ConfigDict, Field

from steadycrew.core.base import Content, Frozen, Json, text_of
from steadycrew.core.errors import BY_NAME, SteadycrewError
from steadycrew.core.roles import Role
from steadycrew.moved_modules import keep_stored_name

Status = Literal["queued", "running", "waiting", "completed", "failed", "cancelled"]
Tier = Literal["turn", "session", "long_term"]
Origin = Literal["copied", "replayed", "withheld"]
ENDED = ("completed", "failed", "cancelled")

Item = TypeVar("Item")


class Page(Frozen, Generic[Item]):
    """Part of a list. Pass `next_cursor` as `cursor` for the next part; it is None at the end."""

    items: list[Item]
    next_cursor: str | None = None


class ErrorInfo(Frozen):
    type: str
    message: str
    retryable: bool = False
    details: Json = {}

    @classmethod
    def of(cls, error: SteadycrewError) -> ErrorInfo:
        name = next(kind.__name__ for kind in type(error).__mro__ if BY_NAME.get(kind.__name__) is kind)
        return cls(type=name, message=error.message, retryable=error.retryable, details=error.details)

    def exception(self) -> SteadycrewError:
        error = BY_NAME.get(self.type, SteadycrewError)(self.message, **self.details)
        error.retryable = self.retryable
        return error


class Usage(Frozen):
    """`estimated` is true if a provider reported no counts for some call."""

    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    cost_usd: float = 0.0
    estimated: bool = False


class ToolCall(Frozen):
    id: str
    name: str
    args: Json = {}


class Message(Frozen):
    """One message of a conversation. `final` marks the reply that ended a turn.

    `native` holds a provider's own blocks, such as signed reasoning, which go back only to the same model.
    """

    role: Role
    content: Content = ""
    agent: str | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    tool: str | None = None
    is_error: bool = False
    final: bool = False
    response_metadata: Json = Field(default_factory=dict)
    native: Json | None = None

    @property
    def text(self) -> str:
        return text_of(self.content)


class TraceStep(Frozen):
    """One recorded step of a turn: a model call, a tool call, a graph step or a knowledge load.

    In a fork, `origin` marks a step that was `copied` from the original, a call that was `replayed` from its
    record, and one that was `withheld`.
    """

    index: int
    id: str
    kind: str
    agent: str | None = None
    node: str | None = None
    thought: str = ""
    tool_calls: list[ToolCall] = []
    tool_results: list[Message] = []
    usage: Usage = Usage()
    latency_ms: float = 0.0
    ended_at: datetime | None = None
    origin: Origin | None = None
    # A model's text and arguments are left out, since a guardrail or middleware had yet to pass them.
    hidden: bool = False
    model: str | None = None


class Need(Frozen):
    """Approval by `count` different people who have `role`. With `not_requester`, the turn's user is none."""

    role: str | None = None
    count: int = 1
    not_requester: bool = False


class Vote(Frozen):
    """One person's approval under rules. It is `edited` if they changed the call."""

    by: str
    roles: list[str] = []
    reason: str | None = None
    edited: bool = False
    time: datetime


class Approval(Frozen):
    """Something that waits for a person. `kind` is tool, unknown_outcome, interrupt, budget or question.

    `defaults` has what the tool will get for the arguments that `args` leaves out. Under rules, `needs` is
    what is still missing after `votes`, and `revision` counts the edits. If a live fork asks, `forked_from`
    names its original.
    """

    id: str
    kind: str
    turn_id: str
    crew: str
    session_id: str
    user_id: str | None = None
    tenant_id: str | None = None
    agent: str | None = None
    tool: str | None = None
    args: Json | None = None
    defaults: Json = {}
    payload: Any = None
    reason: str = ""
    approvers: list[str] = []
    needs: list[Need] = []
    votes: list[Vote] = []
    revision: int = 0
    created_at: datetime
    expires_at: datetime
    forked_from: str | None = None


class OpenWait(Frozen):
    """An outside event that a turn waits for. With no `key`, it is a sleep."""

    key: str | None = None
    note: str = ""
    expires_at: datetime


class Receipt(Frozen):
    """The answer to a decision. It is not `confirmed` if no worker has looked at it yet.

    If it has `needs`, it was counted as a vote, and the approval still waits for those.
    """

    approval_id: str
    turn_id: str
    decision: str
    by: str | None = None
    confirmed: bool
    needs: list[Need] = []


class Event(Frozen):
    """Something that happened in a turn. Fields that its type doesn't use are None."""

    model_config = ConfigDict(frozen=True, extra="allow")

    id: str = ""
    type: str
    turn_id: str = ""
    agent: str | None = None
    step: str | None = None
    attempt: int = 1
    visible: bool = False
    text: str | None = None
    name: str | None = None
    to_agent: str | None = None
    tool: str | None = None
    args: Json | None = None
    is_error: bool | None = None
    reason: str | None = None
    delay_seconds: float | None = None
    approval: Approval | None = None
    wait: OpenWait | None = None
    decision: str | None = None
    by: str | None = None
    finished: int | None = None
    total: int | None = None
    status: Status | None = None
    error: ErrorInfo | None = None
    data: Any = None


class Turn(Frozen):
    """A turn's state. In a list of turns, `messages`, `steps`, `slots` and `withheld` are left empty.

    A fork names its original in `forked_from`, and lists the calls that it didn't make in `withheld`.
    """

    turn_id: str
    crew: str
    crew_version: str | None = None
    session_id: str
    user_id: str | None = None
    tenant_id: str | None = None
    status: Status
    output: str = ""
    data: Any = None
    messages: list[Message] = []
    steps: list[TraceStep] = []
    usage: Usage = Usage()
    slots: Json = {}
    approvals: list[Approval] = []
    waits: list[OpenWait] = []
    error: ErrorInfo | None = None
    started_at: datetime
    ended_at: datetime | None = None
    latency_ms: float | None = None
    forked_from: str | None = None
    forked_at: str | None = None
    forked_live: bool = False
    withheld: list[ToolCall] = []


class Slot(Frozen):
    """A named value. It is shared, or private to `agent`. Times are seconds since the epoch."""

    key: str
    value: Any = None
    tier: Tier = "session"
    priority: int = 0
    agent: str | None = None
    tokens: int = 0
    created_at: float = 0.0
    updated_at: float = 0.0
    used_at: float = 0.0

    @property
    def name(self) -> str:
        """Unique among the slots of a turn. No agent's name holds a colon."""
        return f"{self.agent or ''}:{self.key}"


class Memory(Frozen):
    key: str
    value: Any = None
    importance: float = 0.5
    source_agent: str | None = None
    categories: list[str] = []
    metadata: Json = {}
    session_id: str | None = None
    created_at: datetime
    expires_at: datetime | None = None


class Session(Frozen):
    """A session, with its newest messages. Pass `next_cursor` as `cursor` for older ones.

    `messages` are those of the turns that have ended. `open_turns` has the one under way, and any behind it.
    """

    crew: str
    session_id: str
    user_id: str | None = None
    tenant_id: str | None = None
    turns: int = 0
    messages: list[Message] = []
    next_cursor: str | None = None
    open_turns: list[Turn] = []
    summary: str | None = None
    slots: Json = {}
    memories: list[Memory] = []


class Deletion(Frozen):
    """What a delete removed."""

    sessions: int = 0
    turns: int = 0
    cancelled: int = 0
    histories: int = 0
    memories: int = 0
    slots: int = 0
    schedules: int = 0
    audit_events_stripped: int = 0

    def __add__(self, other: Deletion) -> Deletion:
        return Deletion(**{name: count + getattr(other, name) for name, count in self})


class AuditEvent(Frozen):
    """`decision` is allow, deny, approve, edit or expire. `chain` runs from the first agent to the tool."""

    id: str = ""
    time: datetime
    crew: str
    turn_id: str
    step: str
    agent: str | None = None
    tool: str | None = None
    model: str | None = None
    decision: str
    chain: list[str] = []
    cost_usd: float = 0.0
    approval_id: str | None = None
    by: str | None = None
    roles: list[str] = []
    reason: str | None = None
    args: Json | None = None
    session_id: str | None = None
    user_id: str | None = None
    tenant_id: str | None = None


class BudgetReport(Frozen):
    """A crew's spend in one day or month of its own time zone."""

    crew: str
    period: str
    timezone: str
    limit_usd: float | None = None
    spent_usd: float = 0.0
    reserved_usd: float = 0.0
    by_agent: dict[str, float] = {}
    by_model: dict[str, float] = {}
    by_tool: dict[str, float] = {}


keep_stored_name(__name__)
