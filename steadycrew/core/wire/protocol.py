"""What the client, the workflow and the activities send each other. All of it is stored in histories."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from steadycrew.core import limits
from steadycrew.core.base import Content, Frozen, Json, digest, jsonable, stored_as
from steadycrew.core.wire.data import ErrorInfo, Event, Turn
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.plan import Outline

WORKFLOW = "TurnWorkflow"
DECIDE, WAKE = "decide", "wake"
# A detail of the failure of a workflow whose commit failed.
UNCOMMITTED = "uncommitted"
_QUEUE_PREFIX = "steadycrew."

# The id of the record that holds the user's message. Every other record has the id of its step.
INPUT = "input"

# Short, so that another worker takes a dead worker's turns over within seconds.
WORKFLOW_TASK_SECONDS = 5
HEARTBEAT_SECONDS = 5


def task_queue(crew: str) -> str:
    return _QUEUE_PREFIX + crew


def crew_of(queue: str) -> str:
    return queue.removeprefix(_QUEUE_PREFIX)


def approval_id(turn_id: str, *place: Any) -> str:
    return f"{turn_id}.{digest(turn_id, *place, length=8)}"


def turn_of(approval: str) -> str:
    return approval.rpartition(".")[0]


def step_order(step_id: str) -> str:
    """Sorts steps as they follow from one another, and parallel ones as they were declared."""
    return re.sub(r"\d+", lambda number: number[0].zfill(6), step_id)


class Request(Frozen):
    """The workflow's input. If `stored`, our client has put it in Redis, and this copy is for show.

    `resume` takes up a failed turn, which had then been retried `retries` times.
    """

    message: Content = ""
    session_id: str | None = None
    user_id: str | None = None
    tenant_id: str | None = None
    input: Any = None
    context: Json = {}
    transcript: list[Json] = []
    max_steps: int | None = None
    crew_version: str | None = None
    stored: bool = False
    resume: bool = False
    retries: int = 0

    @property
    def epoch(self) -> int:
        """How many retries the turn has had, with this one."""
        return self.retries + 1 if self.resume else 0


class Decision(Frozen):
    """The `decide` signal. `expire` and `withdraw` come from the workflow alone."""

    approval_id: str
    decision: Literal["approve", "reject", "expire", "withdraw"]
    by: str | None = None
    reason: str | None = None
    args: Json | None = None
    value: Any = None
    request_id: str | None = None

    @classmethod
    def parsed(cls, sent: Any) -> Decision | None:
        """The decision in a signal's argument, or None if it holds none."""
        try:
            if len(json.dumps(sent, allow_nan=False)) > limits.DECISION_BYTES:
                return None
            decision = cls.model_validate(jsonable(sent))
        except (ValueError, TypeError, RecursionError):
            return None
        # A misspelt "args" must not approve the call as it stands.
        known = set(sent) <= set(cls.model_fields)
        return decision if known and decision.decision in ("approve", "reject") else None


class LookAgain(Frozen):
    """An argument of the `wake` signal: run the step again that waits for this approval.

    With no approval, check that Redis still has all that the turn has written.
    """

    approval_id: str | None = None


class Ask(Frozen):
    """An approval that a step waits for. `how` is there for a person who reads the history."""

    approval_id: str
    expires_at: float
    about: str = ""
    how: str = ""


class Assignment(Frozen):
    """What an agent is given, as references to records.

    `source` is its own input, and `message` the user's. `earlier` are other agents' replies. Without
    `chat` it sees its input alone. `scratch` means that other runs of it may be under way at once, and
    `crowded` that this goes for the agents that it hands work to.
    """

    node: str = ""
    chain: list[str] = Field(default_factory=list)
    caller: str | None = None
    source: str = INPUT
    message: str = INPUT
    earlier: list[str] = Field(default_factory=list)
    steps: dict[str, str] = Field(default_factory=dict)
    entered: str | None = None
    chat: bool = True
    visible: bool = False
    muted: bool = False
    scratch: bool = False
    crowded: bool = False
    in_map: bool = False
    root: bool = False


class Note(Frozen):
    """An event of the interpreter's own. It rides on the next activity, which publishes it once."""

    key: str
    event: Event


