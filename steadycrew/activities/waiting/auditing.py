"""Writing decisions and votes to the audit log. Each is logged once, however often this is done."""

from __future__ import annotations

from typing import Any

from steadycrew.activities.context import StepContext
from steadycrew.core.base import digest
from steadycrew.core.wire.ballots import person
from steadycrew.core.wire.data import Approval
from steadycrew.core.wire.protocol import Decision
from steadycrew.core.wire.steps import Step
from steadycrew.core.wire.stored import Pending

_AUDITED_AS = {"reject": "deny", "expire": "expire", "approve": "approve"}


def _default_reason(approval: Approval, decision: Decision) -> str:
    if decision.decision == "expire":
        return "nobody decided in time"
    if approval.kind == "unknown_outcome" and decision.decision == "approve" and decision.value is not None:
        return "The call was cut off. The approver supplied its result, and it was not made again."
    return approval.reason


async def audit_votes(context: StepContext[Step], pending: Pending) -> None:
    approval = pending.approval
    supplied = (
        "The call was cut off, and the approver gave its result."
        if pending.ballot.value is not None
        else None
    )
    for vote in approval.votes:
        await _audit(
            context,
            pending,
            "edit" if vote.edited else "approve",
            key=f"{approval.id}/{approval.revision}/{digest(person(vote.by))}",
            by=vote.by,
            roles=vote.roles,
            reason=vote.reason or supplied or approval.reason,
            args=approval.args,
        )


async def audit_decision(context: StepContext[Step], pending: Pending, decision: Decision) -> None:
    approval, is_approval = pending.approval, decision.decision == "approve"
    if decision.decision not in _AUDITED_AS or (is_approval and approval.votes):
        return
    edited = is_approval and decision.args is not None
    await _audit(
        context,
        pending,
        "edit" if edited else _AUDITED_AS[decision.decision],
        key=approval.id,
        by=decision.by,
        roles=decision.roles,
        reason=decision.reason or _default_reason(approval, decision),
        args=decision.args if edited else approval.args,
    )


async def _audit(context: StepContext[Step], pending: Pending, decision: str, **fields: Any) -> None:
    approval = pending.approval
    await context.audit(
        decision,
        pending.step,
        agent=approval.agent,
        tool=approval.tool,
        model=approval.payload["model"] if approval.kind == "budget" else None,
        chain=[*pending.chain, *([approval.tool] if approval.tool else [])],
        approval_id=approval.id,
        **fields,
    )
