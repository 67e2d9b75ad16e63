"""What the activities that run steps return to the workflow."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from steadycrew.core.base import Frozen, stored_as
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.step_ids import StepId


class Awaited(Frozen):
    """One thing that a step waits for. A `decision` is that of an approval, and an `answer` a question's."""

    id: Annotated[str, stored_as("approval_id")]
    kind: Literal["decision", "answer", "event", "sleep"] = "decision"
    expires_at: float
    # For an outside event: its `event_id`.
    event: str | None = None
    # For a person who reads the Temporal UI: what is waited for, and the signal or command that would end it.
    about: str = ""
    how_to_end: Annotated[str, stored_as("how")] = ""

    def is_ended_by(self, name: str) -> bool:
        return name in (self.id, self.event)


class Postponed(Frozen):
    """Any step's activity may return this: the step isn't done, and the workflow must run it again."""

    # Run it again once one of these has ended.
    awaited: Annotated[list[Awaited], stored_as("asks")] = Field(default_factory=list)
    # Run it again after this long.
    seconds: Annotated[float, stored_as("wait")] = 0.0
    # It was a local activity, and its worker lacks the code. Send it through the task queue.
    elsewhere: bool = False
    receipt: str = ""


class Unfinished(Frozen):
    """A quick start returns this if the step is to go on as a regular activity."""

    # How, for people who read the Temporal UI.
    goes_on: str
    # If an attempt has begun: the holder of its lease, and its receipt so far.
    attempt: str | None = None
    receipt: str = ""


class StepResult(Frozen):
    """What every finished step returns."""

    # Only for people who read the Temporal UI. Later steps read the step's record in Redis.
    text: str = ""
    spend: Spend = Spend()
    # Counts the step's writes to Redis. Later steps check it, to notice a Redis that has lost writes.
    receipt: str = ""


class PlannedCall(Frozen):
    """A call in a model's reply. A `declined` one is not made: its error is already recorded."""

    kind: Literal["tool", "transfer", "knowledge", "declined"] = "tool"
    name: str
    summary: str = ""
    # Whether it will probably need approval. This only labels the step in the Temporal UI.
    gated: bool = False
    # For a knowledge call: the modules to load, with their dependencies first.
    modules: Annotated[list[str], stored_as("slots")] = []


class ModelResult(StepResult):
    calls: list[PlannedCall] = Field(default_factory=list)
    # How the agent's work ends: with this reply, or with `finish`, which delivers another agent's.
    end: Literal["reply", "finish"] | None = None
    next_agent: str | None = None
    # The reply couldn't be used, and the model is told why on the next pass.
    unusable: Annotated[bool, stored_as("bad")] = False


class ToolResult(StepResult):
    # The call got the agent nowhere, which counts towards `max_consecutive_errors`.
    unusable: Annotated[bool, stored_as("bad")] = False


class KnowledgeResult(StepResult):
    pass


class GraphResult(StepResult):
    """If the graph has ended, `end` and `ref` are set. Otherwise `next_nodes` labels its next step."""

    end: Literal["reply"] | None = None
    ref: StepId | None = None
    next_agent: str | None = None
    next_nodes: str = ""
    # How many of the turn's `max_steps` this step used.
    steps: int = 1


class SummaryResult(StepResult):
    pass


class EnterResult(StepResult):
    # The record that replaces the agent's input, if a guardrail has checked or changed that.
    ref: StepId | None = None


class LeaveResult(StepResult):
    """The agent's reply is the record `ref` if that is set, and otherwise this step's own record."""

    end: Literal["reply"] | None = None
    ref: StepId | None = None
    next_agent: str | None = None


class DecisionResult(StepResult):
    # False if the decision was refused or ignored. The approval then stays open.
    accepted: bool = False


EdgeAction = Literal["deliver", "skip", "stop", "exit"]


class Routed(Frozen):
    """What became of a value at one edge. `ref` is the new value, if the edge has transformed it."""

    edge: int
    action: EdgeAction = "deliver"
    ref: StepId | None = None


class RouteResult(StepResult):
    routes: list[Routed] = Field(default_factory=list)


class PromptResult(StepResult):
    pass


class SplitResult(StepResult):
    # The number of items.
    width: int = 0


class CollectResult(StepResult):
    pass


class KeptErrorResult(StepResult):
    pass
