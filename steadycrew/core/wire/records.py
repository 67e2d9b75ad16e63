"""What Redis holds for a turn and a session."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from steadycrew.core.base import Frozen, Json, digest, stored_as
from steadycrew.core.settings.policy import BudgetSettings
from steadycrew.core.wire.data import Approval, Message, Slot
from steadycrew.core.wire.step_ids import StepId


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


class Marks(Frozen):
    """How a call has fared that has no record yet. Recording the call deletes them."""

    # The call is under way. If a later attempt finds this set, the call was cut off.
    started: bool = False
    # How often it was started, and how often it failed since its step was last given fresh attempts.
    attempts: int = 0
    failures: int = 0
    # The step's epoch when those failures were counted.
    epoch: int = 0

    # For a model call: the indexes of the model and fallbacks that have refused it for good.
    refused_by: list[int] = []
    # The tokens to fit the conversation into, after a provider found it too long.
    window: int | None = None
    # A provider refused `response_format`, so the reply is asked for in tags.
    without_response_format: Annotated[bool, stored_as("plain_tags")] = False

    # For a tool call: why a gate asked for approval.
    gated: str | None = None
    # The call as a message, if it was made in a graph. A transcript has no other trace of a cut-off one.
    begun: Message | None = None
    # The attempt that last started it.
    holder: str | None = None


class Pending(Frozen):
    """An approval, with what is needed to check and audit its decision."""

    approval: Approval
    step: StepId
    node: str = ""
    chain: list[str] = []
    # What edited arguments or a value must fit.
    schema_: Json | None = None
    # The answers that make sense.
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
