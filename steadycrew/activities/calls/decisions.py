"""`record_decision`: checking what a person has decided, recording it and auditing it."""

from __future__ import annotations

from datetime import UTC, datetime

from temporalio.service import RPCError

from steadycrew.activities.calls.approvals import RAW_VALUE, schema_of
from steadycrew.activities.context import StepContext
from steadycrew.activities.metrics import count
from steadycrew.activities.postponing import RetryLater
from steadycrew.core.base import Json
from steadycrew.core.errors import CrewError
from steadycrew.core.wire.data import Approval
from steadycrew.core.wire.protocol import DECIDE, Decision
from steadycrew.core.wire.results import DecisionResult
from steadycrew.core.wire.steps import DecisionStep, Step
from steadycrew.core.wire.stored import Pending
from steadycrew.crew.code.arguments import check_against, checked_arguments
from steadycrew.crew.code.graph_tools import tools_within
from steadycrew.crew.code.tools import without_wording
from steadycrew.store.turn.journal import lost
from steadycrew.turns.versions import newest_plan, with_current_approvers

_AUDITED_AS = {"reject": "deny", "expire": "expire", "approve": "approve"}


async def record_decision(context: StepContext[DecisionStep]) -> DecisionResult:
    """The first valid decision on an approval stands. An invalid one leaves the approval open."""
    decision, approvals = context.step.decision, context.turn.approvals
    pending, first = await approvals.find(decision.approval_id)
    if pending is None and context.step.unmatched:
        return DecisionResult(text="Ignored: there is no such approval.")
    if pending is None:
        raise lost(context.step.turn, f"the approval {decision.approval_id}")
    if first is None:
        if await _came_late(context, pending.approval, decision):
            decision = Decision(approval_id=decision.approval_id, decision="expire")
        current = with_current_approvers(
            pending.approval, await newest_plan(context.store, context.plan.name)
        )
        if fault := _why_invalid(context, pending.model_copy(update={"approval": current}), decision):
            if decision.request_id:
                await approvals.refuse(context.lease, decision.request_id, fault)
            return DecisionResult(text=f"Refused: {fault}")
        if decision.args == pending.approval.args:
            decision = decision.model_copy(update={"args": None})
        first = await approvals.decide(context.lease, pending, decision)
        count("decisions", crew=context.ticket.crew, decision=first.decision)
    await _audit(context, pending, first)
    await context.store.crews.remove_from_inbox(context.ticket.crew, decision.approval_id)
    return DecisionResult(text=first.dumps(), accepted=True)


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


def _why_invalid(context: StepContext[Step], pending: Pending, decision: Decision) -> str | None:
    approval = pending.approval
    if decision.decision in ("expire", "withdraw"):
        return None
    if approval.approvers and decision.by not in approval.approvers:
        given = (decision.by or "").strip() or "not given"
        return f"only {', '.join(approval.approvers)} may decide this, and `by` is {given}."
    if decision.decision == "reject":
        return None
    if decision.args is not None and decision.value is not None:
        return "give either args or a value, not both."
    edited = decision.args is not None and decision.args != approval.args
    answer = "edit" if edited else "value" if decision.value is not None else "approve"
    is_raw = answer == "value" and isinstance(decision.value, list | dict)
    if answer not in pending.allowed and not (is_raw and RAW_VALUE in pending.allowed):
        return f"this approval takes only: {', '.join(one for one in pending.allowed if one != RAW_VALUE)}."
    try:
        if edited:
            _check_edit(context, pending, decision.args or {})
        elif approval.tool is None and pending.schema_:
            check_against(pending.schema_, True if decision.value is None else decision.value)
    except (Exception, SystemExit) as error:
        return f"the {'edit' if edited else 'value'} doesn't fit {approval.tool or 'the question'}: {error}"
    return None


def _check_edit(context: StepContext[Step], pending: Pending, args: Json) -> None:
    """Check against the tool itself if it can be found, since its validators know more than its schema."""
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
        checked_arguments(tools[name], args)
    elif pending.schema_:
        check_against({"additionalProperties": False, **pending.schema_}, args)


def _default_reason(approval: Approval, decision: Decision) -> str:
    if decision.decision == "expire":
        return "nobody decided in time"
    if approval.kind == "unknown_outcome" and decision.decision == "approve" and decision.value is not None:
        return "The call was cut off. The approver supplied its result, and it was not made again."
    return approval.reason


async def _audit(context: StepContext[Step], pending: Pending, decision: Decision) -> None:
    if decision.decision not in _AUDITED_AS:
        return
    approval, edited = pending.approval, decision.decision == "approve" and decision.args is not None
    await context.audit(
        "edit" if edited else _AUDITED_AS[decision.decision],
        pending.step,
        key=approval.id,
        agent=approval.agent,
        tool=approval.tool,
        model=approval.payload["model"] if approval.kind == "budget" else None,
        chain=[*pending.chain, *([approval.tool] if approval.tool else [])],
        approval_id=approval.id,
        by=decision.by,
        reason=decision.reason or _default_reason(approval, decision),
        args=decision.args if edited else approval.args,
    )
