"""Sending turns, reading them and following their events."""

from __future__ import annotations

from collections.abc import AsyncIterable
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Query
from fastapi.sse import EventSourceResponse, ServerSentEvent
from starlette.exceptions import HTTPException

from steadycrew.core.wire.data import Event, Page, Status, Turn
from steadycrew.server.access.acting import AsCaller
from steadycrew.server.access.sending import NewTurn
from steadycrew.server.access.visible import VisibleTurn
from steadycrew.server.api.parameters import Cursor, Limit, TenantId, Time, UserId

router = APIRouter(tags=["turns"])

_EVENT_ID = r"^([0-9]{1,19}(-[0-9]{1,19})?)?$"


@router.post("/crews/{crew}/turns", status_code=202)
async def send(
    crew: str, new: NewTurn, acting: AsCaller, idempotency_key: Annotated[str | None, Header()] = None
) -> Turn | VisibleTurn:
    """Start a turn. With the same `Idempotency-Key`, the same request again gives the same turn."""
    return await acting.state(await acting.send(crew, new, idempotency_key))


@router.get("/turns")
async def turns(
    acting: AsCaller,
    crew: str | None = None,
    status: Status | None = None,
    error: str | None = None,
    since: Time = None,
    until: Time = None,
    session_id: str | None = None,
    user_id: UserId = None,
    tenant_id: TenantId = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> Page[Turn | VisibleTurn]:
    """List turns, newest first."""
    page = await acting.client.turns(
        crew,
        status=status,
        error=error,
        since=since,
        until=until,
        session_id=session_id,
        forks=acting.rights.sees_forks,
        limit=limit,
        cursor=cursor,
        **acting.rights.ids(user_id, tenant_id),
    )
    return Page[Turn | VisibleTurn](items=[*map(acting.shown, page.items)], next_cursor=page.next_cursor)


async def _position(
    turn_id: str,
    acting: AsCaller,
    last_event_id: Annotated[str | None, Header(pattern=_EVENT_ID)] = None,
    after: Annotated[str | None, Query(pattern=_EVENT_ID, description="If there is no header.")] = None,
) -> str | None:
    """Where the stream resumes. Whatever is wrong is found here, while a status code can still say so."""
    position = last_event_id or after or None
    if (await acting.whole_state(turn_id)).ended_at and position:
        async with aclosing(acting.events(turn_id, position, follow=False)) as events:
            if await anext(events, None) is None:
                raise HTTPException(204)  # This tells an `EventSource` not to connect again.
    return position


@router.get(
    "/turns/{turn_id:path}/events",
    response_class=EventSourceResponse,
    responses={200: {"model": Event}, 204: {"description": "The caller has had every event."}},
)
async def events(
    turn_id: str, acting: AsCaller, position: Annotated[str | None, Depends(_position)]
) -> AsyncIterable[ServerSentEvent]:
    """The turn's events, from its start or from `Last-Event-ID`. The last is `done`."""
    async with aclosing(acting.events(turn_id, position)) as stream:
        async for event in stream:
            yield ServerSentEvent(
                id=event.id, event=event.type, raw_data=event.model_dump_json(exclude_none=True)
            )


@router.post("/turns/{turn_id:path}/cancel", status_code=202)
async def cancel(turn_id: str, acting: AsCaller) -> Turn | VisibleTurn:
    """Ask the turn to stop. Its `done` event says when it has."""
    await acting.turn(turn_id).cancel()
    return await acting.state(turn_id)


@router.post("/turns/{turn_id:path}/retry", status_code=202)
async def retry(turn_id: str, acting: AsCaller) -> Turn | VisibleTurn:
    """Finish a failed turn, without repeating what it has done."""
    await acting.retry(turn_id)
    return await acting.state(turn_id)


@router.get("/turns/{turn_id:path}")
async def turn(turn_id: str, acting: AsCaller) -> Turn | VisibleTurn:
    """The turn as it is now."""
    return await acting.state(turn_id)
