"""Running a tool's own code once, within its time limit, whatever that code does."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass

from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp

from steadycrew.activities.calls.tool_request import Outcome, OutcomeUnknown, ToolRequest
from steadycrew.activities.context import StepContext
from steadycrew.activities.exits import comes_from_signal
from steadycrew.activities.postponing import Abandoned
from steadycrew.activities.threads import NoThread
from steadycrew.authoring.context import tool_context, using_tool_context
from steadycrew.authoring.slots import Slots, running_calls
from steadycrew.core.base import Json
from steadycrew.core.errors import RetryableToolError, UsageError
from steadycrew.core.tracing import span
from steadycrew.core.wire import facts
from steadycrew.core.wire.records import ToolRecord
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.crew.code.crew_model import in_request
from steadycrew.store.turn.leases import LeaseLost


@dataclass
class Admitted:
    """A call that has passed the policy. `langgraph/interception` lets it into its tool's methods."""

    tool: BaseTool
    args: Json
    # The tool's `_run` or `_arun` has been entered.
    has_begun: bool = False
    # The tool is a wrapper, and has passed the call on to another tool of the same name.
    was_passed_on: bool = False
    is_over: bool = False
    # A call that the tool made was stopped, because this attempt had lost its step.
    was_cut_short: bool = False
    # The tool's latest nested call, which is made anew if the tool raises `RetryableToolError`. It is None
    # if the policy has a rule on that call, since such a call is never repeated.
    last_ungoverned_call: StepId | None = None


admitted: ContextVar[Admitted | None] = ContextVar("steadycrew_admitted", default=None)


@dataclass
class ToolRun:
    context: StepContext[Step]
    request: ToolRequest
    args: Json
    slots: Slots
    approver: str | None
    record: Callable[[Outcome], Awaitable[ToolRecord]]
    _returned: bool = False

    async def within(self, seconds: float | None) -> ToolRecord:
        """Run the tool and record its outcome. Raises `OutcomeUnknown` if it takes longer than `seconds`.

        A thread can't be stopped, so it is left to finish, and its result is recorded whenever it comes.
        """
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

    async def _stop(self, call: asyncio.Task[ToolRecord], wait_seconds: float | None) -> None:
        if not (self.request.threaded or self._returned):
            call.cancel()
            wait_seconds = 1.0
        self.context.runtime.background.keep(call)
        await asyncio.wait([call], timeout=wait_seconds)
        if not (call.done() or self._returned):
            self.context.runtime.threads.count_as_hung(self.request.tool.name, call)

    async def _invoke_and_record(self) -> ToolRecord:
        request, name, approver = self.request, self.request.tool.name, self.approver
        with contextlib.suppress(UsageError):  # Inside an approved call, that call's approver still stands.
            approver = approver or (tool_context().approver if self.context.is_nested else None)
        admission = Admitted(request.tool, request.values_for(self.args))
        admitted.set(admission)
        running_calls.set((*running_calls.get(), request.id))
        in_request.set(False)
        try:
            with (
                span(f"execute_tool {name}", {"gen_ai.tool.name": name}),
                using_tool_context(self.context.tool_context(request.id, self.slots, approver, in_tool=True)),
            ):
                outcome = await request.invoke(self.args)
        except RetryableToolError:
            # The tool may be polling another. Its next run needs a new answer, and not the recorded one.
            if admission.last_ungoverned_call:
                await self.context.journal.set_flag(facts.stale_result(admission.last_ungoverned_call))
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
