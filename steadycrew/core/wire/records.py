"""What Redis holds for a turn and a session."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from steadycrew.core.base import Frozen, Json, as_text, digest
from steadycrew.core.settings.policy import BudgetSettings
from steadycrew.core.wire.data import Approval, Message, Slot
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.protocol import Result

RecordKind = Literal["input", "model", "tool", "graph", "knowledge", "reply", "value"]


class Owner(Frozen):
    """Whose turn it is."""

    crew: str
    session_id: str
    user_id: str | None = None
    tenant_id: str | None = None


class Ticket(Owner):
    """What is fixed about a turn once it is sent."""

    turn_id: str
    fingerprint: str
    created_at: float
    context: Json = {}

    @property
    def owner(self) -> Owner:
        return Owner(**self.model_dump(include=set(Owner.model_fields)))


def default_session(turn_id: str) -> str:
    """Derived, so that sending a turn again names the same new session."""
    return f"session-{digest(turn_id)}"


class Pin(Frozen):
    """What is fixed about a turn once it is admitted: its place in the session, and what it recalls.

    `lasting` names the long-term slots that it inherited.
    """

    position: int = 0
    memories: str = ""
    lasting: list[str] = []


class Record(Frozen):
    """The outcome of one step.

    A `draft` has yet to pass middleware or guardrails, and is kept out of transcripts. `order` is the
    step that it sorts with, if that isn't its own. If `cut`, the whole text is stored beside it.
    """

    kind: RecordKind
    agent: str | None = None
    node: str | None = None
    message: Message | None = None
    data: Any = None
    args: Json | None = None
    thought: str = ""
    correction: str | None = None
    extra: Json = Field(default_factory=dict)
    result: Result = Field(default_factory=Result)
    spend: Spend = Spend()
    order: str | None = None
    draft: bool = False
    in_map: bool = False
    streamed: bool = False
    cut: bool = False
    at: float = 0.0
    latency_ms: float = 0.0

    @property
    def text(self) -> str:
        text = self.message.text if self.message else ""
        return text or ("" if self.data is None else as_text(self.data))

    @property
    def value(self) -> Any:
        """What the step hands on: its data if it has any, and else its text."""
        return self.text if self.data is None else self.data


class Marks(Frozen):
    """How a call that has no record yet has fared. `started` with no outcome means a crash."""

    started: bool = False
    attempts: int = 0
    failures: int = 0
    epoch: int = 0
    refused_by: list[int] = []
    window: int | None = None
    plain_tags: bool = False
    gated: str | None = None
    # For a call inside a graph, which no recorded reply lists.
    begun: Message | None = None
    # The attempt that last started it.
    holder: str | None = None


class Pending(Frozen):
    """An approval, with what is needed to check and audit its decision."""

    approval: Approval
    step: str
    node: str = ""
    chain: list[str] = []
    schema_: Json | None = None
    allowed: list[str] = ["approve", "edit", "reject"]


class Exchange(Frozen):
    """One turn in a session's record. `cut` gives, by message index, the key of its whole text."""

    turn_id: str
    status: str
    messages: list[Message]
    cut: dict[int, str] = Field(default_factory=dict)


class Summary(Frozen):
    """Stands for the session's first `through` exchanges."""

    text: str
    through: int = 0


class SlotWrite(Frozen):
    """A slot as a turn holds it. An empty `stamp` means that the turn only inherited it."""

    slot: Slot
    stamp: str = ""
    deleted: bool = False


class Namespace(Frozen):
    """A Temporal namespace. Its `id` tells apart those of one name on two servers, where it can be read."""

    name: str
    id: str | None = None

    def is_same(self, other: Namespace) -> bool:
        return self.name == other.name and (None in (self.id, other.id) or self.id == other.id)


class WorkerReport(Frozen):
    """What a worker says of itself, every second or two. `hung` counts threads stuck in each tool."""

    id: str
    process: str
    version: str
    namespace: Namespace
    trial: bool = False
    polling: bool = True
    reaches_temporal: bool = True
    starved: bool = False
    hung: dict[str, int] = {}


class CrewInfo(Frozen):
    """What a client needs to know of a served crew."""

    name: str
    version: str
    on_busy: str = "queue"
    guards_input: bool = False
    takes_input: bool = False
    budget: BudgetSettings = BudgetSettings()
    key_variables: dict[str, bool] = {}
    has_store: bool = False
    trial: bool = False
