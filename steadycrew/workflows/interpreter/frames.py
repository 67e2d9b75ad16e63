"""What the interpreter's state is made of: frames, and the calls that they wait for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from steadycrew.core.base import Frozen, Json, Stored, stored_as
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.protocol import Ask, Assignment, Result

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter

# A call that the interpreter answers itself, once its time has come.
SLEEP = "sleep"


class Call(Stored):
    """An activity to run, no sooner than `not_before`, and only when it waits for no `asks`.

    With no `frame`, it is clean-up, whose result nothing needs. `tag` is for its frame to know it by.
    One that was sent `elsewhere` is never a local activity again.
    """

    id: str
    activity: str
    frame: str | None = None
    tag: str = ""
    input: Json = {}
    summary: str = ""
    local: bool = False
    counts: bool = False
    not_before: float = 0.0
    asks: list[Ask] = []
    elsewhere: bool = False


class Done(Frozen):
    """How a frame ended. A `direct` reply ends the turn."""

    ref: str | None = None
    direct: bool = False
    next_agent: str | None = None
    spend: Spend = Spend()


class Frame(Stored):
    """Work in progress. `path` is unique in the turn, and starts with its parent's.

    `tag` is for the parent to know it by. `scope` names the step count that it draws on.
    """

    path: str
    assignment: Annotated[Assignment, stored_as("scene")]
    parent: str | None = None
    tag: str = ""
    scope: str = ""
    spend: Spend = Spend()

    def start(self, run: Interpreter) -> None:
        raise NotImplementedError

    def on_result(self, run: Interpreter, call: Call, result: Result) -> None:
        raise NotImplementedError

    def on_child(self, run: Interpreter, tag: str, done: Done) -> None:
        raise NotImplementedError

    def rescue(self, run: Interpreter, below: Frame | None, failed: list[Call], error: ErrorInfo) -> bool:
        """Deal with a failure in this frame or its child `below`, and say whether that was possible."""
        return False

    def seeing(self, **changes: object) -> Assignment:
        return self.assignment.model_copy(update=changes)


def extended(chain: list[str], agent: str) -> list[str]:
    """The delegation chain after `agent`. A cycle is listed once, so that the chain stays short."""
    return [*chain[: chain.index(agent)], agent] if agent in chain else [*chain, agent]
