"""The pipeline of a tool call: journal, policy, approval, payment, started mark, call, record."""

from __future__ import annotations

import asyncio
import time
from decimal import Decimal
from typing import Any

from langgraph.errors import GraphBubbleUp

from steadycrew.activities.calls.approvals import ask, refusal_text, schema_of, withdraw_moot_question
from steadycrew.activities.calls.budget import pay_for_tool
from steadycrew.activities.calls.gates import gate
from steadycrew.activities.calls.tool_run import Outcome, OutcomeUnknown, ToolRequest, ToolRun
from steadycrew.activities.context import StepContext
from steadycrew.activities.postponing import Again, Asking, Elsewhere, pause
from steadycrew.activities.telemetry import count
from steadycrew.activities.threads import MOST_HUNG
from steadycrew.authoring.slots import Slots
from steadycrew.core import limits
from steadycrew.core.base import Json, as_text, cut, sentence
from steadycrew.core.display import preview
from steadycrew.core.errors import RetryableToolError, ToolChangedError
from steadycrew.core.secrets import describe
from steadycrew.core.wire.data import Message, ToolCall
from steadycrew.core.wire.money import Spend, dollars, nanos
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.protocol import Decision, Result, Step
from steadycrew.core.wire.records import Marks, Record
from steadycrew.crew.code.arguments import checked_arguments, defaults_of
from steadycrew.store.turn.journal import Entry
from steadycrew.turns.versions import newest_plan

_NOT_MADE = "The call was not made"
_NOT_MADE_AGAIN = "The call was started earlier, its outcome is unknown, and it was not made again"


def tool_changed(name: str, how: str) -> ToolChangedError:
    return ToolChangedError(
        f'The tool "{name}" {how} Put the old tool back and retry the turn, or send the message anew.'
    )


async def make_tool_call(context: StepContext[Step], request: ToolRequest, slots: Slots) -> Record:
    (record, marks), newest = await asyncio.gather(
        context.look_up(request.id), newest_plan(context.store, context.plan.name)
    )
    return record or await _ToolCall(context, request, marks, slots, newest or context.plan).run()


