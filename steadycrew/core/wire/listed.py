"""What the client returns only in lists."""

from __future__ import annotations

from datetime import datetime

from steadycrew.core.base import Frozen


class SessionSummary(Frozen):
    """A session in a list.

    `title` is the start of its first user message, `turns` counts those that have ended, and `updated_at` is
    when the latest was sent.
    """

    crew: str
    session_id: str
    user_id: str | None = None
    tenant_id: str | None = None
    title: str = ""
    turns: int = 0
    updated_at: datetime
