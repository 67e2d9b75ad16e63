"""`record_decision`: checking what would end a wait, recording it and auditing it."""

from __future__ import annotations

from datetime import UTC, datetime

from temporalio.service import RPCError

from steadycrew.activities.context import StepContext
from steadycrew.activities.metrics import count
from steadycrew.activities.postponing import RetryLater
from steadycrew.activities.waiting.approvals import RAW_VALUE, amend, notify, schema_of, tighten
from steadycrew.activities.waiting.auditing import audit_decision, audit_votes
from steadycrew.activities.waiting.events import end_waits
from steadycrew.activities.waiting.gates import matching_rules
from steadycrew.activities.waiting.questions import checked_answer
from steadycrew.activities.waiting.votes import check_voter, with_edit, with_vote, without_former_approvers
from steadycrew.core.base import Json, changed
from steadycrew.core.errors import CrewError, DecisionError
from steadycrew.core.wire.ballots import needs_text
from steadycrew.core.wire.data import Approval, Need
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.protocol import DECIDE, Decision
from steadycrew.core.wire.results import DecisionResult
from steadycrew.core.wire.steps import DecisionStep, Step
from steadycrew.core.wire.stored import Pending
from steadycrew.crew.code.arguments import check_against, checked_arguments
from steadycrew.crew.code.graph_tools import tools_within
from steadycrew.crew.code.tools import without_wording
from steadycrew.turns.versions import newest_plan, rule_entries, with_current_approvers


async def record_decision(context: StepContext[DecisionStep]) -> DecisionResult:
    """The first valid decision stands. An invalid one, or one vote of several, leaves its approval open."""
    decision, approvals = context.step.decision, context.turn.approvals
    pending, first = await approvals.find(decision.approval_id)
    if pending is None:
        return await end_waits(context)
    # An earlier attempt at this step may have counted a vote, and died before it could audit that.
    await audit_votes(context, pending)
    was_counted = (
        decision.request_id
        and pending.ballot.writes
        and (await approvals.verdict(decision.request_id)).counted
    )
    refusal = None
    if first is None and not was_counted:
        try:
            await _apply(context, pending, decision)
        except DecisionError as error:
            refusal = error.message
            if decision.request_id:
                await approvals.refuse(context.lease, decision.request_id, refusal)
        pending, first = await approvals.find(decision.approval_id)
        assert pending is not None
        await audit_votes(context, pending)
    if pending.guards_answer and decision.request_id:
        await approvals.drop_answer(decision.request_id)
    if refusal:
        return DecisionResult(text=f"Refused: {refusal}")
    if first is None:  # Its step runs again, and so brings the Temporal UI and the notifications up to date.
        return DecisionResult(
            text=f"Counted. It still needs {needs_text(pending.approval.needs)}.", accepted=True
        )
    await audit_decision(context, pending, first)
    await context.store.crews.remove_from_inbox(context.ticket.crew, decision.approval_id)
    await notify(context, "approval_resolved", pending.approval, first.decision)
    return DecisionResult(text=first.dumps(), accepted=True)


async def _apply(context: StepContext[Step], pending: Pending, decision: Decision) -> None:
    """Store the decision, or count it as a vote. Raises `DecisionError` if it is invalid."""
    if await _came_late(context, pending.approval, decision):
        decision = Decision(approval_id=decision.approval_id, decision="expire")
    if decision.decision in ("approve", "reject"):
        newest = await newest_plan(context.store, context.plan.name)
        if newest and newest.version != context.plan.version:
            pending = await tighten(
                context, pending, _rules_for(context, pending, [newest], pending.approval.args)
            )
        pending = changed(pending, approval=with_current_approvers(pending.approval, newest))
        pending = without_former_approvers(pending)
        decision = await _checked(context, pending, decision)
        if decision.decision == "approve" and await _count_as_vote(context, pending, decision, newest):
            return
    first = await context.turn.approvals.decide(context.lease, pending, decision)
    count("decisions", crew=context.ticket.crew, decision=first.decision)


