"""The operator's pages: crews, their workers, schedules and spend, and the audit log."""

from __future__ import annotations

import asyncio
import math
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Literal

from fastapi import APIRouter, Request, Response

from steadycrew.client.client import Client
from steadycrew.core.wire.data import BudgetReport
from steadycrew.server.access.acting import AsOperator
from steadycrew.server.api.schedules import steer_schedule
from steadycrew.server.console.pages import page, then_show, url
from steadycrew.server.console.turns import AGES, filters_of, since
from steadycrew.server.errors import not_found

router = APIRouter()

_DAYS = 30
_LOWEST_TOP = 0.001
_PAGE = 50


@dataclass(frozen=True)
class Spend:
    # Oldest first, ending with today.
    days: list[BudgetReport]
    month: BudgetReport

    @property
    def top(self) -> float:
        """The round amount at the top of the chart. A limit far above the spend is left off it."""
        most = max(day.spent_usd for day in self.days)
        limit = self.days[-1].limit_usd or 0
        most = max(most, limit if limit <= 10 * most else 0, _LOWEST_TOP)
        unit = 10.0 ** math.floor(math.log10(most))
        return next(step * unit for step in (1, 2, 4, 6, 8, 10) if step * unit >= most * 0.999999)


async def _spend(client: Client, crew: str) -> Spend:
    today = await client.budget(crew)
    earlier = [str(date.fromisoformat(today.period) - timedelta(back)) for back in range(_DAYS - 1, 0, -1)]
    month, *days = await asyncio.gather(*(client.budget(crew, one) for one in (today.period[:7], *earlier)))
    return Spend([*days, today], month)


@router.get("/crews")
async def crews_page(request: Request, acting: AsOperator) -> Response:
    crews = (await acting.client.crews()).items
    today = {one.name: await acting.client.budget(one.name) for one in crews if acting.rights.spans_tenants}
    return await page(request, "crews", acting, crews=crews, today=today)


@router.get("/crews/{name}")
async def crew_page(request: Request, name: str, acting: AsOperator, cursor: str = "") -> Response:
    client, rights = acting.client, acting.rights
    crew = next((one for one in (await client.crews()).items if one.name == name), None)
    if crew is None:
        raise not_found()
    return await page(
        request,
        "crew",
        acting,
        crew=crew,
        schedules=await client.schedules(name, limit=_PAGE, cursor=cursor or None, **rights.ids()),
        spend=await _spend(client, name) if rights.spans_tenants else None,
    )


@router.get("/crews/{name}/audit")
async def audit_page(request: Request, name: str, acting: AsOperator, age: str = "") -> Response:
    given = filters_of(request, "decision", "tool", "agent", "turn_id", "user_id", "tenant_id", "cursor")
    events = await acting.client.audit(
        name,
        decision=given["decision"],
        tool=given["tool"],
        agent=given["agent"],
        turn_id=given["turn_id"],
        since=since(age),
        newest_first=True,
        limit=_PAGE,
        cursor=given["cursor"],
        **acting.rights.ids(given["user_id"], given["tenant_id"]),
    )
    return await page(request, "audit", acting, name=name, events=events, ages=AGES)


@router.post("/crews/{name}/schedules/{schedule}/{action}")
async def steer_schedule_by_form(
    request: Request,
    name: str,
    schedule: str,
    action: Literal["trigger", "pause", "resume"],
    acting: AsOperator,
    tenant_id: str | None = None,
) -> Response:
    await steer_schedule(name, schedule, action, acting, tenant_id)
    return then_show(request, url(request, "crews", name))
