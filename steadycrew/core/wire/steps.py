"""The inputs of the activities that run steps. They hold the ids of records, and never their content."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from steadycrew.core.base import Frozen, stored_as
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.protocol import CarriedEvent, Decision
from steadycrew.core.wire.step_ids import INPUT, NO_STEP, StepId


class Assignment(Frozen):
    """Which agent a step works for, what that agent is given, and who may see what it says."""

    # The agent's key in `Plan.nodes`.
    node: str = ""
    # The agents that handed the work down to it, outermost first, and the one that waits for its reply.
    chain: list[str] = Field(default_factory=list)
    caller: str | None = None

    # Its own input: a task from another agent, the value on a pipeline's edge, or the user's message.
    source: StepId = INPUT
    # The user's message.
    message: StepId = INPUT
    # What other agents have replied in this turn.
    earlier: list[StepId] = Field(default_factory=list)
    # The latest result of each pipeline stage so far, by the stage's name.
    steps: dict[str, StepId] = Field(default_factory=dict)
    # What its middleware and input guardrails made of the input. None for an agent that has neither.
    entry_record: Annotated[StepId | None, stored_as("entered")] = None
    # Whether it sees the session's history and the user's message, or else only `source`.
    sees_conversation: Annotated[bool, stored_as("chat")] = True

    # Its reply is sure to be the turn's answer, so it streams to the user.
    visible: bool = False
    # An output guardrail has yet to check its words, so they stay out of events and Temporal's history.
    withheld: Annotated[bool, stored_as("muted")] = False
    # Other runs of the same agent may be under way, so a graph's state can't be kept in the session.
    may_run_concurrently: Annotated[bool, stored_as("scratch")] = False
    # Its caller handed work to several agents at once. Any agent that it hands work on to may therefore
    # be running for one of the others too.
    has_parallel_siblings: Annotated[bool, stored_as("crowded")] = False
    in_map: bool = False
    # It is the crew's entry, to which the crew's own guardrails apply.
    root: bool = False

    @property
    def input_records(self) -> list[StepId]:
        """Each once. A stored request is compressed against them in this order."""
        return [*dict.fromkeys(filter(None, [self.source, self.message, *self.earlier, self.entry_record]))]


class Step(Frozen):
    """What every step is given."""

    turn: str = ""
    id: StepId = NO_STEP
    assignment: Annotated[Assignment, stored_as("scene")] = Field(default_factory=Assignment)
    # Rises each time that a failed step is given a fresh set of attempts.
    epoch: int = 0
    carried_events: Annotated[list[CarriedEvent], stored_as("notes")] = Field(default_factory=list)
    # These stand for what earlier steps wrote to Redis. The step runs only if Redis still has all of that.
    receipts: list[str] = Field(default_factory=list)
    # It runs as a local activity, which returns `Unfinished` if the step takes longer than half a second.
    is_quick_start: bool = False
    # It takes over from a quick start. This is the holder of that attempt's lease.
    follows: str | None = None


class ModelStep(Step):
    """One pass of an agent's loop. A pass is a model call and the calls that its reply asks for."""

    frame: StepId
    number: int
    # For each transfer call of the last pass, the reply of the agent that it went to.
    transfer_replies: Annotated[dict[StepId, StepId], stored_as("links")] = {}
    # The knowledge modules that the agent has asked for so far.
    loaded: list[str] = []
    spend: Spend = Spend()
    # Whether another agent has replied, so that there is a reply for `finish` to deliver.
    can_finish: bool = False
    # How many passes in a row have got nowhere.
    failed_passes: Annotated[int, stored_as("errors")] = 0
    passes_since_transfer: Annotated[int, stored_as("streak")] = 0


class CallStep(Step):
    """Call number `index` in the reply that the model step `reply` recorded."""

    reply: StepId
    index: int = 0
    # The knowledge modules that the agent already has.
    loaded: list[str] = []


class GraphStep(Step):
    frame: StepId
    number: int
    spend: Spend = Spend()
    # What is left of the turn's `max_steps`.
    steps_left: int = 0


class LeaveStep(Step):
    """The end of an agent's run, with either its `reply` or an `error`."""

    # The error is another agent's, or the turn's, and says nothing about this agent.
    bystander: bool = False
    reply: StepId | None = None
    next_agent: str | None = None
    spend: Spend = Spend()
    error: ErrorInfo | None = None


class EdgeStats(Frozen):
    """What has crossed one edge so far, for the conditions that count."""

    passed: int = 0
    spend: Spend = Spend()
    stopped: bool = False


class PipelineStep(Step):
    """Work on the records `refs`, at one stage of a pipeline."""

    pipeline: Annotated[str, stored_as("flow")] = ""
    stage: str = ""
    refs: list[StepId] = []
    # In a map, the id of the map's frame. `MapRun.endings` explains what `refs` and `names` then hold.
    prefix: StepId = NO_STEP
    # At a join, the stage that each of `refs` comes from.
    names: list[str] = []
    spend: Spend = Spend()
    # By the edge's index in its pipeline.
    stats: dict[int, EdgeStats] = {}
    error: ErrorInfo | None = None


class DecisionStep(Step):
    decision: Decision
    # The workflow knows of no such approval. Redis may, or the id may be a mistake.
    unmatched: bool = False
