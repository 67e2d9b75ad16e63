"""Whether a tool call needs approval."""

from __future__ import annotations

from steadycrew.activities.context import StepContext
from steadycrew.core.base import Json
from steadycrew.core.secrets import describe
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.steps import Step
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
    condition = plan.policy.rule(context.agent, name).approval
    if condition is None and context.crew.can_run_code(source):
        return (
            f"The built-in tool {name} could run any code, so it needs approval unless the policy"
            " says otherwise."
        )
    if condition in (None, "never", "always"):
        return f"The policy says that {name} always needs approval." if condition == "always" else None
    ticket = context.ticket
    try:
        holds = evaluate(
            str(condition),
            args=args,
            context=ticket.context,
            agent=context.agent,
            user_id=ticket.user_id,
            tenant_id=ticket.tenant_id,
        )
    except Exception as error:  # A gate with no answer must not let the call through.
        return f"The gate {condition} can't be evaluated ({describe(error)})."
    return f"The policy asks for approval when {condition}." if holds else None
