"""The one way in which a tool is called: by an `llm` agent, by a graph or by nested code.

`_Stages.run` lists the stages. A call that waits for a person or for a retry goes through them again from the
top, so each stage is safe to repeat.
"""

from __future__ import annotations

import asyncio
from decimal import Decimal
from typing import Any

from langgraph.errors import GraphBubbleUp

from steadycrew.activities.calls.budget import pay_for_tool
from steadycrew.activities.calls.tool_approval import ToolApproval
from steadycrew.activities.calls.tool_record import CallInProgress, record_outcome
from steadycrew.activities.calls.tool_replay import Replay
from steadycrew.activities.calls.tool_request import Outcome, OutcomeUnknown, ToolRequest
from steadycrew.activities.calls.tool_run import ToolRun
from steadycrew.activities.calls.tool_wait import finish_wait, outcome_before_wait, record_and_marks
from steadycrew.activities.context import StepContext
from steadycrew.activities.postponing import RetryElsewhere, RetryLater, WaitForAny, backoff_seconds
from steadycrew.activities.threads import MOST_HUNG
from steadycrew.activities.waiting.approvals import (
    refusal_text,
    withdraw_unknown_outcome,
)
from steadycrew.authoring.builtin_tools.attachments import read_attachment
from steadycrew.authoring.slots import Slots
from steadycrew.core.base import Json, as_text, changed, sentence
from steadycrew.core.errors import RetryableToolError, ToolChangedError
from steadycrew.core.secrets import describe
from steadycrew.core.wire.data import Message, ToolCall
from steadycrew.core.wire.money import Spend, dollars, nanos
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.records import ToolDetails, ToolRecord
from steadycrew.core.wire.steps import Step
from steadycrew.crew.code.arguments import checked_arguments
from steadycrew.store.batches import one_request
from steadycrew.turns.transcript import NOT_MADE
from steadycrew.turns.versions import newest_plan

_NOT_MADE_AGAIN = "The call was started earlier, its outcome is unknown, and it was not made again"
# How the result of a call begins, if the call was not made.
REFUSALS = (NOT_MADE, _NOT_MADE_AGAIN)
_CUT_OFF_QUESTION = (
    "The call was started and then cut off, so it may or may not have had its effect. Approve to run"
    " it again with the same idempotency key, approve with a value to supply its result, or reject."
)


async def make_tool_call(context: StepContext[Step], request: ToolRequest, slots: Slots) -> ToolRecord:
    """Returns the call's record. A call that has one already is never made again."""
    with one_request():
        (record, marks), newest = await asyncio.gather(
            record_and_marks(context, request.id), newest_plan(context.store, context.plan.name)
        )
    call = CallInProgress(request, marks, slots, request.args)
    record = record or await _Stages(context, call, newest or context.plan).run()
    if record.details.wait and not context.is_nested:
        return await finish_wait(context, call, record)
    return record


