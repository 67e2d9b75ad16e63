"""What Redis holds for turns, sessions and crews, other than the journal's records."""

from __future__ import annotations

import re
from typing import Annotated

from pydantic import Field, computed_field

from steadycrew.core.base import Frozen, Json, changed, digest, stored_as
from steadycrew.core.settings.policy import BudgetSettings
from steadycrew.core.wire.ballots import Ballot
from steadycrew.core.wire.data import Approval, Message, Slot
from steadycrew.core.wire.protocol import approval_id
from steadycrew.core.wire.step_ids import StepId

_AS_LETTERS = str.maketrans("0123456789", "ghjkmnpqrs")


class Owner(Frozen):
    """Whose turn it is."""

    crew: str
    session_id: str
    user_id: str | None = None
    tenant_id: str | None = None

    @property
    def long_term_owner(self) -> Owner:
        """Whose memories, store and long-term slots these are. A fork's session has copies of its own."""
        if not is_fork_session(self.session_id):
            return self
        return Owner(crew=self.crew, session_id=self.session_id, tenant_id=self.tenant_id)


class Fork(Frozen):
    """Makes a turn a fork: its calls get their outcomes from a recording, and it keeps to its own session."""

    # The original turn, and the first of its steps that isn't copied. A case of an eval has neither.
    of: str | None = None
    at: StepId | None = None
    version: str
    # Replaces every agent's model.
    model: str | None = None
    # Calls that have no record are made.
    live: bool = False


class AttachmentInfo(Frozen):
    """A file that was sent with a turn, without its content."""

    name: str
    mime_type: str
    size: int
    sha256: str
    turn_id: str = ""
    # The turn's message holds its content too.
    inline: bool = False
    # Its crew keeps no sessions.
    expires_with_turn: bool = False

    @computed_field  # type: ignore[prop-decorator]
    @property
    def id(self) -> str:
        """Tells files of one name apart. It has no digits, which a guardrail could take for a number."""
        return digest(self.name, self.sha256, length=10).translate(_AS_LETTERS)


class Ticket(Owner):
    """What is fixed about a turn once it is sent."""

    turn_id: str
    # A digest of the request. It tells a repeated `send` from another request with the same turn id.
    fingerprint: str
    created_at: float
    context: Json = {}
    fork: Fork | None = None
    attachments: list[AttachmentInfo] = []

    @property
    def owner(self) -> Owner:
        return Owner(**self.model_dump(include=set(Owner.model_fields)))

    @property
    def is_live(self) -> bool:
        """Whether its tools run, and it asks people."""
        return self.fork is None or self.fork.live

    def idempotency_key(self, call: StepId) -> str:
        return digest(self.turn_id, self.created_at, call, length=32)

    def wait_id(self, call: StepId) -> str:
        return approval_id(self.turn_id, self.created_at, "wait", call)


def default_session(turn_id: str) -> str:
    """Made from the turn's id, so that sending a turn again doesn't start a second session."""
    return f"session-{digest(turn_id)}"


def fork_session(turn_id: str) -> str:
    return f"fork-{digest(turn_id, length=16)}"


def is_fork_session(session_id: str | None) -> bool:
    """The whole form counts, since users may have sessions of their own with names like "fork-lift"."""
    return re.fullmatch("fork-[0-9a-f]{16}", session_id or "") is not None


class Pin(Frozen):
    """What is fixed about a turn once it leaves the session's queue, so that all of its steps agree."""

    # How many turns the session had before it.
    position: int = 0
    # The user's memories, as its prompts show them.
    memories: str = ""
    # The names of the long-term slots that it started with.
    lasting: list[str] = []
    # The turn keeps all that it began with, and each value of its slots. Those of the first release don't.
    keeps_past: bool = False
    # The files of the session's earlier turns.
    attachments: list[AttachmentInfo] = []


