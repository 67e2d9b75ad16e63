"""Running a tool's own code once, within its time limit, whatever that code does."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp

from steadycrew.activities.context import StepContext
from steadycrew.activities.exits import comes_from_signal
from steadycrew.activities.postponing import Abandoned
from steadycrew.activities.telemetry import span
from steadycrew.activities.threads import NoThread
from steadycrew.authoring.context import tool_context, using_tool_context
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json
from steadycrew.core.errors import RetryableToolError, UsageError
from steadycrew.core.wire.protocol import Step
from steadycrew.core.wire.records import Record
from steadycrew.crew.code.crew_model import in_request
from steadycrew.store.turn.leases import LeaseLost


class OutcomeUnknown(Exception):
    """The call was cut off, and may or may not have had its effect."""


@dataclass(frozen=True)
class Outcome:
    """`extra` is what a graph needs to get the very same result back."""

    text: str
    is_error: bool = False
    extra: Json = field(default_factory=dict)


@dataclass(frozen=True)
class ToolRequest:
    """`invoke` makes the call. A `threaded` one can't be stopped. `on_error` words an exception.

    An `inner` call is made by code, whose own `values` may be other objects than their JSON in `args`.
    A tool that `has_changed` takes other arguments than the model was told of.
    """

    id: str
    tool: BaseTool
    args: Json
    call_id: str | None
    invoke: Callable[[Json], Awaitable[Outcome]]
    threaded: bool
    on_error: Callable[[Exception], Outcome]
    source: str = ""
    inner: bool = False
    values: Json | None = None
    has_changed: bool = False

    def values_for(self, args: Json) -> Json:
        return self.values if self.values is not None and args == self.args else args


@dataclass
class Admitted:
    """A call that has passed the policy, so that the methods of its tool let it through.

    It `has_begun` once the tool's `_run` or `_arun` has, and `was_passed_on` if that called a tool of the
    same name. It `was_cut_short` if a call inside it was stopped because its attempt had lost the step.
    `last_free_call` is the latest call inside it, unless the policy has a rule on that one.
    """

    tool: BaseTool
    args: Json
    has_begun: bool = False
    was_passed_on: bool = False
    is_over: bool = False
    was_cut_short: bool = False
    last_free_call: str | None = None


admitted: ContextVar[Admitted | None] = ContextVar("steadycrew_admitted", default=None)


def spent_fact(call: str) -> str:
    return f"spent:{call}"


@dataclass
class ToolRun:
    context: StepContext[Step]
    request: ToolRequest
    args: Json
    slots: Slots
    approver: str | None
    record: Callable[[Outcome], Awaitable[Record]]
    _returned: bool = False

    async def within(self, seconds: float | None) -> Record:
        """A thread can't be stopped, so it is left to finish, and its result is recorded all the same."""
        call = asyncio.create_task(self._invoke_and_record())
        deadline = time.monotonic() + seconds if seconds else None
        try:
            await asyncio.wait([call], timeout=seconds)
        except asyncio.CancelledError:
            await self._stop(call, deadline and max(0.0, deadline - time.monotonic()))
            raise
        if not call.done() and not self._returned:
            await self._stop(call, 0)
            if not call.done() or call.cancelled():
                raise OutcomeUnknown(f"it timed out after {seconds:g} s, and its outcome is unknown")
        if call.cancelled():
            raise OutcomeUnknown("it was cancelled from within, and its outcome is unknown")
        return await asyncio.shield(call)

    async def _stop(self, call: asyncio.Task[Record], patience: float | None) -> None:
        if not (self.request.threaded or self._returned):
            call.cancel()
            patience = 1.0
        self.context.runtime.detach(call)
        await asyncio.wait([call], timeout=patience)
        if not (call.done() or self._returned):
            self.context.runtime.threads.count_as_hung(self.request.tool.name, call)

    async def _invoke_and_record(self) -> Record:
        request, name, approver = self.request, self.request.tool.name, self.approver
        with contextlib.suppress(UsageError):  # Inside an approved call, that call's approver still stands.
            approver = approver or (None if self.context.can_wait else tool_context().approver)
        admission = Admitted(request.tool, request.values_for(self.args))
        admitted.set(admission)
        in_request.set(False)
        try:
            with (
                span(f"execute_tool {name}", {"gen_ai.tool.name": name}),
                using_tool_context(self.context.tool_context(request.id, self.slots, approver)),
            ):
                outcome = await request.invoke(self.args)
        except RetryableToolError:
            # The tool may be polling, so the answer that it couldn't use is not given to it again.
            if admission.last_free_call:
                await self.context.journal.remember(spent_fact(admission.last_free_call), "1")
            raise
        except NoThread as error:
            if request.threaded and not admission.has_begun:
                raise RetryableToolError(f"it was not started: {error}") from None
            raise OutcomeUnknown(f"{error}, so its outcome is unknown") from None
        except (GraphBubbleUp, OutcomeUnknown, LeaseLost):
            raise
        except Exception as error:
            outcome = request.on_error(error)
        except (asyncio.CancelledError, GeneratorExit, Abandoned):
            raise
        except BaseException as error:
            if comes_from_signal(error):
                raise
            outcome = request.on_error(RuntimeError(f"the tool raised {error!r}"))
        finally:
            admission.is_over = True
        if admission.was_cut_short:  # Whatever the tool made of that, it is not the call's real outcome.
            raise LeaseLost
        self._returned = True
        return await self.record(outcome)
