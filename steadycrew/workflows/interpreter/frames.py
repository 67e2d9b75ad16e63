"""What the interpreter's state is made of: frames, and the calls that they wait for.

A frame is a piece of work in progress, like a frame on a call stack, except that it is plain data. It starts
activities and child frames through the interpreter, and is called back when they end.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from steadycrew.core.base import Frozen, Json, Stored, changed, stored_as
from steadycrew.core.wire.activities import Activity
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.results import Awaited, StepResult
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Assignment, Step

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter

# No real activity: the interpreter answers such a call itself, once its delay is over.
SLEEP = Activity("sleep", Step, StepResult)
# Ends the label, in the Temporal UI, of a tool call that will ask for approval before it runs.
ASKS_FIRST = " – ask first"
_REPLIES_KEPT = 8


class Call(Stored):
    """A call of any activity, which is running or still to be run. It need not be a model or tool call."""

    id: StepId
    activity: str
    # The frame that gets its result. With none it is clean-up, which runs even when the turn is ending.
    frame: StepId | None = None
    # Whatever its frame needs to recognise the result.
    tag: str = ""
    input: Json = {}
    # Its label in the Temporal UI.
    summary: str = ""
    local: bool = False
    # It has yet to be counted against `max_steps`. It is counted once, however often it is postponed.
    uses_a_step: Annotated[bool, stored_as("counts")] = False

    # What it waits for: a time, and the end of any one of these waits.
    not_before: float = 0.0
    awaited: Annotated[list[Awaited], stored_as("asks")] = []
    # This worker couldn't run it as a local activity, so from now on it goes through the task queue.
    elsewhere: bool = False


class Done(Frozen):
    """How a frame ended."""

    # The record of its result.
    ref: StepId | None = None
    # The reply goes straight to the user, and not back to the agent that asked for it.
    direct: bool = False
    next_agent: str | None = None
    spend: Spend = Spend()


class Frame(Stored):
    # Unique in the turn. It starts with the path of its parent, and the ids of its steps start with it.
    path: StepId
    assignment: Annotated[Assignment, stored_as("scene")]
    parent: StepId | None = None
    # Whatever its parent needs to recognise it when it ends.
    tag: str = ""
    # The key in `State.steps_used` that its steps count under. Each item of a map has its own count.
    scope: str = ""
    spend: Spend = Spend()

    def start(self, run: Interpreter) -> None:
        raise NotImplementedError

    def on_result(self, run: Interpreter, call: Call, result: StepResult) -> None:
        """One of its activities has finished."""
        raise NotImplementedError

    def on_child(self, run: Interpreter, tag: str, done: Done) -> None:
        """One of its child frames has finished."""
        raise NotImplementedError

    def rescue(self, run: Interpreter, below: Frame | None, failed: list[Call], error: ErrorInfo) -> bool:
        """Deal with a failure in this frame or its child `below`. False passes it on to the parent."""
        return False

    def assignment_with(self, **changes: object) -> Assignment:
        return changed(self.assignment, **changes)


def chain_through(chain: list[str], agent: str) -> list[str]:
    """The chain of agents once work has gone through `agent`. A cycle is listed once, to keep it short."""
    return [*chain[: chain.index(agent)], agent] if agent in chain else [*chain, agent]


def with_reply(earlier: list[StepId], reply: StepId) -> list[StepId]:
    return [*earlier, reply][-_REPLIES_KEPT:]