class _ToolCall:
    """`newest` is the crew's newest version. Its bans and gates hold beside those of the turn's own."""

    def __init__(
        self, context: StepContext[Step], request: ToolRequest, marks: Marks, slots: Slots, newest: Plan
    ) -> None:
        self._context = context
        self._request = request
        self._marks = marks
        self._slots = slots
        self._newest = newest
        self._name = request.tool.name
        self._rule = context.plan.policy.rule(context.agent, self._name)
        self._args = request.args
        self._approver: str | None = None
        self._preface = ""
        self._spend = Spend()
        self._began = time.monotonic()

    async def run(self) -> Record:
        context, name = self._context, self._name
        ban = f"The policy doesn't allow {context.agent} to use {name}."
        if self._rule.allow is False:
            return await self._deny("policy", ban)
        if self._newest.policy.rule(context.agent, name).allow is False:
            return await self._deny("policy", self._by_newest(ban))
        # A gate may depend on what changes during the wait. Once it has asked, only the decision counts.
        if self._marks.gated and (refused := await self._get_approval(self._marks.gated)):
            return refused
        try:
            checked = checked_arguments(self._request.tool, self._request.values_for(self._args))
        except (Exception, SystemExit) as error:
            if context.can_wait or self._has_gate_on_arguments():
                return await self._refuse_arguments(error)
            checked = {}  # For a nested call, LangChain decides what becomes of such arguments.
        if not self._marks.gated and (reason := self._gate(checked)):
            if not context.can_wait:
                return await self._deny("policy", f"{reason} {_cannot_wait(name)}")
            await self._mark(gated=reason)
            if refused := await self._get_approval(reason):
                return refused
        if over := await self._pay():
            return await self._deny("budget", over)
        asks_after_crash = (self._rule.on_crash or ("ask" if self._marks.gated else "retry")) == "ask"
        if self._marks.started and asks_after_crash and (settled := await self._ask_about_crash()):
            return settled
        return await self._call(asks_after_crash)

    def _has_gate_on_arguments(self) -> bool:
        rules = (self._rule, self._newest.policy.rule(self._context.agent, self._name))
        return any(rule.approval not in (None, "never", "always") for rule in rules)

    def _gate(self, args: Json) -> str | None:
        context, source = self._context, self._request.source
        reason = gate(context, context.plan, self._name, args, source)
        if reason or self._marks.attempts or self._newest.version == context.plan.version:
            return reason
        reason = gate(context, self._newest, self._name, args, source)
        return reason and self._by_newest(reason)

    def _by_newest(self, reason: str) -> str:
        return f"{reason} That is a rule of the crew's newest version, {self._newest.version}."

    def _price(self) -> Decimal | None:
        """A graph runs its worker's code, which may have a tool that the turn's version never knew."""
        if self._rule.cost_usd is None and self._request.inner:
            return self._newest.policy.rule(self._context.agent, self._name).cost_usd
        return self._rule.cost_usd

    async def _pay(self) -> str | None:
        context, price = self._context, nanos(self._price() or Decimal(0))
        event = context.audit_event(
            "allow",
            self._request.id,
            reason="approved" if self._marks.gated else "no approval needed",
            tool=self._name,
            args=self._args,
            cost_usd=dollars(price),
            by=self._approver or "policy",
        )
        await context.journal.confirm_lease()
        over = await pay_for_tool(context, self._request.id, self._name, price, event)
        self._spend = Spend() if over else Spend(tools=1, cost=price)
        return over

    @property
    def _not_made(self) -> str:
        return _NOT_MADE_AGAIN if self._marks.attempts else _NOT_MADE

    async def _refuse_arguments(self, error: BaseException) -> Record:
        if self._request.has_changed:
            raise tool_changed(
                self._name, f"takes other arguments than when the turn began: {sentence(str(error))}"
            )
        text = f"{self._not_made}: {self._name} can't take these arguments: {error}"
        return await self._record(Outcome(text, True), bad=True)

    async def _deny(self, by: str, reason: str) -> Record:
        await self._context.audit(
            "deny", self._request.id, tool=self._name, args=self._args, by=by, reason=reason
        )
        return await self._record(Outcome(f"{self._not_made}. {reason}", True))

    async def _ask(self, kind: str, reason: str, allowed: list[str], *place: Any) -> Decision:
        schema = schema_of(self._request.tool)
        defaults = defaults_of(schema or {})
        approval, decision = await ask(
            self._context,
            (self._request.id, *place),
            kind,
            reason,
            allowed=allowed,
            schema=schema,
            tool=self._name,
            args=self._args,
            defaults={name: value for name, value in defaults.items() if name not in self._args},
            approvers=self._rule.approvers or [],
        )
        self._args = approval.args or {}
        if decision.decision == "approve":
            self._approver = decision.by or self._approver
            if decision.args is not None:
                self._args = decision.args
                self._preface = f"(The approver changed the arguments to {as_text(decision.args)}.)\n"
        # A deploy may have changed a default since the approver was shown it.
        known = (schema or {}).get("properties", {})
        shown = {name: value for name, value in approval.defaults.items() if name in known}
        changed = {name: value for name, value in shown.items() if (name, value) not in defaults.items()}
        self._args = changed | self._args
        return decision

    async def _get_approval(self, reason: str) -> Record | None:
        decision = await self._ask("tool", reason, ["approve", "edit", "reject"])
        if decision.decision == "approve":
            return None
        return await self._record(Outcome(f"{self._not_made}. {refusal_text(decision)}", True))

    async def _ask_about_crash(self) -> Record | None:
        if not self._context.can_wait:
            return await self._record(Outcome(f"{_NOT_MADE_AGAIN}. {_cannot_wait(self._name)}", True))
        reason = (
            "The call was started and then cut off, so it may or may not have had its effect. Approve to run"
            " it again with the same idempotency key, approve with a value to supply its result, or reject."
        )
        try:
            decision = await self._ask(
                "unknown_outcome", reason, ["approve", "value", "reject"], self._marks.attempts
            )
        except Asking:
            # The result may have arrived just before the question was posted, with nothing yet to withdraw.
            record, _ = await self._context.look_up(self._request.id)
            if record is None:
                raise
            await withdraw_moot_question(self._context, self._request.id)
            return record
        if decision.decision != "approve":
            return await self._record(Outcome(f"{_NOT_MADE_AGAIN}. {refusal_text(decision)}", True))
        if decision.value is not None:
            return await self._record(Outcome(as_text(decision.value), extra={"supplied": decision.value}))
        return None

    async def _mark(self, **changes: Any) -> None:
        self._marks = self._marks.model_copy(update=changes)
        await self._context.journal.mark(self._request.id, self._marks)

    async def _call(self, asks_after_crash: bool) -> Record:
        context, request, attempt = self._context, self._request, self._marks.attempts + 1
        if (hung := context.runtime.threads.hung[self._name]) >= MOST_HUNG:
            cause = f"it was not started, as {hung} earlier calls of it still hang on the worker"
            workers = await context.store.workers(context.plan.name).live()
            if context.can_wait and any(worker.polling and not worker.starved for worker in workers):
                raise Elsewhere(f"{self._name}: {cause}")
            return await self._failed(cause, cut_off=self._marks.started)
        started = context.emission(
            "tool_call", request.id, str(attempt), tool=self._name, args=self._args, attempt=attempt
        )
        self._marks = self._marks.model_copy(
            update={"started": True, "attempts": attempt, "begun": self._as_begun()}
        )
        if record := await context.journal.start(request.id, self._marks, [started]):
            return record
        # A call inside another tool has that tool's time, unless the policy gives it a limit of its own.
        default = context.plan.timeout.tool_call_seconds if context.can_wait else None
        run = ToolRun(context, request, self._args, self._slots, self._approver, self._record_result)
        try:
            return await run.within(self._rule.timeout_seconds or default)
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
        if not (self._request.inner and self._context.can_wait):
            return None
        call = ToolCall(id=self._request.call_id or self._request.id, name=self._name, args=self._args)
        return Message(role="assistant", agent=self._context.agent, tool_calls=[call])

    async def _failed(self, cause: str, *, cut_off: bool) -> Record:
        context, failures = self._context, self._marks.failures + 1
        if failures >= context.plan.retry.max_attempts:
            return await self._record(
                Outcome(f"{self._name} failed {failures} times. The last time: {cause}", True)
            )
        await self._mark(started=cut_off, failures=failures)
        seconds, attempt = pause(context.plan.retry, failures), self._marks.attempts + 1
        fields = {"tool": self._name, "reason": cause, "delay_seconds": seconds, "attempt": attempt}
        await context.journal.publish([context.emission("retry", self._request.id, str(attempt), **fields)])
        raise Again(f"{self._name}: {cause}", seconds)

    async def _record_result(self, outcome: Outcome) -> Record:
        """What the tool itself gave is recorded however late it comes, if nothing else has been."""
        context = self._context
        bad = outcome.is_error and not self._request.inner and context.node.reply_format != "tools"
        record = await self._record(outcome, bad=bad, has_happened=True)
        if not context.lease.is_fresh:
            context.runtime.detach(asyncio.create_task(withdraw_moot_question(context, self._request.id)))
        return record

    async def _record(self, outcome: Outcome, *, bad: bool = False, has_happened: bool = False) -> Record:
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
            draft=not context.can_wait,  # A call inside other code is no part of the conversation.
            cut=shown != text,
            latency_ms=(time.monotonic() - self._began) * 1000,
        )
        result = context.emission(
            "tool_result",
            request.id,
            tool=self._name,
            text=preview(shown),
            is_error=outcome.is_error,
            attempt=self._marks.attempts or 1,
        )
        ending = "error" if outcome.is_error else "ok"
        count("tool_calls", crew=context.ticket.crew, tool=self._name, outcome=ending)
        entry = Entry(record, text if record.cut else "", events=[result], has_happened=has_happened)
        standing = await context.save(entry, self._slots, request.id)
        if has_happened and standing.at != record.at:
            await self._keep_late_result(record)
        return standing

    async def _keep_late_result(self, record: Record) -> None:
        """The turn has gone on without it. But it is what really happened, so it goes into the trace."""
        context, name = self._context, f"{self._request.id}=late{self._marks.attempts}"
        assert record.message is not None
        text = f"(This result came after the turn had gone on without it.) {record.message.text}"
        changes = {"order": context.step.id, "draft": True, "spend": Spend(), "extra": {}, "cut": False}
        late = record.model_copy(
            update=changes | {"message": record.message.model_copy(update={"content": text})}
        )
        warning = context.emission(
            "warning", name, text=f"An earlier run of {self._name} has finished after all."
        )
        await context.save(Entry(late, events=[warning], has_happened=True), call=name)


def _cannot_wait(name: str) -> str:
    return (
        f"That needs a person, and {name} was called inside another tool, a hook or an edge, which can't wait"
        " for one. Let the model call it directly, or call it from a graph or a custom agent."
    )