class Step(Frozen):
    """An activity's input. `epoch` rises each time that a failed step is given a fresh set of attempts.

    `receipts` stand for what earlier steps wrote to Redis. The step runs only if Redis still has all of that.
    """

    turn: str = ""
    id: str = ""
    assignment: Annotated[Assignment, stored_as("scene")] = Field(default_factory=Assignment)
    epoch: int = 0
    notes: list[Note] = Field(default_factory=list)
    receipts: list[str] = Field(default_factory=list)


class ModelStep(Step):
    """Pass `number` of the loop at `frame`. `links` gives the replies to the last pass's transfers."""

    frame: str
    number: int
    links: dict[str, str] = {}
    loaded: list[str] = []
    spend: Spend = Spend()
    can_finish: bool = False
    errors: int = 0
    streak: int = 0


class CallStep(Step):
    """Call `index` of the reply that step `reply` recorded. `loaded` names the knowledge already there."""

    reply: str
    index: int = 0
    loaded: list[str] = []


class GraphStep(Step):
    frame: str
    number: int
    spend: Spend = Spend()
    steps_left: int = 0


class LeaveStep(Step):
    """A `bystander` ends by another agent's error, or by the turn's."""

    bystander: bool = False
    reply: str | None = None
    next_agent: str | None = None
    spend: Spend = Spend()
    error: ErrorInfo | None = None


class EdgeStats(Frozen):
    passed: int = 0
    spend: Spend = Spend()
    stopped: bool = False


class PipelineStep(Step):
    """Work on the values `refs` at a stage of a flow. Each ref starts with `prefix`, left out of it."""

    pipeline: Annotated[str, stored_as("flow")] = ""
    stage: str = ""
    refs: list[str] = []
    prefix: str = ""
    names: list[str] = []
    spend: Spend = Spend()
    stats: dict[int, EdgeStats] = {}
    error: ErrorInfo | None = None


class DecisionStep(Step):
    """An `unmatched` decision names no approval that the workflow knows of, so it may name none at all."""

    decision: Decision
    unmatched: bool = False


class PlannedCall(Frozen):
    """A call in a model's reply. One that is `declined` has its result already."""

    kind: Literal["tool", "transfer", "knowledge", "declined"] = "tool"
    name: str
    summary: str = ""
    gated: bool = False
    slots: list[str] = []


class Routed(Frozen):
    edge: int
    action: Literal["deliver", "skip", "stop", "exit"] = "deliver"
    ref: str | None = None


class Result(Frozen):
    """An activity's result. With `asks` or `wait`, the step isn't done, and runs again afterwards.

    `receipt` stands for what the step wrote to Redis, and for the receipts that it was given and has checked.
    With `elsewhere`, a local activity's worker can't run it, so it has to go through the task queue.
    """

    text: str = ""
    asks: list[Ask] = Field(default_factory=list)
    wait: float = 0.0
    spend: Spend = Spend()
    calls: list[PlannedCall] = Field(default_factory=list)
    end: Literal["reply", "finish"] | None = None
    next_agent: str | None = None
    bad: bool = False
    next_nodes: str = ""
    steps: int = 1
    ref: str | None = None
    routes: list[Routed] = Field(default_factory=list)
    width: int = 0
    accepted: bool = False
    receipt: str = ""
    elsewhere: bool = False


class OpenRequest(Frozen):
    turn: str
    crew: str
    request: Request
    run_id: str


class OpenResult(Frozen):
    """With no `outline`, the turn is queued behind `behind`. A retried turn has its `snapshot`."""

    outline: Outline | None = None
    crew_version: str = ""
    behind: str | None = None
    summarize: bool = False
    snapshot: Json | None = None


class CommitRequest(Frozen):
    """`epoch` counts the turn's retries so far. A commit from before a later retry changes nothing."""

    turn: str
    status: Literal["completed", "failed", "cancelled"]
    output: str | None = None
    error: ErrorInfo | None = None
    notes: list[Note] = []
    snapshot: Json | None = None
    receipts: list[str] = []
    epoch: int | None = None


class CommitResult(Frozen):
    """`unexported` means that the user's own store has yet to receive the commit."""

    turn: Turn | None = None
    unexported: bool = False