class _Stages:
    """`newest` is the crew's newest version. Its bans and gates hold beside those of the turn's own."""

    def __init__(self, context: StepContext[Step], call: CallInProgress, newest: Plan) -> None:
        self._context = context
        self._call = call
        self._request = call.request
        self._name = call.request.tool.name
        self._approval = ToolApproval(context, call, newest)
        self._rule = context.plan.policy.rule(context.agent, self._name)
        self._newest_rule = newest.policy.rule(context.agent, self._name)

    async def run(self) -> ToolRecord:
        """A stage returns None to let the call go on, or else the record with which it ends."""
        return (
            await self._check_ban()
            or await self._replay()
            or await self._apply_earlier_approval()
            or await self._check_arguments_and_gate()
            or await self._pay()
            or await self._ask_if_cut_off()
            or await self._check_hung_threads()
            or await self._mark_started()
            or await self._run_tool()
        )

    async def _check_ban(self) -> ToolRecord | None:
        ban = f"The policy doesn't allow {self._context.agent} to use {self._name}."
        if self._rule.allow is False:
            return await self._deny("policy", ban)
        if self._newest_rule.allow is False:
            return await self._deny("policy", self._approval.by_newest(ban))
        return None

    async def _replay(self) -> ToolRecord | None:
        """In a fork, a call gets the outcome that the original recorded, and is not made."""
        if not self._context.ticket.fork:
            return None
        try:
            checked = checked_arguments(self._request.tool, self._request.values_for(self._call.args))
        except (Exception, SystemExit) as error:
            if not self._context.is_nested:
                return await self._refuse_arguments(error)
            checked = self._call.args
        stated = self._rule.read_only
        is_read_only = self._request.tool is read_attachment if stated is None else stated
        return await Replay(self._context, self._call).outcome(
            is_gated=self._approval.reason(checked) is not None,
            is_read_only=is_read_only and self._newest_rule.read_only is not False,
        )

    async def _apply_earlier_approval(self) -> ToolRecord | None:
        """What a gate looks at may change during the wait. So once it has asked, only the decision counts."""
        reason = self._call.marks.gated
        return await self._get_approval(reason) if reason else None

    async def _check_arguments_and_gate(self) -> ToolRecord | None:
        try:
            checked = checked_arguments(self._request.tool, self._request.values_for(self._call.args))
        except (Exception, SystemExit) as error:
            gate_needs_them = self._rule.has_expression_gate or self._newest_rule.has_expression_gate
            if gate_needs_them or not self._context.is_nested:
                return await self._refuse_arguments(error)
            checked = {}  # For a nested call, LangChain decides what becomes of such arguments.
        reason = None if self._call.marks.gated else self._approval.reason(checked)
        if reason is None:
            return None
        if self._context.is_nested:
            return await self._deny("policy", f"{reason} {_cannot_wait(self._name)}")
        if fault := self._approval.why_unmeetable():
            return await self._deny("policy", f"Nobody could approve it: {fault}")
        await self._mark(gated=reason)
        return await self._get_approval(reason)

    async def _pay(self) -> ToolRecord | None:
        """Charge the tool's price and write the audit event, once however often this stage runs."""
        context, call, cost_usd = self._context, self._call, self._rule.cost_usd
        if cost_usd is None and self._request.from_code:
            # A graph is its worker's code, and may have a tool that the turn's own version never knew.
            cost_usd = self._newest_rule.cost_usd
        price = nanos(cost_usd or Decimal(0))
        event = context.audit_event(
            "allow",
            self._request.id,
            reason="approved" if call.marks.gated else "no approval needed",
            tool=self._name,
            args=call.args,
            cost_usd=dollars(price),
            by=call.approver or "policy",
        )
        await context.journal.confirm_lease()
        if refusal := await pay_for_tool(context, self._request.id, self._name, price, event):
            return await self._deny("budget", refusal)
        call.spend = Spend(tools=1, cost=price)
        return None

    async def _ask_if_cut_off(self) -> ToolRecord | None:
        """A call that is marked as started and has no record was cut off, and may have had its effect."""
        context, marks = self._context, self._call.marks
        if key := self._call.inherited_key:
            context.inherited_keys[self._request.id], self._call.marks = key, changed(marks, key=key)
        if not (marks.started and self._asks_after_crash) and not (key and not marks.attempts):
            return None
        if context.is_nested:
            return await self._end_with_error(f"{_NOT_MADE_AGAIN}. {_cannot_wait(self._name)}")
        try:
            allowed = ["approve", "value", "reject"]
            decision = await self._approval.ask(
                "unknown_outcome", _CUT_OFF_QUESTION, allowed, (marks.attempts,)
            )
        except WaitForAny:
            # The result may have been recorded just before the question was posted, so look again.
            record, _ = await record_and_marks(context, self._request.id)
            if record is None:
                raise
            await withdraw_unknown_outcome(context, self._request.id)
            return record
        if decision.decision != "approve":
            return await self._end_with_error(f"{_NOT_MADE_AGAIN}. {refusal_text(decision)}")
        if decision.value is None:
            return None
        supplied = Outcome(as_text(decision.value), details=ToolDetails(supplied=decision.value))
        return await record_outcome(context, self._call, supplied)

    async def _check_hung_threads(self) -> ToolRecord | None:
        context = self._context
        if (hung := context.runtime.threads.hung[self._name]) < MOST_HUNG:
            return None
        cause = f"it was not started, as {hung} earlier calls of it still hang on the worker"
        workers = await context.store.workers(context.plan.name).live()
        if not context.is_nested and any(worker.polling and not worker.starved for worker in workers):
            raise RetryElsewhere(f"{self._name}: {cause}")
        return await self._retry_or_give_up(cause, cut_off=self._call.marks.started)

    async def _mark_started(self) -> ToolRecord | None:
        """The fence: one atomic write checks the lease, checks that there is no record, and sets the mark."""
        context, request, call = self._context, self._request, self._call
        attempt, begun = call.marks.attempts + 1, None
        if request.from_code and not context.is_nested:
            asked = ToolCall(id=request.call_id or request.id, name=self._name, args=call.args)
            begun = Message(role="assistant", agent=context.agent, tool_calls=[asked])
        call.marks = changed(call.marks, started=True, attempts=attempt, begun=begun)
        event = context.emission(
            "tool_call", request.id, str(attempt), tool=self._name, args=call.args, attempt=attempt
        )
        return await context.journal.start(request.id, call.marks, [event])

    async def _run_tool(self) -> ToolRecord:
        context, call = self._context, self._call
        # A call inside another tool has that tool's time, unless the policy gives it a limit of its own.
        default_seconds = None if context.is_nested else context.plan.timeout.tool_call_seconds
        run = ToolRun(context, self._request, call.args, call.slots, call.approver, self._record_result)
        try:
            return await run.within(self._rule.timeout_seconds or default_seconds)
        except GraphBubbleUp:  # It called `interrupt()`, and expects to be run again. That is no crash.
            await self._mark(started=False)
            raise
        except RetryableToolError as error:
            return await self._retry_or_give_up(describe(error), cut_off=False)
        except OutcomeUnknown as error:
            if self._asks_after_crash and call.marks.failures < context.plan.retry.max_attempts:
                await self._mark(failures=call.marks.failures + 1)
                raise RetryLater(f"{self._name}: {error}", 0) from None  # The next attempt will ask.
            return await self._retry_or_give_up(str(error), cut_off=True)

    # Asking.

    @property
    def _asks_after_crash(self) -> bool:
        default = "ask" if self._call.marks.gated else "retry"
        return (self._rule.on_crash or default) == "ask"

    async def _get_approval(self, reason: str) -> ToolRecord | None:
        decision = await self._approval.ask("tool", reason, ["approve", "edit", "reject"], ())
        if decision.decision == "approve":
            return None
        return await self._end_with_error(f"{self._not_made}. {refusal_text(decision)}")

    # Ending.

    async def _mark(self, **changes: Any) -> None:
        self._call.marks = changed(self._call.marks, **changes)
        await self._context.journal.mark(self._request.id, self._call.marks)

    @property
    def _not_made(self) -> str:
        return _NOT_MADE_AGAIN if self._call.marks.attempts else NOT_MADE

    async def _end_with_error(self, text: str, *, unusable: bool = False) -> ToolRecord:
        return await record_outcome(
            self._context, self._call, Outcome(text, is_error=True), unusable=unusable
        )

    async def _refuse_arguments(self, error: BaseException) -> ToolRecord:
        if self._request.has_changed:
            raise tool_changed(
                self._name, f"takes other arguments than when the turn began: {sentence(str(error))}"
            )
        text = f"{self._not_made}: {self._name} can't take these arguments: {error}"
        return await self._end_with_error(text, unusable=True)

    async def _deny(self, by: str, reason: str) -> ToolRecord:
        await self._context.audit(
            "deny", self._request.id, tool=self._name, args=self._call.args, by=by, reason=reason
        )
        return await self._end_with_error(f"{self._not_made}. {reason}")

    async def _retry_or_give_up(self, cause: str, *, cut_off: bool) -> ToolRecord:
        context, failures = self._context, self._call.marks.failures + 1
        if failures >= context.plan.retry.max_attempts:
            return await self._end_with_error(f"{self._name} failed {failures} times. The last time: {cause}")
        await self._mark(started=cut_off, failures=failures)
        seconds, attempt = backoff_seconds(context.plan.retry, failures), self._call.marks.attempts + 1
        fields: Json = {"tool": self._name, "reason": cause, "delay_seconds": seconds, "attempt": attempt}
        await context.journal.publish([context.emission("retry", self._request.id, str(attempt), **fields)])
        raise RetryLater(f"{self._name}: {cause}", seconds)

    async def _record_result(self, outcome: Outcome) -> ToolRecord:
        """What the tool itself gave is recorded however late it comes, if nothing else has been."""
        context = self._context
        if outcome.wait:
            outcome = outcome_before_wait(context, self._call, outcome.wait)
        by_react_agent = not self._request.from_code and context.node.reply_format != "tools"
        record = await record_outcome(
            context, self._call, outcome, unusable=outcome.is_error and by_react_agent, has_happened=True
        )
        if not context.lease.is_fresh:
            # Another attempt may have assumed that the call was cut off, and asked a person.
            context.runtime.background.start(withdraw_unknown_outcome(context, self._request.id))
        return record


def tool_changed(name: str, how: str) -> ToolChangedError:
    return ToolChangedError(
        f'The tool "{name}" {how} Put the old tool back and retry the turn, or send the message anew.'
    )


def _cannot_wait(name: str) -> str:
    return (
        f"That needs a person, and {name} was called inside another tool, a hook or an edge, which can't wait"
        " for one. Let the model call it directly, or call it from a graph or a custom agent."
    )
