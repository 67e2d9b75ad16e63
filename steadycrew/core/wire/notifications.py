"""A notification on its way to one webhook. It holds ids and a status, and never any content."""

from __future__ import annotations

from datetime import datetime

from steadycrew.core.base import Frozen, Json
from steadycrew.core.settings.notify import EventType
from steadycrew.core.wire.plan import Plan

WORKFLOW, ACTIVITY = "NotifyWorkflow", "post_notification"
# How long a receiver has to answer, and for how long a notification is tried.
ATTEMPT_SECONDS = 15
TRIED_FOR_SECONDS = 86400


def task_queue(plan: Plan) -> str:
    """A queue of their own, so that a receiver that hangs takes no place from a turn's steps.

    A trial has another, since its environment may give the same webhook another address.
    """
    return f"steadycrew-notify{'-trial' if plan.trial else ''}.{plan.name}"


class Notification(Frozen):
    # The same whenever the same thing is announced. With the webhook's, it makes the id that is sent.
    id: str
    type: EventType
    time: datetime
    crew: str
    turn_id: str
    # When the turn was sent. A later turn may reuse its id.
    sent_at: float
    data: Json = {}
    # A `Webhook.id`.
    webhook: str = ""
