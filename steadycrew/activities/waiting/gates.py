"""Whether a tool call needs approval, and whose."""

from __future__ import annotations

from steadycrew.activities.context import StepContext
from steadycrew.core.base import Json
from steadycrew.core.secrets import describe
from steadycrew.core.settings.policy import ToolRule
from steadycrew.core.wire.data import Need
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.steps import Step
from steadycrew.core.wire.stored import Ticket
from steadycrew.crew.gates.expressions import evaluate


def is_governed(context: StepContext[Step], name: str, source: str) -> bool:
    """Whether the policy bans the tool, prices it, or may ask about it."""
    newest = context.runtime.newest.get(context.plan.name)
    rules = [plan.policy.rule(context.agent, name) for plan in (context.plan, newest) if plan]
    return any(
        rule.allow is False
        or rule.cost_usd
        or rule.has_gate
        or (rule.approval is None and context.crew.can_run_code(source))
        for rule in rules
    )


def approval_reason(
    context: StepContext[Step], plan: Plan, name: str, args: Json, source: str = ""
) -> str | None:
    """Why the call needs approval under the policy of `plan`, or None if it needs none."""
    rule = plan.policy.rule(context.agent, name)
    if rule.approval is None and context.crew.can_run_code(source):
        return (
            f"The built-in tool {name} could run any code, so it needs approval unless the policy"
            " says otherwise."
        )
    reasons = [_why_it_asks(gate, context.ticket, context.agent, name, args) for gate in rule.gates]
    return " ".join(dict.fromkeys(filter(None, reasons))) or None


def matching_rules(
    entries: list[ToolRule], ticket: Ticket, agent: str, name: str, args: Json | None
) -> list[Need]:
    """What the entries' approval rules need for a call. If its `args` can't be known, every rule matches."""
    return [
        Need(role=rule.role, count=rule.count, not_requester=rule.not_requester)
        for entry in entries
        for rule in entry.rules
        if rule.when != "never" and (args is None or _why_it_asks(rule.when, ticket, agent, name, args))
    ]


def _why_it_asks(gate: str, ticket: Ticket, agent: str, name: str, args: Json) -> str | None:
    if gate in ("never", "always"):
        return f"The policy says that {name} always needs approval." if gate == "always" else None
    try:
        holds = evaluate(
            gate,
            args=args,
            context=ticket.context,
            agent=agent,
            user_id=ticket.user_id,
            tenant_id=ticket.tenant_id,
        )
    except Exception as error:  # A gate with no answer must not let the call through.
        return f"The gate {gate} can't be evaluated ({describe(error)})."
    return f"The policy asks for approval when {gate}." if holds else None
