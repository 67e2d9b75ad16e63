"""A schedule: how it is stored, and how the client shows it. Temporal keeps its times and its counts."""

from __future__ import annotations

from datetime import datetime

from steadycrew.core.base import Content, Frozen, digest


class ScheduleEntry(Frozen):
    """Whose a schedule is. Its name is unique within its crew and tenant."""

    crew: str
    name: str
    tenant_id: str | None = None
    user_id: str | None = None
    from_file: bool = False

    @property
    def id(self) -> str:
        """Its id in Temporal. The id of each turn that it starts is this, followed by the time."""
        return f"{self.crew}.{self.name}.{digest(self.crew, self.name, self.tenant_id, length=12)}"


class Schedule(ScheduleEntry):
    """`skipped` counts the times at which the turn before, now `running`, had yet to end.

    `missed` counts those at which Temporal was down for too long to make up for it.
    """

    cron: str | None = None
    every_seconds: float | None = None
    timezone: str = "UTC"
    message: Content = ""
    session_id: str | None = None
    paused: bool = False
    next_runs: list[datetime] = []
    # The ids of the latest turns that it started, oldest first.
    turns: list[str] = []
    running: str | None = None
    runs: int = 0
    skipped: int = 0
    missed: int = 0
