"""The pipeline of a tool call: journal, policy, approval, payment, started mark, call, record."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp

from steadycrew.activities.asking import ask, refusal_text
from steadycrew.activities.budget import pay_for_tool
from steadycrew.activities.context import StepContext
from steadycrew.activities.detours import Again, pause
from steadycrew.activities.gates import gate
from steadycrew.activities.telemetry import count, span
from steadycrew.core import limits
from steadycrew.core.base import Json, as_text, cut
from steadycrew.core.data import Message, ToolCall
from steadycrew.core.display import preview
from steadycrew.core.errors import RetryableToolError, TurnCancelledError
from steadycrew.core.money import Spend, dollars, nanos
from steadycrew.core.protocol import Result, Step
from steadycrew.core.records import Marks, Record
from steadycrew.core.secrets import describe
from steadycrew.crew.context import providing
from steadycrew.crew.slots import Slots
from steadycrew.crew.tools import checked_arguments, spec_of
from steadycrew.store.journal import Entry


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
    """`invoke` makes the call. A `threaded` one can't be stopped. `on_error` words an exception."""

    id: str
    tool: BaseTool
    args: Json
    call_id: str | None
    invoke: Callable[[Json], Awaitable[Outcome]]
    threaded: bool
    on_error: Callable[[Exception], Outcome]
    source: str = ""
    inner: bool = False


async def make_tool_call(context: StepContext[Step], request: ToolRequest, slots: Slots) -> Record:
    record, marks = await context.look_up(request.id)
    return record or await _ToolCall(context, request, marks, slots).run()


