"""A notification on its way to one webhook. It holds ids and a status, and never any content."""

from __future__ import annotations

from datetime import datetime

from steadycrew.core.base import Frozen, Json
from steadycrew.core.settings.notify import EventType

WORKFLOW, ACTIVITY = "NotifyWorkflow", "post_notification"
# How long a receiver has to answer, and for how long a notification is tried.
ATTEMPT_SECONDS = 15
TRIED_FOR_SECONDS = 86400


def task_queue(crew: str) -> str:
    """A queue of their own, so that a receiver that hangs takes no place from a turn's steps."""
    return f"steadycrew-notify.{crew}"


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
