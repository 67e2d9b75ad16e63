"""The crew's newest version, which sets the approvers and adds its rules for turns of every version."""

from __future__ import annotations

from steadycrew.core.settings.policy import ToolRule
from steadycrew.core.wire.data import Approval
from steadycrew.core.wire.plan import Plan
from steadycrew.store import Store


async def newest_plan(store: Store, crew: str) -> Plan | None:
    version = await store.workers(crew).newest()
    return await store.crews.plan(crew, version) if version else None


def rule_entries(approval: Approval, plans: list[Plan | None]) -> list[ToolRule]:
    """What these versions say about the approval's tool, where that is a list of approval rules."""
    if approval.kind not in ("tool", "unknown_outcome"):
        return []
    entries = [plan.policy.rule(approval.agent or "", approval.tool or "") for plan in plans if plan]
    return [entry for entry in entries if entry.rules]


def with_current_approvers(approval: Approval, newest: Plan | None) -> Approval:
    """The newest version says who may decide. Where it has dropped the gate, the first list stands."""
    if newest and approval.kind == "budget":
        budget = newest.policy.budget
        approvers, asks = budget.approvers, budget.on_exceeded == "ask"
    elif newest and approval.tool:
        rule = newest.policy.rule(approval.agent or "", approval.tool)
        approvers, asks = rule.approvers or [], rule.has_gate
    else:
        return approval
    return approval.model_copy(update={"approvers": approvers}) if approvers or asks else approval
