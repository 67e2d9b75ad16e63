"""Asking a person, and checking and recording what they decide."""

from __future__ import annotations

import json
from datetime import UTC, datetime, timedelta
from typing import Any

from langchain_core.tools import BaseTool
from temporalio.service import RPCError

from steadycrew.activities.context import StepContext
from steadycrew.activities.postponing import Again, Asking
from steadycrew.activities.telemetry import count
from steadycrew.core.base import Json
from steadycrew.core.display import approval_for_history
from steadycrew.core.errors import CrewError
from steadycrew.core.wire.data import Approval
from steadycrew.core.wire.protocol import DECIDE, Ask, Decision, DecisionStep, Result, Step, approval_id
from steadycrew.core.wire.records import Pending
from steadycrew.crew.code.arguments import check_against, checked_arguments
from steadycrew.crew.code.graph_tools import tools_within
from steadycrew.crew.code.tools import spec_of, without_wording
from steadycrew.store.turn.journal import lost
from steadycrew.turns.versions import newest_plan, with_current_approvers

_AUDITED_AS = {"reject": "deny", "expire": "expire", "approve": "approve"}


async def ask(
    context: StepContext[Step],
    place: tuple[Any, ...],
    kind: str,
    reason: str,
    *,
    allowed: list[str],
    schema: Json | None = None,
    **fields: Any,
) -> tuple[Approval, Decision]:
    """Return the decision on the question at `place`. If there is none yet, post it and raise `Asking`.

    `allowed` lists the answers that make sense: approve, edit, value and reject.
    """
    ticket, now = context.ticket, datetime.now(UTC)
    identity = approval_id(ticket.turn_id, ticket.created_at, kind, *place)
    pending, decision = await context.turn.approvals.find(identity)
    if pending and decision:
        return pending.approval, decision
    newest = await newest_plan(context.store, ticket.crew)
    if pending is None:
        approval = Approval(
            id=identity,
            kind=kind,
            agent=context.agent,
            reason=reason,
            created_at=now,
            expires_at=now + timedelta(seconds=context.plan.policy.approval_timeout_seconds),
            **ticket.model_dump(include={"turn_id", "crew", "session_id", "user_id", "tenant_id"}),
            **fields,
        )
        pending = Pending(
            approval=approval,
            step=str(place[0]),
            node=context.assignment.node,
            chain=context.chain,
            schema_=schema,
            allowed=allowed,
        )
        # The inbox first: whoever sees the event will find the approval listed.
        await context.store.crews.post(approval)
        pending = await context.turn.approvals.ask(context.lease, pending)
    raise Asking([_ask_for(with_current_approvers(pending.approval, newest))])


async def withdraw_moot_question(context: StepContext[Step], call: str) -> None:
    """The call has a record after all, so nobody need say what became of it. Its step is run again."""
    for pending in await context.turn.approvals.undecided():
        if (pending.approval.kind, pending.step) == ("unknown_outcome", call):
            name = pending.approval.id
            # The workflow first: were this worker to die in between, the question would still be there.
            if not await context.runtime.workflows.ask_to_recheck(context.step.turn, name):
                continue
            decision = Decision(approval_id=name, decision="withdraw", reason="its result arrived after all")
            await context.turn.approvals.decide(context.lease, pending, decision, "late")
            await context.store.crews.unpost(context.ticket.crew, name)


def _ask_for(approval: Approval) -> Ask:
    signal = {
        "approval_id": approval.id,
        "decision": "approve",
        "by": (approval.approvers or ["your name"])[0],
    }
    return Ask(
        approval_id=approval.id,
        expires_at=approval.expires_at.timestamp(),
        about=approval_for_history(approval),
        how=json.dumps(signal, indent=1),
    )


def schema_of(tool: BaseTool) -> Json | None:
    try:
        return spec_of(tool, "").parameters
    except CrewError:
        return None


def refusal_text(decision: Decision) -> str:
    """What the model is told of a decision that isn't an approval."""
    if decision.decision != "reject":
        return "The approval expired: nobody decided in time."
    return f"It was rejected by {decision.by or 'the approver'}" + (
        f": {decision.reason}" if decision.reason else "."
    )


async def record_decision(context: StepContext[DecisionStep]) -> Result:
    decision, approvals = context.step.decision, context.turn.approvals
    pending, standing = await approvals.find(decision.approval_id)
    if pending is None and context.step.unmatched:
        return Result(text="Ignored: there is no such approval.")
    if pending is None:
        raise lost(context.step.turn, f"the approval {decision.approval_id}")
    if standing is None:
        if await _came_late(context, pending.approval, decision):
            decision = Decision(approval_id=decision.approval_id, decision="expire")
        current = with_current_approvers(
            pending.approval, await newest_plan(context.store, context.plan.name)
        )
        if fault := _fault(context, pending.model_copy(update={"approval": current}), decision):
            if decision.request_id:
                await approvals.refuse(context.lease, decision.request_id, fault)
            return Result(text=f"Refused: {fault}")
        if decision.args == pending.approval.args:
            decision = decision.model_copy(update={"args": None})
        standing = await approvals.decide(context.lease, pending, decision)
        count("decisions", crew=context.ticket.crew, decision=standing.decision)
    await _audit(context, pending, standing)
    await context.store.crews.unpost(context.ticket.crew, decision.approval_id)
    return Result(text=standing.dumps(), accepted=True)


async def _came_late(context: StepContext[Step], approval: Approval, decision: Decision) -> bool:
    """With no worker running, a decision waits in Temporal. What counts is when it got there."""
    if decision.decision not in ("approve", "reject") or datetime.now(UTC) < approval.expires_at:
        return False
    try:
        signals = await context.runtime.workflows.signals(approval.turn_id, DECIDE)
    except RPCError as error:
        raise Again(f"Temporal can't say when the decision came: {error.message}", 1) from None
    times = [at for at, sent in signals if Decision.parsed(sent) == decision]
    return bool(times) and min(times) >= approval.expires_at


def _fault(context: StepContext[Step], pending: Pending, decision: Decision) -> str | None:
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
    if answer not in pending.allowed:
        return f"this approval takes only: {', '.join(pending.allowed)}."
    try:
        if edited:
            _check_edit(context, pending, decision.args or {})
        elif approval.tool is None and pending.schema_:
            check_against(pending.schema_, True if decision.value is None else decision.value)
    except (Exception, SystemExit) as error:
        return f"the {'edit' if edited else 'value'} doesn't fit {approval.tool or 'the question'}: {error}"
    return None


def _check_edit(context: StepContext[Step], pending: Pending, args: Json) -> None:
    """Against the tool itself where it can be found, since its validators know more than its schema."""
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
