"""Whether a tool call needs approval."""

from __future__ import annotations

from pathlib import Path

from steadycrew.activities.context import StepContext
from steadycrew.core.base import Json
from steadycrew.core.secrets import describe
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.steps import Step
from steadycrew.crew.crew import Crew
from steadycrew.crew.gates.expressions import evaluate


def _can_run_code(crew: Crew, source: str) -> bool:
    """`write_file` can, if the crew's own Python is within its root."""
    if source != "write_file":
        return source == "run_bash"
    return crew.folder.is_relative_to(
        (crew.folder / Path(crew.file.builtin_tools.root).expanduser()).resolve()
    )


def is_governed(context: StepContext[Step], name: str, source: str) -> bool:
    """Whether the policy bans the tool, prices it, or may ask about it."""
    newest = context.runtime.newest.get(context.plan.name)
    rules = [plan.policy.rule(context.agent, name) for plan in (context.plan, newest) if plan]
    return any(
        rule.allow is False
        or rule.cost_usd
        or (_can_run_code(context.crew, source) if rule.approval is None else rule.approval != "never")
        for rule in rules
    )


def approval_reason(
    context: StepContext[Step], plan: Plan, name: str, args: Json, source: str = ""
) -> str | None:
    """Why the call needs approval under the policy of `plan`, or None if it needs none."""
    condition = plan.policy.rule(context.agent, name).approval
    if condition is None and _can_run_code(context.crew, source):
        return (
            f"The built-in tool {name} could run any code, so it needs approval unless the policy"
            " says otherwise."
        )
    if condition in (None, "never", "always"):
        return f"The policy says that {name} always needs approval." if condition == "always" else None
    ticket = context.ticket
    known = {
        "context": ticket.context,
        "agent": context.agent,
        "user_id": ticket.user_id,
        "tenant_id": ticket.tenant_id,
    }
    try:
        return (
            f"The policy asks for approval when {condition}."
            if evaluate(str(condition), args=args, **known)
            else None
        )
    except Exception as error:
        return f"The gate {condition} can't be evaluated ({describe(error)})."
