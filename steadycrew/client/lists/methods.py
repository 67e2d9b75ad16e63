"""The methods of `Client` that list turns, sessions, approvals and audit events."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from datetime import datetime
from typing import get_args

from steadycrew.client.access import Viewer
from steadycrew.client.connections import Connections
from steadycrew.client.lists import listing
from steadycrew.core.errors import UsageError
from steadycrew.core.wire.data import Approval, AuditEvent, Page, Status, Turn
from steadycrew.core.wire.listed import SessionSummary

_DECISIONS = ("allow", "deny", "approve", "edit", "expire")


class ListMethods:
    _connections: Connections

    async def turns(
        self,
        crew: str | None = None,
        *,
        status: str | None = None,
        error: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        session_id: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
        forks: bool = True,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[Turn]:
        """List turns, newest first. `error` is a class name. `since` and `until` apply to their start."""
        _check_choice("status", status, get_args(Status))
        wanted = listing.TurnFilter(
            status=status, error=error, session_id=session_id, since=since, until=until
        )
        viewer = Viewer(user_id, tenant_id, forks=forks)
        return await listing.turns(self._connections, crew, viewer, wanted, limit, cursor)

    async def approvals(
        self,
        crew: str | None = None,
        *,
        turn_id: str | None = None,
        session_id: str | None = None,
        tool: str | None = None,
        kind: str | None = None,
        role: str | None = None,
        where: Callable[[Approval], bool] | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[Approval]:
        """List the approvals that wait, oldest first: those that still need `role`, and pass `where`."""
        viewer = Viewer(user_id, tenant_id)
        wanted = listing.ApprovalFilter(
            turn_id=turn_id, session_id=session_id, tool=tool, kind=kind, role=role, where=where
        )
        return await listing.approvals(self._connections, crew, viewer, wanted, limit, cursor)

    async def watch_approvals(
        self,
        crew: str | None = None,
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
        poll_seconds: float = 0.5,
    ) -> AsyncIterator[Approval]:
        """Yield each approval that waits now, and then each new one, for as long as you go on reading."""
        viewer = Viewer(user_id, tenant_id)
        async for approval in listing.watch_approvals(self._connections, crew, viewer, poll_seconds):
            yield approval

    async def sessions(
        self,
        crew: str | None = None,
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
        forks: bool = True,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[SessionSummary]:
        """List the sessions that haven't expired. The one that was last sent a turn comes first."""
        viewer = Viewer(user_id, tenant_id, forks=forks)
        return await listing.sessions(self._connections, crew, viewer, limit, cursor)

    async def audit(
        self,
        crew: str,
        *,
        turn_id: str | None = None,
        agent: str | None = None,
        tool: str | None = None,
        decision: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        session_id: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
        newest_first: bool = False,
        limit: int = 1000,
        cursor: str | None = None,
    ) -> Page[AuditEvent]:
        """List the crew's audit log, oldest first unless `newest_first`."""
        _check_choice("decision", decision, _DECISIONS)
        wanted = listing.AuditFilter(
            turn_id=turn_id,
            agent=agent,
            tool=tool,
            decision=decision,
            session_id=session_id,
            since=since,
            until=until,
            newest_first=newest_first,
        )
        return await listing.audit(self._connections, crew, Viewer(user_id, tenant_id), wanted, limit, cursor)


def _check_choice(name: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f'There is no {name} "{value:.40}". Choose from: {", ".join(choices)}.')
