"""The methods of `Client` that make, list and act on schedules."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from pydantic import ValidationError
from temporalio.service import RPCError

from steadycrew.client.access import Viewer
from steadycrew.client.connections import Connections
from steadycrew.core.base import Content, Json, changed, sentence
from steadycrew.core.errors import NotFoundError, ServerError, TurnConflictError, UsageError
from steadycrew.core.requests import check_request, unstored_request
from steadycrew.core.settings.schedules import SENT, ScheduleSettings
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.data import Page
from steadycrew.core.wire.schedules import Schedule, ScheduleEntry
from steadycrew.store.session.paging import check_limit

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
_TRIGGER_SECONDS = 15.0


class ScheduleMethods:
    """A schedule is named within its crew and tenant. An operator may leave the tenant out of an action."""

    _connections: Connections

    async def schedule(
        self,
        crew: str,
        name: str,
        message: Content = "",
        *,
        cron: str | None = None,
        every_seconds: float | None = None,
        timezone: str | None = None,
        session_id: str | None = None,
        user_id: str | None = None,
        tenant_id: str | None = None,
        input: Any = None,
        context: Json | None = None,
        max_steps: int | None = None,
    ) -> Schedule:
        """Send `message` at the times of `cron`, or `every_seconds`. The same name again changes it.

        `timezone` is that of `cron`, and defaults to the crew's. The other arguments are those of `send`.
        """
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise UsageError(
                f"A schedule's name is at most 64 letters, digits, _, . and -; got {name!r:.80}."
            )
        connections = self._connections
        info = await connections.crew_to_send_to(crew)
        settings = _checked(
            cron=cron,
            every_seconds=every_seconds,
            timezone=info.budget.timezone if timezone is None else timezone,
            message=message,
            session_id=session_id,
            user_id=user_id,
            tenant_id=tenant_id,
            input=input,
            context=context or {},
            max_steps=max_steps,
        )
        check_request(name, unstored_request(settings.model_dump(include=SENT)), takes_input=info.takes_input)
        entry = ScheduleEntry(
            crew=info.name, name=name, tenant_id=settings.tenant_id, user_id=settings.user_id
        )
        return await self._change(entry, partial(connections.schedules.put, entry, settings))

    async def schedules(
        self,
        crew: str | None = None,
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[Schedule]:
        """List schedules by crew and name, each with its next times and how its earlier ones went."""
        check_limit(limit)
        connections, viewer = self._connections, Viewer(user_id, tenant_id)
        entries = [
            one
            for name in await connections.crew_names(crew)
            for one in await connections.store.schedules(name).all()
        ]
        found: list[Schedule] = []
        for entry in sorted(entries, key=lambda entry: entry.id):
            if viewer.may_see(entry) and entry.id > (cursor or ""):
                if len(found) == limit:
                    return Page(items=found, next_cursor=found[-1].id)
                if schedule := await connections.rpc(partial(connections.schedules.describe, entry)):
                    found.append(schedule)
        return Page(items=found)

    async def trigger_schedule(
        self, crew: str, name: str, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> Schedule:
        """Start its turn now, even if it is paused. That turn is the last of the result's `turns`.

        Raises `TurnConflictError` if the turn before has yet to end.
        """
        entry = await self._find(crew, name, Viewer(user_id, tenant_id))
        before = await self._describe(entry)
        # A turn's id holds the second at which it was due, so two can't start within one.
        if before.turns:
            await asyncio.sleep(1)
        now = await self._change(entry, self._connections.schedules.handle(entry).trigger)
        deadline = time.monotonic() + _TRIGGER_SECONDS
        while now.runs == before.runs:
            if now.skipped > before.skipped:
                raise TurnConflictError(
                    f'The schedule "{name}" is still running turn "{now.running or now.turns[-1]}",'
                    " so this run was skipped. Wait for that turn to end, or cancel it."
                )
            if time.monotonic() > deadline:
                raise ServerError(
                    "Temporal has yet to act on the trigger. `steadycrew schedules` shows when it has."
                )
            await asyncio.sleep(0.1)
            now = await self._describe(entry)
        return now

    async def pause_schedule(
        self, crew: str, name: str, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> Schedule:
        """The pause outlasts deploys. The times that pass meanwhile are not made up."""
        entry = await self._find(crew, name, Viewer(user_id, tenant_id))
        return await self._change(entry, self._connections.schedules.handle(entry).pause)

    async def resume_schedule(
        self, crew: str, name: str, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> Schedule:
        entry = await self._find(crew, name, Viewer(user_id, tenant_id))
        return await self._change(entry, self._connections.schedules.handle(entry).unpause)

    async def delete_schedule(
        self, crew: str, name: str, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> Schedule:
        """Returns it as it last was. One from the crew file comes back when a worker next starts."""
        connections, entry = self._connections, await self._find(crew, name, Viewer(user_id, tenant_id))
        last = await connections.rpc(partial(connections.schedules.describe, entry))
        await connections.rpc(partial(connections.schedules.delete, entry))
        return changed(last or Schedule(**entry.model_dump()), next_runs=[])

    async def _find(self, crew: str, name: str, viewer: Viewer) -> ScheduleEntry:
        entries = await self._connections.store.schedules((await self._connections.crew(crew)).name).all()
        named = [entry for entry in entries if entry.name == name]
        found = [entry for entry in named if entry.tenant_id == viewer.tenant_id]
        found = found or (named if viewer.is_operator else [])
        if not found:
            hint = nearest(str(name), [entry.name for entry in entries if viewer.may_see(entry)])
            whose = f' of tenant "{viewer.tenant_id}"' if viewer.tenant_id else ""
            raise NotFoundError(f'Crew "{crew}" has no schedule "{name}"{whose}.{hint}')
        if len(found) > 1:
            raise UsageError(f'{len(found)} tenants have a schedule "{name}". Name the tenant.')
        viewer.check_access(found[0], f'The schedule "{name}"')
        return found[0]

    async def _change(self, entry: ScheduleEntry, request: Callable[[], Awaitable[None]]) -> Schedule:
        try:
            await self._connections.rpc(request)
        except RPCError:
            raise _gone(entry) from None
        return await self._describe(entry)

    async def _describe(self, entry: ScheduleEntry) -> Schedule:
        found = await self._connections.rpc(partial(self._connections.schedules.describe, entry))
        if found is None:
            raise _gone(entry)
        return found


def _gone(entry: ScheduleEntry) -> NotFoundError:
    return NotFoundError(f'Temporal no longer has the schedule "{entry.name}". Make it anew, or delete it.')


def _checked(**fields: Any) -> ScheduleSettings:
    try:
        return ScheduleSettings.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = str(fault.get("ctx", {}).get("error") or fault["msg"])
        what = f"The schedule's {fault['loc'][0]}" if fault["loc"] else "The schedule"
        raise UsageError(f"{what} can't be used: {sentence(cause)}") from None
