"""What goes into a tool call, and what comes out of one."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from langchain_core.tools import BaseTool

from steadycrew.authoring.waits import Wait
from steadycrew.core.base import Json
from steadycrew.core.wire.records import ToolDetails
from steadycrew.core.wire.step_ids import StepId


class OutcomeUnknown(Exception):
    """The call was cut off, and may or may not have had its effect."""


@dataclass(frozen=True)
class Outcome:
    # What a model is told.
    text: str
    is_error: bool = False
    details: ToolDetails = ToolDetails()
    # Images and files, each of which has a label in `text`.
    attachments: Sequence[Json] = ()
    # The tool returned this, so its real outcome is still to come.
    wait: Wait | None = None


@dataclass(frozen=True)
class ToolRequest:
    id: StepId
    tool: BaseTool
    args: Json
    # The id that the model gave the call.
    call_id: str | None
    # Runs the tool's code, with the arguments as an approver has left them.
    invoke: Callable[[Json], Awaitable[Outcome]]
    # The code runs in a thread, so it can't be cancelled.
    threaded: bool
    # Makes an outcome of an exception from the tool.
    on_error: Callable[[Exception], Outcome]
    # Where the crew file gets the tool from: a built-in's name, or `module:attr`.
    source: str = ""
    # The call comes from users' code, in a graph or nested, and not from an `llm` agent's reply.
    from_code: bool = False
    # That code is another tool's.
    in_tool: bool = False
    # Which try of its graph node this is.
    attempt: int = 0
    # The objects that such code passed. `args` has only their JSON.
    values: Json | None = None
    # Since the turn began, a deploy has changed which arguments the tool takes.
    has_changed: bool = False

    def values_for(self, args: Json) -> Json:
        """What the tool will be given: the caller's own objects, unless an approver has edited the call."""
        return self.values if self.values is not None and args == self.args else args