class _ToolCall:
    def __init__(self, context: StepContext[Step], request: ToolRequest, marks: Marks, slots: Slots) -> None:
        self._context = context
        self._request = request
        self._marks = marks
        self._slots = slots
        self._name = request.tool.name
        self._rule = context.plan.policy.rule(context.agent, self._name)
        self._args = request.args
        self._approver: str | None = None
        self._preface = ""
        self._returned = False
        self._spend = Spend()
        self._began = time.monotonic()

    async def run(self) -> Record:
        context, name = self._context, self._name
        if False in (self._rule.allow, context.crew.plan.policy.rule(context.agent, name).allow):
            return await self._deny("policy", f"The policy doesn't allow {context.agent} to use {name}.")
        try:
            checked = checked_arguments(self._request.tool, self._args)
        except Exception as error:
            return await self._record(
                Outcome(f"The call was not made: {name} can't take these arguments: {error}", True), bad=True
            )
        # A gate may depend on what changes during the wait. Once it has asked, only the decision counts.
        reason = self._marks.gated or gate(context, name, checked, self._request.source)
        if reason and not self._marks.gated:
            await self._mark(gated=reason)
        if reason and (refused := await self._get_approval(reason)):
            return refused
        price = nanos(self._rule.cost_usd or Decimal(0))
        fields = {
            "tool": name,
            "args": self._args,
            "cost_usd": dollars(price),
            "by": self._approver or "policy",
        }
        event = context.audit_event(
            "allow", self._request.id, reason="approved" if reason else "no approval needed", **fields
        )
        if over := await pay_for_tool(context, self._request.id, name, price, event):
            return await self._deny("budget", over)
        self._spend = Spend(tools=1, cost=price)
        asks_after_crash = (self._rule.on_crash or ("ask" if reason else "retry")) == "ask"
        if self._marks.started and asks_after_crash and (settled := await self._ask_about_crash()):
            return settled
        return await self._call(asks_after_crash)

    async def _deny(self, by: str, reason: str) -> Record:
        await self._context.audit(
            "deny", self._request.id, tool=self._name, args=self._args, by=by, reason=reason
        )
        earlier = (
            " An earlier attempt was cut off, and its outcome is unknown." if self._marks.started else ""
        )
        return await self._record(Outcome(f"The call was not made. {reason}{earlier}", True))

    async def _ask(self, kind: str, reason: str, allowed: list[str], *place: Any) -> Any:
        try:
            schema: Json | None = spec_of(self._request.tool, "").parameters
        except Exception:
            schema = None
        fields = {"tool": self._name, "args": self._args, "approvers": self._rule.approvers or []}
        approval, decision = await ask(
            self._context, (self._request.id, *place), kind, reason, allowed=allowed, schema=schema, **fields
        )
        self._args = approval.args or {}
        if decision.decision == "approve":
            self._approver = decision.by or self._approver
            if decision.args is not None:
                self._args = decision.args
                self._preface = f"(The approver changed the arguments to {as_text(decision.args)}.)\n"
        return decision

    async def _get_approval(self, reason: str) -> Record | None:
        decision = await self._ask("tool", reason, ["approve", "edit", "reject"])
        if decision.decision == "approve":
            return None
        return await self._record(Outcome(f"The call was not made. {refusal_text(decision)}", True))

    async def _ask_about_crash(self) -> Record | None:
        reason = (
            "The call was started and then cut off, so it may or may not have had its effect."
            " Approve to run it"
            " again with the same idempotency key, approve with a value to supply its result, or reject."
        )
        decision = await self._ask(
            "unknown_outcome", reason, ["approve", "value", "reject"], self._marks.attempts
        )
        if decision.decision != "approve":
            text = (
                "The call was cut off, its outcome is unknown, and it was not made again."
                f" {refusal_text(decision)}"
            )
            return await self._record(Outcome(text, True))
        if decision.value is not None:
            return await self._record(Outcome(as_text(decision.value), extra={"supplied": decision.value}))
        return None

    async def _mark(self, **changes: Any) -> None:
        self._marks = self._marks.model_copy(update=changes)
        await self._context.journal.mark(self._request.id, self._marks)

    async def _call(self, asks_after_crash: bool) -> Record:
        context, request, attempt = self._context, self._request, self._marks.attempts + 1
        started = context.emission(
            "tool_call", request.id, str(attempt), tool=self._name, args=self._args, attempt=attempt
        )
        self._marks = self._marks.model_copy(
            update={"started": True, "attempts": attempt, "begun": self._as_begun()}
        )
        if not await context.journal.start(request.id, self._marks, [started]):
            raise TurnCancelledError("The turn was cancelled.")
        seconds = self._rule.timeout_seconds or context.plan.timeout.tool_call_seconds
        try:
            return await self._wait_for(asyncio.create_task(self._invoke_and_record()), seconds)
        except GraphBubbleUp:
            await self._mark(started=False)
            raise
        except RetryableToolError as error:
            return await self._failed(describe(error), cut_off=False)
        except OutcomeUnknown as error:
            if asks_after_crash and self._marks.failures < context.plan.retry.max_attempts:
                await self._mark(failures=self._marks.failures + 1)
                raise Again(f"{self._name}: {error}", 0) from None
            return await self._failed(str(error), cut_off=True)

    def _as_begun(self) -> Message | None:
        call = ToolCall(id=self._request.call_id or self._request.id, name=self._name, args=self._args)
        return (
            Message(role="assistant", agent=self._context.agent, tool_calls=[call])
            if self._request.inner
            else None
        )

    async def _wait_for(self, call: asyncio.Task[Record], seconds: float | None) -> Record:
        """A thread can't be stopped, so it is left to finish, and its result is recorded all the same."""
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
        return await call

    async def _stop(self, call: asyncio.Task[Record], patience: float | None) -> None:
        if not (self._request.threaded or self._returned):
            call.cancel()
            patience = 1.0
        self._context.runtime.detach(call)
        await asyncio.wait([call], timeout=patience)

    async def _invoke_and_record(self) -> Record:
        context, request = self._context, self._request
        try:
            with (
                span(f"execute_tool {self._name}", {"gen_ai.tool.name": self._name}),
                providing(context.tool_context(request.id, self._slots, self._approver)),
            ):
                outcome = await request.invoke(self._args)
        except (GraphBubbleUp, RetryableToolError, OutcomeUnknown):
            raise
        except Exception as error:
            outcome = request.on_error(error)
        except SystemExit as error:
            outcome = request.on_error(RuntimeError(f"the tool raised {error!r}"))
        self._returned = True
        return await self._record(outcome, bad=outcome.is_error and context.node.reply_format != "tools")

    async def _failed(self, cause: str, *, cut_off: bool) -> Record:
        context, failures = self._context, self._marks.failures + 1
        if failures >= context.plan.retry.max_attempts:
            return await self._record(
                Outcome(f"{self._name} failed {failures} times. The last time: {cause}", True)
            )
        await self._mark(started=cut_off, failures=failures)
        seconds, attempt = pause(context.plan.retry, failures), self._marks.attempts + 1
        fields = {"tool": self._name, "reason": cause, "delay_seconds": seconds, "attempt": attempt}
        await context.turn.events.publish(
            [context.emission("retry", self._request.id, str(attempt), **fields)]
        )
        raise Again(f"{self._name}: {cause}", seconds)

    async def _record(self, outcome: Outcome, *, bad: bool = False) -> Record:
        context, request = self._context, self._request
        if (size := len(outcome.text.encode())) > limits.TOOL_RESULT_BYTES:
            over = f"{size / limits.MB:.0f} MB, over the limit of {limits.TOOL_RESULT_BYTES // limits.MB} MB"
            outcome = Outcome(f"{self._name} ran, but its result is {over}, and was not kept.", True)
        text = self._preface + outcome.text or "(no output)"
        shown = cut(text, context.plan.limits.max_tool_result_chars)
        message = Message(
            role="tool",
            content=shown,
            agent=context.agent,
            tool=self._name,
            tool_call_id=request.call_id,
            is_error=outcome.is_error,
        )
        record = context.new_record(
            "tool",
            message=message,
            args=self._args,
            extra=outcome.extra,
            spend=self._spend,
            result=Result(bad=bad, spend=self._spend),
            order=context.step.id if request.inner else None,
            cut=shown != text,
            latency_ms=(time.monotonic() - self._began) * 1000,
        )
        fields: Json = {
            "tool": self._name,
            "text": preview(shown),
            "is_error": outcome.is_error,
            "attempt": self._marks.attempts or 1,
        }
        events = [context.emission("tool_result", request.id, **fields)]
        count(
            "tool_calls",
            crew=context.ticket.crew,
            tool=self._name,
            outcome="error" if outcome.is_error else "ok",
        )
        return await context.save(
            Entry(record, text if record.cut else "", events=events), self._slots, request.id
        )