async def _count_as_vote(
    context: StepContext[Step], pending: Pending, decision: Decision, newest: Plan | None
) -> bool:
    """Returns false, having done nothing, if no rule applies to the call before or after any edit."""
    rules = pending.ballot.rules
    if decision.args is not None:
        rules = _rules_for(context, pending, [context.plan, newest], decision.args)
    if not (rules or pending.ballot.rules):
        return False
    is_edit = decision.args is not None or decision.value not in (None, pending.ballot.value)
    ballot = with_edit(pending, decision, rules) if is_edit else with_vote(pending, decision)
    if not (await amend(context, pending, ballot, decision)).approval.needs:
        count("decisions", crew=context.ticket.crew, decision=decision.decision)
    return True


def _rules_for(
    context: StepContext[Step], pending: Pending, plans: list[Plan | None], args: Json | None
) -> list[Need]:
    approval = pending.approval
    if not (entries := rule_entries(approval, plans)):
        return []
    try:
        # The call gets the defaults that its approvers were shown, even if a deploy has changed them.
        typed = _as_the_tool_gets(context, pending, approval.defaults | (args or {}))
    except (Exception, SystemExit):
        typed = None
    return matching_rules(entries, context.ticket, approval.agent or "", approval.tool or "", typed)


async def _came_late(context: StepContext[Step], approval: Approval, decision: Decision) -> bool:
    """Whether the approval had expired when the decision reached Temporal, where it may have waited long."""
    if decision.decision not in ("approve", "reject") or datetime.now(UTC) < approval.expires_at:
        return False
    try:
        signals = await context.runtime.workflows.signals(approval.turn_id, DECIDE)
    except RPCError as error:
        raise RetryLater(f"Temporal can't say when the decision came: {error.message}", 1) from None
    times = [at for at, sent in signals if Decision.parsed(sent) == decision]
    return bool(times) and min(times) >= approval.expires_at


async def _checked(context: StepContext[Step], pending: Pending, decision: Decision) -> Decision:
    """The decision as it is to be stored: an edit that changes nothing is none."""
    approval = pending.approval
    if approval.approvers and decision.by not in approval.approvers:
        given = (decision.by or "").strip() or "not given"
        raise DecisionError(f"only {', '.join(approval.approvers)} may decide this, and `by` is {given}.")
    if pending.ballot.rules:
        check_voter(pending, decision)
    if decision.decision == "approve" and decision.args is not None and decision.value is not None:
        raise DecisionError("give either args or a value, not both.")
    if decision.args == approval.args:
        decision = changed(decision, args=None)
    if approval.kind == "question":
        return await checked_answer(context, pending, decision)
    if decision.decision == "approve":
        _check_answer(context, pending, decision)
    return decision


def _check_answer(context: StepContext[Step], pending: Pending, decision: Decision) -> None:
    approval, edited = pending.approval, decision.args is not None
    answer = "edit" if edited else "value" if decision.value is not None else "approve"
    is_raw = answer == "value" and isinstance(decision.value, list | dict)
    if answer not in pending.allowed and not (is_raw and RAW_VALUE in pending.allowed):
        taken = ", ".join(one for one in pending.allowed if one != RAW_VALUE)
        raise DecisionError(f"this approval takes only: {taken}.")
    try:
        if edited:
            _as_the_tool_gets(context, pending, decision.args or {})
        elif approval.tool is None and pending.schema_:
            check_against(pending.schema_, True if decision.value is None else decision.value)
    except (Exception, SystemExit) as error:
        raise DecisionError(
            f"the {'edit' if edited else 'value'} doesn't fit {approval.tool or 'the question'}: {error}"
        ) from None


def _as_the_tool_gets(context: StepContext[Step], pending: Pending, args: Json) -> Json | None:
    """The arguments after the tool's own validators. Raises if they don't fit.

    If this worker lacks the tool, they are only checked against its schema, and the result is None.
    """
    node, name = context.plan.nodes[pending.node], pending.approval.tool
    try:
        tools = tools_within(context.crew.graph(node)) if node.role == "graph" else {}
        tools |= {spec.name: context.crew.tool(spec) for spec in node.tools if spec.name == name}
    except CrewError:
        tools = {}
    # A worker of another version may have another tool of that name.
    is_same = context.crew.version == context.plan.version or (
        name in tools and without_wording(schema_of(tools[name])) == without_wording(pending.schema_)
    )
    if name in tools and is_same:
        return checked_arguments(tools[name], args)
    if pending.schema_:
        check_against({"additionalProperties": False, **pending.schema_}, args)
    return None
