"""What a client needs to know of a crew in order to send it turns."""

from __future__ import annotations

from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.stored import CrewInfo


def info_from_plan(plan: Plan) -> CrewInfo:
    """All that follows from the plan. Only a worker can add `key_variables`, `has_store` and `codec`."""
    return CrewInfo(
        name=plan.name,
        version=plan.version,
        on_busy=plan.session.on_busy,
        guards_input=plan.guards_input,
        takes_input=plan.is_verified_task,
        budget=plan.policy.budget,
        trial=plan.trial,
    )
