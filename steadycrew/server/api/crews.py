"""Crews, with their deliveries, audit logs and budgets."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict

from steadycrew.client.doctor import Check
from steadycrew.core.wire.data import AuditEvent, Page
from steadycrew.core.wire.views import ServedCrew
from steadycrew.core.wire.waits import Delivery
from steadycrew.server.access.acting import AsCaller, AsOperator
from steadycrew.server.api import costs
from steadycrew.server.api.parameters import Cursor, Limit, TenantId, Time, UserId
from steadycrew.server.auth.callers import Caller
from steadycrew.server.errors import forbidden, not_found

router = APIRouter(tags=["crews"])
router.include_router(costs.router)


class VisibleCrew(BaseModel):
    """A crew for a caller who is no operator."""

    name: str
    description: str


class NewDelivery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    key: str
    value: Any = None
    tenant_id: str | None = None


@router.get("/me")
async def me(acting: AsCaller) -> Caller:
    """Who the server takes the caller for."""
    return acting.caller


@router.get("/crews")
async def crews(acting: AsCaller) -> Page[ServedCrew | VisibleCrew]:
    """List the crews. An operator gets their agents, versions and workers too."""
    served = (await acting.client.crews()).items
    shown = [one if acting.rights.is_operator else VisibleCrew(**dict(one)) for one in served]
    return Page[ServedCrew | VisibleCrew](items=shown)


@router.get("/crews/{crew}")
async def crew(crew: str, acting: AsCaller) -> ServedCrew | VisibleCrew:
    """One crew, as it is listed."""
    for one in (await crews(acting)).items:
        if one.name == crew:
            return one
    raise not_found()


@router.post("/crews/{crew}/deliveries")
async def deliver(crew: str, new: NewDelivery, acting: AsCaller) -> Delivery:
    """End every wait on `key` with `value`, now or when it begins. The same value again is harmless."""
    if not acting.rights.acts_for_users:
        raise forbidden("Delivering takes the role service.")
    return await acting.client.deliver(
        crew, new.key, new.value, tenant_id=acting.rights.tenant(new.tenant_id)
    )


@router.get("/crews/{crew}/audit")
async def audit(
    crew: str,
    acting: AsOperator,
    turn_id: str | None = None,
    agent: str | None = None,
    tool: str | None = None,
    decision: str | None = None,
    since: Time = None,
    until: Time = None,
    session_id: str | None = None,
    user_id: UserId = None,
    tenant_id: TenantId = None,
    newest_first: bool = False,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Page[AuditEvent]:
    """List the crew's audit log."""
    return await acting.client.audit(
        crew,
        turn_id=turn_id,
        agent=agent,
        tool=tool,
        decision=decision,
        since=since,
        until=until,
        session_id=session_id,
        newest_first=newest_first,
        limit=limit,
        cursor=cursor,
        **acting.rights.ids(user_id, tenant_id),
    )


@router.get("/doctor")
async def doctor(acting: AsOperator) -> Page[Check]:
    """Check the servers, Redis's settings, and each crew's workers and keys."""
    acting.rights.need_all_tenants()
    return Page(items=await acting.client.doctor())
