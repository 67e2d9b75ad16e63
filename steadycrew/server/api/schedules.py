"""A crew's schedules."""

from __future__ import annotations

from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict

from steadycrew.core.base import Content, Json, Text
from steadycrew.core.wire.data import Page
from steadycrew.core.wire.schedules import Schedule
from steadycrew.server.access.acting import AsOperator
from steadycrew.server.api.parameters import Cursor, Limit, TenantId, UserId

router = APIRouter(tags=["schedules"], prefix="/crews/{crew}/schedules")


class NewSchedule(BaseModel):
    """The arguments of `Client.schedule`. Give `cron` or `every_seconds`."""

    model_config = ConfigDict(extra="forbid")

    message: Content = ""
    cron: Text | None = None
    every_seconds: float | None = None
    timezone: Text | None = None
    session_id: str | None = None
    user_id: str | None = None
    tenant_id: str | None = None
    input: Any = None
    context: Json | None = None
    max_steps: int | None = None


@router.get("")
async def schedules(
    crew: str,
    acting: AsOperator,
    user_id: UserId = None,
    tenant_id: TenantId = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> Page[Schedule]:
    """List schedules, each with its next times and how its earlier ones went."""
    ids = acting.rights.ids(user_id, tenant_id)
    return await acting.client.schedules(crew, limit=limit, cursor=cursor, **ids)


@router.put("/{name}")
async def schedule(crew: str, name: str, new: NewSchedule, acting: AsOperator) -> Schedule:
    """Make the schedule, or change it."""
    fields: Json = new.model_dump() | {"tenant_id": acting.rights.tenant(new.tenant_id)}
    return await acting.client.schedule(crew, name, **fields)


@router.post("/{name}/{action}")
async def steer_schedule(
    crew: str,
    name: str,
    action: Literal["trigger", "pause", "resume"],
    acting: AsOperator,
    tenant_id: TenantId = None,
) -> Schedule:
    """Start its turn now, or pause or resume it."""
    client = acting.client
    act = {
        "trigger": client.trigger_schedule,
        "pause": client.pause_schedule,
        "resume": client.resume_schedule,
    }
    return await act[action](crew, name, **acting.rights.ids(None, tenant_id))


@router.delete("/{name}")
async def delete_schedule(crew: str, name: str, acting: AsOperator, tenant_id: TenantId = None) -> Schedule:
    """One from the crew file comes back when a worker next starts."""
    return await acting.client.delete_schedule(crew, name, **acting.rights.ids(None, tenant_id))