class Marks(Frozen):
    """The state of a call that has no record yet. Recording the call deletes them."""

    # The call is under way. If a later attempt finds this set, the call was cut off.
    started: bool = False
    # How often it was started, and how often it failed since its step was last given fresh attempts.
    attempts: int = 0
    failures: int = 0
    # The step's epoch when those failures were counted.
    epoch: int = 0

    # For a model call: the indexes of the model and fallbacks that have refused it for good.
    refused_by: list[int] = []
    # The tokens to fit a request for a summary into, after a provider found it too long.
    window: int | None = None
    # A provider refused `response_format`, so the reply is asked for in tags.
    without_response_format: Annotated[bool, stored_as("plain_tags")] = False
    # A provider refused a graph's messages as they were, so they go in the form that all providers take.
    rebuilt: bool = False

    # For a tool call: why a gate asked for approval.
    gated: str | None = None
    # The call as a message, if it was made in a graph. A transcript has no other trace of a cut-off one.
    begun: Message | None = None
    # The attempt that last started it.
    holder: str | None = None
    # The idempotency key that a live fork took over, with a call that its original had left cut off.
    key: str | None = None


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
    # For a question: its answer has to pass input guardrails, so it is kept out of Temporal's history.
    guards_answer: bool = False
    ballot: Ballot = Ballot()

    def with_ballot(self, ballot: Ballot) -> Pending:
        """The approval as the ballot's votes and edits leave it."""
        needs = ballot.needs(self.approval.user_id)
        approval = changed(self.approval, needs=needs, votes=ballot.votes, revision=ballot.revision)
        if ballot.args is not None:
            approval = changed(approval, args=ballot.args, defaults=ballot.defaults)
        if ballot.value is not None:
            approval = changed(approval, payload={"result": ballot.value})
        return changed(self, approval=approval, ballot=ballot)


class Exchange(Frozen):
    """A finished turn, as its session keeps it."""

    turn_id: str
    status: str
    messages: list[Message]
    # For each message that is cut, by its index, the key under which the session has its whole text.
    cut: dict[int, str] = Field(default_factory=dict)


class Summary(Frozen):
    """Stands for the session's first `through` exchanges."""

    text: str
    through: int = 0


class SlotWrite(Frozen):
    """A slot as a turn holds it."""

    slot: Slot
    # Orders the write among those of parallel steps. Empty if the turn only inherited the slot.
    stamp: str = ""
    deleted: bool = False
    # The record that it was saved with, and the tool calls that were running when it was made.
    by: StepId | None = None
    calls: tuple[StepId, ...] = ()


class KeptRequest(Frozen):
    """What a model call was sent. See `turns.model_requests`."""

    node: str = ""
    # It is compressed against that node of the plan, these records, and so many of the session's turns.
    uses_plan: bool = False
    records: list[StepId] = []
    turns: int = 0
    packed: str = ""


class Namespace(Frozen):
    """A Temporal namespace. Two servers can each have one of the same name, and only `id` differs."""

    name: str
    id: str | None = None

    def is_same(self, other: Namespace) -> bool:
        return self.name == other.name and (None in (self.id, other.id) or self.id == other.id)


class WorkerReport(Frozen):
    """What a worker says of itself, every second or two."""

    id: str
    process: str
    version: str
    namespace: Namespace
    trial: bool = False
    polling: bool = True
    reaches_temporal: bool = True
    # It has run out of threads, or too many are stuck.
    starved: bool = False
    # How many threads are stuck in each tool.
    hung: dict[str, int] = {}
    # What its steadycrew can do that the first release couldn't. See `turns.features`.
    features: list[str] = []
    # The ids of its keys of encryption, starting with the one that it writes with.
    keys: list[str] = []


class CrewInfo(Frozen):
    """What a client needs to know of a served crew."""

    name: str
    version: str
    on_busy: str = "queue"
    guards_input: bool = False
    takes_input: bool = False
    budget: BudgetSettings = BudgetSettings()
    # The environment variables that hold the models' keys, and whether the worker has each.
    key_variables: dict[str, bool] = {}
    has_store: bool = False
    # The name of the user's own payload codec, if the workers have one.
    codec: str | None = None
    trial: bool = False
