"""The values of the placeholders that work in every kind of prompt."""

from __future__ import annotations

from datetime import datetime
from zoneinfo import ZoneInfo

from steadycrew.activities.context import StepContext
from steadycrew.core.wire.steps import Step

# `strftime` would name them in the worker's locale, which may differ from one worker to the next.
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def turn_placeholders(context: StepContext[Step]) -> dict[str, str]:
    """The date is that on which the turn was sent, so all of its steps and retries have the same.

    There is no time of day, since a prompt that changes with every turn can't be cached by its provider.
    """
    zone = context.plan.policy.budget.timezone
    day = datetime.fromtimestamp(context.ticket.created_at, ZoneInfo(zone)).date()
    return {
        "steadycrew.date": day.isoformat(),
        "steadycrew.weekday": _WEEKDAYS[day.weekday()],
        "steadycrew.timezone": zone,
        "steadycrew.tenant": context.ticket.tenant_id or "",
    }
